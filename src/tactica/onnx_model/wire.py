"""Reads a model's outer layers from protobuf's wire format, which lifts protobuf's limits on size and depth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

MAX_NESTING = 64
_MAX_MESSAGE_DEPTH = 3 * MAX_NESTING + 16  # A graph holds a node, which holds an attribute, which holds a graph.
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


class CutShort(DecodeError):
    def __init__(self, needed: int) -> None:
        self.needed = needed


class TooDeep(Exception):
    """Graphs lie inside one another beyond any limit."""


class _Field(NamedTuple):
    number: int
    whole: memoryview
    payload: memoryview | None
    """What follows the length, in a field that has one."""


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            raise CutShort(at + 1)
        value, at = value | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            return value, at
    raise DecodeError


def _fields(data: memoryview) -> Iterator[_Field]:
    end = 0
    while (start := end) < len(data):
        tag, at = _varint(data, start)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise DecodeError
        if kind in _FIXED_WIDTHS:
            end = at + _FIXED_WIDTHS[kind]
        else:
            value, at = _varint(data, at)
            end = at + value if kind == _DELIMITED else at
        if end > len(data):
            raise CutShort(end)
        yield _Field(number, data[start:end], data[at:end] if kind == _DELIMITED else None)


def _inner_fields(data: memoryview) -> Iterator[_Field]:
    try:
        yield from _fields(data)
    except CutShort:  # Only the outermost message ends where the file does.
        raise DecodeError from None


def _merge(message: Any, field: _Field, depth: int = 0) -> None:
    """Add one field to a message. What protobuf cannot parse at once is parsed a layer at a time."""
    described = message.DESCRIPTOR.fields_by_number.get(field.number)
    if field.payload is None or described is None or described.message_type is None:
        message.MergeFromString(bytes(field.whole))
        return
    if depth > _MAX_MESSAGE_DEPTH:
        raise TooDeep
    child = getattr(message, described.name)
    child = child.add() if hasattr(child, "add") else child
    try:
        child.MergeFromString(bytes(field.payload))
    except DecodeError:
        child.Clear()
        for inner in _inner_fields(field.payload):
            _merge(child, inner, depth + 1)


def parse(data: memoryview) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    """A model whose initializers lack their raw data, and where in `data` each one's is."""
    model, raw = onnx.ModelProto(), []
    for field in list(_fields(data)):
        if field.number != _GRAPH or field.payload is None:
            _merge(model, field)
            continue
        for part in _inner_fields(field.payload):
            if part.number != _INITIALIZER or part.payload is None:
                _merge(model.graph, part)
                continue
            entries = list(_inner_fields(part.payload))
            header = b"".join(entry.whole for entry in entries if entry.number != _RAW_DATA)
            model.graph.initializer.add().MergeFromString(header)
            raw.append(next((entry.payload for entry in reversed(entries) if entry.number == _RAW_DATA), None))
    return model, raw
