"""Values that live on the host: sequences, optionals, maps and tensors of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx

from tactica.ir.dtypes import I64, OBJECT, DType
from tactica.ir.ops import HostCall
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .builder import Builder, Node

Dims: TypeAlias = tuple[Size | None, ...]
"""A shape with None for each size that only a run can tell."""


@dataclass(frozen=True)
class Form:
    """What a container may hold. At run time a sequence is a list, a map is a dict, and an empty optional is None."""

    dtype: DType | None = None
    """The type of its tensors. None for maps."""
    shapes: tuple[Dims, ...] = ()
    """One for each rank that its tensors may have."""
    sources: frozenset[str] = frozenset()
    """Inputs that may add tensors of other ranks."""
    sequence: bool = False
    values: DType | None = None
    """The type of a map's values."""


@dataclass(eq=False, repr=False)
class Container(Tensor):
    """A Python object. Whether it is optional is not part of its type here: any may be None."""

    form: Form = field(default_factory=Form)


@dataclass(eq=False, repr=False, kw_only=True)
class Listed(Container):
    """A sequence that the compiler sees through, so that its tensors stay on the device."""

    length: Size
    at: Callable[[Size], Tensor]
    """Takes a position from 0 to below `length`."""
    build: Callable[[], Tensor]
    """Makes the Python list after all."""


def container(form: Form) -> Container:
    return Container(OBJECT, (), form=form)


def unknown(g: Builder, dtype: DType, dims: Iterable[Size | None]) -> Tensor:
    """The result of a host step, which gives the dims that are None their values."""
    return Tensor(dtype, tuple(g.symbols.fresh() if extent is None else extent for extent in dims))


def on_host(g: Builder, function: str, arguments: Sequence[Tensor], *outputs: Tensor, **settings: Any) -> list[Tensor]:
    """Call "module.function" of `tactica.host` with the arguments, and with `settings`, which must suit JSON."""
    module, _, name = function.partition(".")
    payload = {"function": name, "settings": settings}
    held = [stored(argument) for argument in arguments]
    return g.add(HostCall(outputs=list(outputs), function=module, payload=payload, arguments=held)).outputs


def stored(value: Tensor) -> Tensor:
    return value.build() if isinstance(value, Listed) else value


def is_text(value: Tensor | None) -> bool:
    return value is not None and value.dtype is OBJECT and not isinstance(value, Container)


def form_of(g: Builder, value: Tensor) -> Form:
    if isinstance(value, Container):
        return value.form
    return Form(value.dtype, (tuple(n if g.symbols.from_inputs(n) else None for n in value.shape),))


def common_form(first: Form, *others: Form) -> Form:
    """One that holds whatever any of them does."""
    by_rank: dict[int, Dims] = {}
    for form in (first, *others):
        if form.dtype is not first.dtype:
            raise ValueError(f"it mixes {first.dtype or 'maps'} with {form.dtype or 'maps'}")
        for dims in form.shapes:
            pairs = zip(dims, by_rank.get(len(dims), dims), strict=True)
            by_rank[len(dims)] = tuple(a if a == b else None for a, b in pairs)
    sources = first.sources.union(*(form.sources for form in others))
    return replace(first, shapes=tuple(by_rank[rank] for rank in sorted(by_rank)), sources=sources)


def possible_shapes(g: Builder, form: Form) -> tuple[Dims, ...]:
    """The plan then holds only while the form's sources bring tensors of the ranks that they bring now."""
    for name in sorted(form.sources):
        present = g.static(g.symbols.input_values(name, (1,))[0])
        ranks = (rank for rank in range(present.bit_length()) if present >> rank & 1)
        form = common_form(form, Form(form.dtype, tuple((None,) * rank for rank in ranks)))
    return form.shapes


def boxed(g: Builder, value: Tensor) -> Tensor:
    """A tensor as a NumPy array, which can stand where there may be none, or one of another rank."""
    if isinstance(value, Container):
        return stored(value)
    return on_host(g, "containers.copy", [value], container(form_of(g, value)))[0]


def declared_form(declared: onnx.TypeProto, source: str = "") -> Form:
    match declared.WhichOneof("value"):
        case "optional_type":
            return declared_form(declared.optional_type.elem_type, source)
        case "sequence_type":
            inner = declared_form(declared.sequence_type.elem_type, source)
            return Form(sequence=True) if inner.sequence else replace(inner, sequence=True)
        case "tensor_type":
            dtype, rank = element_type(declared.tensor_type.elem_type), len(declared.tensor_type.shape.dim)
            # Tools write a rank of 0 where they do not know it.
            return Form(dtype, ((None,) * rank,)) if rank else Form(dtype, sources=frozenset([source] * bool(source)))
    return Form(values=declared_form(declared.map_type.value_type).dtype if declared.HasField("map_type") else None)


def container_input(g: Builder, value: onnx.ValueInfoProto) -> Tensor | None:
    """Add an input of the model to the graph, if it is a container."""
    kind = value.type.WhichOneof("value")
    if kind not in ("sequence_type", "optional_type", "map_type"):
        return None
    form, given = declared_form(value.type, value.name), Tensor(OBJECT, (), value.name)
    g.graph.inputs.append(given)
    g.node = Node(value.name, "input", 0, (True,))
    return on_host(
        g,
        "containers.accept",
        [given],
        container(form),
        name=value.name,
        dtype=form.dtype and form.dtype.name,
        sequence=form.sequence,
        optional=kind == "optional_type",
    )[0]


def through_codes(
    g: Builder, inputs: Sequence[Tensor | None], lower: Callable[..., Any], gives_text: Callable[[int], bool]
) -> list[Tensor]:
    """Move or compare strings with a lowering for numbers: each string becomes its place in a sorted table."""
    texts = list(dict.fromkeys(value for value in inputs if value is not None and is_text(value)))
    table, *codes = on_host(g, "strings.encode", texts, container(Form()), *(Tensor(I64, t.shape) for t in texts))
    results = lower(*(codes[texts.index(value)] if value in texts else value for value in inputs))
    return [
        on_host(g, "strings.decode", [table, result], Tensor(OBJECT, result.shape))[0] if gives_text(at) else result
        for at, result in enumerate([results] if isinstance(results, Tensor) else results[: len(g.node.outputs)])
    ]


def rearranged(g: Builder, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(x)`, for strings too."""
    return through_codes(g, [x], move, lambda _: True)[0] if is_text(x) else move(x)


def cast_text(g: Builder, x: Tensor, like: Tensor | None = None, *, to: int = 0, **_: Any) -> Tensor:
    """A Cast or CastLike from strings or to them."""
    dtype = element_type(to) if like is None else like.dtype
    return x if x.dtype is dtype else on_host(g, "strings.cast", [x], Tensor(dtype, x.shape), dtype=dtype.name)[0]


def found_size(g: Builder, function: str, arguments: Sequence[Tensor]) -> Size:
    """A count that a host function gives as the length of an array with no elements, so the device is not asked."""
    count = g.symbols.fresh(hint=1)
    on_host(g, function, arguments, Tensor(OBJECT, (count, 0)))
    return count
