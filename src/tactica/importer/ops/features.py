"""The operators of `ai.onnx.ml` that prepare features and name results. Only strings and maps go to the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tactica.importer.builder import Builder
from tactica.importer.objects import Container, Form, container, is_text, on_host, rearranged, unknown
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32, I64, OBJECT, DType
from tactica.ir.scalars import Scalar, apply, equal, is_nan, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among, check_rank, one_of
from .indexing import gathered, strict_index
from .reductions import reduced
from .views import concat, reshaped

ML = "ai.onnx.ml"
_FOR_STRINGS = "for strings"
_SUFFIXES = {"floats": F32, "int64s": I64, "ints": I64, "strings": OBJECT}


def table(g: Builder, attributes: dict[str, Any], prefix: str) -> Tensor:
    """The one list among attributes such as keys_floats, keys_strings and keys_tensor."""
    found = [(name, value) for name, value in attributes.items() if name.startswith(prefix) and len(value)]
    if len(found) != 1:
        raise ValueError(f"it needs exactly one of the attributes {prefix}*")
    ((name, value),) = found
    return g.constant(value, _SUFFIXES.get(name.removeprefix(prefix)))


def looked_up(g: Builder, values: Tensor, places: Tensor) -> Tensor:
    if is_text(values):
        return on_host(g, "strings.decode", [values, g.cast(places, I64)], Tensor(OBJECT, places.shape))[0]
    return gathered(g, values, places)


def as_rows(g: Builder, x: Tensor) -> Tensor:
    check_rank(x, "input", 1, 2)
    return x if x.rank == 2 else reshaped(g, x, [1, x.numel])


def _places(g: Builder, x: Tensor, keys: Tensor, strict: bool = False) -> Tensor:
    """The position of each element among the keys, the last where one repeats, or else their count."""
    if x.dtype is not keys.dtype:
        raise ValueError(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    if is_text(x):
        assert keys.data is not None
        return on_host(g, "mappings.places", [x], Tensor(I64, x.shape), keys=keys.data.tolist(), strict=strict)[0]

    def element(*i: Size) -> Scalar:
        def match(k: Size) -> Scalar:
            return select(equal(x[i], keys[k]) | (is_nan(x[i]) & is_nan(keys[k])), scalars.of_size(k), -1)

        last = loops.reduce("max", [keys.numel], match)
        return scalars.of_size(strict_index(g, last, keys.numel)) if strict else select(last < 0, keys.numel, last)

    return g.loop(x.shape, element)


def _mapped(g: Builder, x: Tensor, keys: Tensor, values: Tensor, default: Any) -> Tensor:
    if keys.shape != values.shape:
        raise ValueError(f"it has {keys.numel} keys and {values.numel} values")
    assert values.data is not None
    extended = np.concatenate([values.data, np.array(default, values.dtype.numpy).reshape(1)])
    return looked_up(g, g.constant(extended), _places(g, x, keys))


@lowering("LabelEncoder", domain=ML, since=2, takes="strings", host=_FOR_STRINGS)
def label_encoder(g: Builder, x: Tensor, **attributes: Any) -> Tensor:
    keys, values = table(g, attributes, "keys_"), table(g, attributes, "values_")
    name, usual = (
        ("string", "_Unused") if is_text(values) else ("float", -0.0) if values.dtype.is_float else ("int64", -1)
    )
    return _mapped(g, x, keys, values, attributes.get("default_tensor", attributes.get(f"default_{name}", usual)))


@lowering("CategoryMapper", "LabelEncoder", domain=ML, takes="strings", host=_FOR_STRINGS)
def category_mapper(
    g: Builder,
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    classes_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    names = g.constant(cats_strings or classes_strings, OBJECT)
    numbers = g.constant(cats_int64s or range(len(classes_strings)), I64)
    return _mapped(g, x, names, numbers, default_int64) if is_text(x) else _mapped(g, x, numbers, names, default_string)


@lowering("OneHotEncoder", domain=ML, takes="strings", host=_FOR_STRINGS)
def one_hot_encoder(g: Builder, x: Tensor, *, zeros: int = 1, **attributes: Any) -> Tensor:
    keys = table(g, attributes, "cats_")
    places = _places(g, x if is_text(x) else g.cast(x, I64), keys, strict=not zeros)
    return g.loop((*x.shape, keys.numel), lambda *i: equal(places[i[:-1]], i[-1]).to(F32))


@lowering("ArrayFeatureExtractor", domain=ML, takes="strings")
def array_feature_extractor(g: Builder, x: Tensor, indices: Tensor) -> Tensor:
    chosen = reshaped(g, indices, [indices.numel])

    def take(data: Tensor) -> Tensor:
        rows = as_rows(g, data) if data.rank < 2 else data
        return gathered(g, rows, chosen, rows.rank - 1, lambda value, extent: strict_index(g, value, extent))

    return rearranged(g, x, take)


@lowering("Binarizer", domain=ML)
def binarizer(g: Builder, x: Tensor, *, threshold: float = 0) -> Tensor:
    return g.map(lambda value: ((value if x.dtype.is_float else value.to(F32)) > threshold).to(x.dtype), x)


@lowering("Scaler", domain=ML)
def scaler(g: Builder, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    wide = x.dtype if x.dtype.is_float else F32
    return g.map(lambda v, a, b: ((v.to(wide) - a) * b).to(F32), x, g.constant(offset, wide), g.constant(scale, wide))


@lowering("Imputer", domain=ML)
def imputer(
    g: Builder, x: Tensor, *, replaced_value_float: float = 0, replaced_value_int64: int = 0, **attributes: Any
) -> Tensor:
    gap = replaced_value_float if x.dtype.is_float else replaced_value_int64
    fills = g.cast(table(g, attributes, "imputed_value_"), x.dtype)
    return g.map(
        lambda value, fill: select(is_nan(value) if np.isnan(gap) else equal(value, gap), fill, value), x, fills
    )


@lowering("Normalizer", domain=ML)
def normalizer(g: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    check_among(norm, "norm", ("MAX", "L1", "L2"))
    values, last = g.cast(x, F32), [x.rank - 1]
    if norm == "L2":
        size = reduced(g, "add", values, last, lambda value: value * value, lambda total: apply("sqrt", total))
    else:
        size = reduced(g, "add", values, last, abs) if norm == "L1" else reduced(g, "max", values, last)
    return g.map(lambda value, divisor: select(equal(divisor, 0), value, value / divisor), values, size)


@lowering("FeatureVectorizer", domain=ML)
def feature_vectorizer(g: Builder, *inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    def fitted(x: Tensor, width: int) -> Tensor:
        rows = reshaped(g, x, [x.shape[0], sizes.product(x.shape[1:])]) if x.rank > 1 else as_rows(g, x)
        return g.loop([rows.shape[0], width], lambda *i: rows.masked(i, sizes.lt(i[1], rows.shape[1])).to(F32))

    return concat(g, *(fitted(*pair) for pair in zip(inputs, inputdimensions, strict=True)), axis=1)


@lowering("ZipMap", domain=ML, host="always")
def zip_map(
    g: Builder, x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[Tensor]:
    labels = classlabels_strings or classlabels_int64s
    g.same(as_rows(g, x).shape[1], len(labels), "the counts of its scores and its labels")
    return on_host(g, "mappings.zip_map", [x], container(Form(sequence=True, values=F32)), labels=labels)


def _map_values(x: Tensor) -> DType:
    if not isinstance(x, Container) or x.form.values is None or x.form.sequence:
        raise ValueError("its input must be a map")
    return x.form.values


@lowering("DictVectorizer", domain=ML, takes="containers", host="always")
def dict_vectorizer(
    g: Builder, x: Tensor, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> list[Tensor]:
    keys, dtype = string_vocabulary or int64_vocabulary, _map_values(x)
    return on_host(g, "mappings.vectorize", [x], Tensor(dtype, (1, len(keys))), keys=keys, dtype=dtype.name)


@lowering("CastMap", domain=ML, takes="containers", host="always")
def cast_map(
    g: Builder, x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> list[Tensor]:
    _map_values(x)
    dtype = one_of(cast_to, "cast_to", {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": OBJECT})
    length = one_of(map_form, "map_form", {"DENSE": None, "SPARSE": max_map})
    return on_host(g, "mappings.flatten_map", [x], unknown(g, dtype, (1, length)), length=length, dtype=dtype.name)
