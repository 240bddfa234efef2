"""Element types as the Open Inference Protocol names them, and tensors in its two encodings."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tactica import Engine, Error, ShapeError
from tactica.ir.interface import TensorSpec

Tensor: TypeAlias = np.ndarray
Tensors: TypeAlias = dict[str, Tensor]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""JSON has no such numbers, so they travel as the strings that protobuf's JSON has for them."""
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Slot:
    """An input or output, as clients see it."""

    name: str
    datatype: str
    shape: tuple[int, ...] | None
    """-1 for a dynamic dim, and None where even the rank is unknown."""
    largest: tuple[int, ...] | None = None
    """For an input, the max of each dim over the profiles. None where one has no bound."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


def _largest(engine: Engine, spec: TensorSpec) -> tuple[int, ...] | None:
    shapes: list[Any] = [
        profile.shapes[spec.name][2] if spec.name in profile.shapes else spec.shape for profile in engine.profiles
    ]
    if any(shape is None or None in shape for shape in shapes) or len(set(map(len, shapes))) != 1:
        return None
    return tuple(map(max, zip(*shapes, strict=True)))


def signature_of(engine: Engine) -> Signature:
    def slot(spec: TensorSpec, role: str) -> Slot:
        datatype = DATATYPES.get(spec.dtype.numpy)
        if datatype is None or (datatype == "BYTES" and spec.shape is None):
            found = "is a sequence, a map or an optional" if datatype else f"is {spec.dtype}"
            raise Error(
                f"{role} {spec.name!r} {found}, which the inference protocol cannot carry. "
                f"Change the model so that it is a tensor of one of these types: {', '.join(DTYPES)}."
            )
        shape = None if spec.shape is None else tuple(-1 if size is None else size for size in spec.shape)
        return Slot(spec.name, datatype, shape, _largest(engine, spec) if role == "input" else None)

    return Signature(tuple(slot(p, "input") for p in engine.inputs), tuple(slot(p, "output") for p in engine.outputs))


def _shaped(flat: Tensor, slot: Slot, shape: Sequence[int]) -> Tensor:
    if flat.size != math.prod(shape):
        raise ShapeError(
            f"input {slot.name!r} has the shape {list(shape)}, which holds {math.prod(shape)} elements, "
            f"but {flat.size} were sent."
        )
    try:
        return flat.reshape(shape)
    except ValueError:
        raise ShapeError(f"input {slot.name!r} has the shape {list(shape)}, which is too large.") from None


def text_of(raw: bytes | memoryview, name: str) -> str:
    try:
        return str(raw, "utf-8")
    except UnicodeDecodeError as error:
        raise ShapeError(f"input {name!r} must hold UTF-8 text, as ONNX strings do: {error}.") from None


def from_binary(raw: memoryview, slot: Slot, shape: Sequence[int]) -> Tensor:
    if slot.datatype == "BYTES":
        strings: list[str] = []
        end, count = 0, math.prod(shape)
        while end < len(raw):
            if len(strings) == count:
                raise ShapeError(f"input {slot.name!r} has the shape {list(shape)}, but more strings were sent.")
            start = end + _LENGTH.size
            if start > len(raw) or (end := start + _LENGTH.unpack_from(raw, end)[0]) > len(raw):
                raise ShapeError(f"string {len(strings)} of input {slot.name!r} runs past the end of its data.")
            strings.append(text_of(raw[start:end], slot.name))
        return _shaped(np.array(strings, object), slot, shape)
    dtype = DTYPES[slot.datatype]
    if len(raw) != (needed := math.prod(shape) * dtype.itemsize):
        raise ShapeError(
            f"input {slot.name!r} is {slot.datatype} {list(shape)}, which takes {needed} bytes, "
            f"but its binary_data_size is {len(raw)}."
        )
    # Kernels take a bool to be 0 or 1, and the JSON in front leaves the data at any alignment.
    flat = np.frombuffer(raw, np.uint8) != 0 if slot.datatype == "BOOL" else np.frombuffer(raw, dtype)
    return _shaped(np.require(flat, requirements="A"), slot, shape)


def from_raw(raw: bytes, slot: Slot) -> Tensor:
    """The tensor that a body with no JSON stands for. Its length decides one dynamic dim."""
    shape = [-1] if slot.shape is None else list(slot.shape)
    if slot.datatype == "BYTES":
        return _shaped(np.array([text_of(raw, slot.name)], object), slot, list(map(abs, shape)))
    if shape[:1] == [-1] and -1 in shape[1:]:
        shape[0] = 1  # As Triton takes it for a model that batches.
    if shape.count(-1) > 1:
        raise ShapeError(f"input {slot.name!r} is {list(slot.shape or ())}, so a raw request cannot give its shape.")
    step = abs(math.prod(shape)) * DTYPES[slot.datatype].itemsize
    if step == 0 or (len(raw) % step if -1 in shape else len(raw) != step):
        raise ShapeError(
            f"input {slot.name!r} is {slot.datatype} {shape}, which takes {'a multiple of ' * (-1 in shape)}{step} "
            f"bytes, but the raw request has {len(raw)}."
        )
    return from_binary(memoryview(raw), slot, [len(raw) // step if size == -1 else size for size in shape])


def from_json(data: Any, slot: Slot, shape: Sequence[int]) -> Tensor:
    """`data` is flat, or nested as the shape is."""
    if type(data) is not list:
        raise ShapeError(f'input {slot.name!r} needs "data" with a list of its elements, or a binary_data_size.')
    nesting = [len(data)]
    while data and all(type(row) is list and len(row) == len(data[0]) for row in data):
        nesting.append(len(data[0]))
        data = [element for row in data for element in row]
    if len(nesting) > 1 and data and nesting != list(shape):
        raise ShapeError(f"input {slot.name!r} has the shape {list(shape)}, but its data is nested as {nesting}.")
    dtype = DTYPES[slot.datatype]
    by_kind: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
    allowed = by_kind.get(dtype.kind, {int, float})
    kinds = set(map(type, data))
    if float in allowed and str in kinds:
        data = [_NOT_FINITE.get(element, element) if type(element) is str else element for element in data]
        kinds = set(map(type, data))
    if not allowed >= kinds:
        stray = next(element for element in data if type(element) not in allowed)
        raise ShapeError(f"input {slot.name!r} is {slot.datatype}, but its data holds {stray!r:.60}.")
    if dtype.kind in "iu" and data:
        limits = np.iinfo(dtype)
        if stray := next((n for n in (min(data), max(data)) if not limits.min <= n <= limits.max), None):
            raise ShapeError(f"input {slot.name!r} holds {stray}, outside {slot.datatype}'s range.")
    if str in allowed:  # JSON can spell half of a surrogate pair.
        data = [text_of(text.encode(errors="surrogatepass"), slot.name) for text in data]
    if float not in allowed:
        return _shaped(np.array(data, dtype), slot, shape)
    try:
        wide = np.array(data, np.float64)
    except OverflowError:
        raise ShapeError(f"input {slot.name!r} holds a number outside {slot.datatype}'s range.") from None
    with np.errstate(over="ignore"):
        flat = wide.astype(dtype)
    if (lost := wide[np.isinf(flat) & np.isfinite(wide)]).size:
        raise ShapeError(f"input {slot.name!r} holds {lost[0]}, outside {slot.datatype}'s range.")
    return _shaped(flat, slot, shape)


def datatype_of(tensor: Tensor) -> str:
    return "BYTES" if tensor.dtype.kind in "OU" else DATATYPES[tensor.dtype]


def encoded_strings(tensor: Tensor) -> list[bytes]:
    return [text if isinstance(text, bytes) else text.encode(errors="replace") for text in tensor.flat]


def to_binary(tensor: Tensor) -> bytes:
    if datatype_of(tensor) == "BYTES":
        return b"".join(_LENGTH.pack(len(raw)) + raw for raw in encoded_strings(tensor))
    return tensor.tobytes()


def to_json(tensor: Tensor) -> list[Any]:
    if datatype_of(tensor) == "BYTES":
        return [raw.decode(errors="replace") for raw in encoded_strings(tensor)]
    flat = tensor.reshape(-1)
    data: list[Any] = flat.tolist()
    for at in np.flatnonzero(~np.isfinite(flat)).tolist():
        data[at] = "NaN" if math.isnan(data[at]) else "Infinity" if data[at] > 0 else "-Infinity"
    return data
