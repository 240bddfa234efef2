"""Sequences as lists of arrays, and optionals as their content or None. No function changes its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tactica.errors import ShapeError
from tactica.ir import dtypes

from . import Array, as_text


def _accepted_tensor(value: Any, name: str, dtype: str | None) -> Any:
    if dtype is None:
        if not isinstance(value, (Mapping, list)):
            raise ShapeError(f"input {name!r} must hold a dict, not a {type(value).__name__}.")
        return value.copy() if isinstance(value, list) else dict(value)
    array = np.array(value.detach() if hasattr(value, "detach") else value)
    if dtypes.from_numpy(array.dtype) is not dtypes.named(dtype):
        wanted = "strings" if dtype == "object" else dtype
        raise ShapeError(f"input {name!r} must hold tensors of {wanted}, but has one of {array.dtype}. Convert it.")
    return as_text(array) if dtype == "object" else array


def accept(value: Any, *, name: str, dtype: str | None, sequence: bool, optional: bool) -> Any:
    if value is None:
        if not optional:
            raise ShapeError(f"input {name!r} is None, but the model does not declare it optional.")
        return None
    if not sequence:
        return _accepted_tensor(value, name, dtype)
    if not isinstance(value, (list, tuple)):
        raise ShapeError(f"input {name!r} is a sequence, so it must be a list, not a {type(value).__name__}.")
    return [_accepted_tensor(item, name, dtype) for item in value]


def _count(number: int) -> Array:
    return np.empty((number, 0), object)


def _position(given: Array, length: int, last: int) -> int:
    position = int(given.item())
    if not -length <= position <= last:
        raise IndexError(f"its position, {position}, is outside a sequence of {length}")
    return position + length * (position < 0)


def nothing() -> None:
    return None


def copy(tensor: Array) -> Array:
    return as_text(tensor) if tensor.dtype.kind in "OUS" else tensor


def presence(value: Any) -> Array:
    return _count(int(value is not None))


def content(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional that it reads is empty")
    return value


def rank(tensor: Array | None) -> Array:
    return _count(content(tensor).ndim)


def construct(*items: Array) -> list[Array]:
    return list(map(copy, items))


def length(sequence: list[Array]) -> Array:
    return _count(len(content(sequence)))


def at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(content(sequence)), len(sequence) - 1)]


def insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    where = len(content(sequence)) if position is None else _position(position, len(sequence), len(sequence))
    return [*sequence[:where], copy(item), *sequence[where:]]


def erase(sequence: list[Array], position: Array) -> list[Array]:
    where = _position(position, len(content(sequence)), len(sequence) - 1)
    return [*sequence[:where], *sequence[where + 1 :]]


def split(tensor: Array, parts: Array | None = None, *, axis: int, keeps: bool) -> list[Array]:
    extent = tensor.shape[axis]
    if parts is None or parts.ndim == 0:
        each = 1 if parts is None else int(parts)
        if each < 1:
            raise ValueError(f"it needs parts of at least 1, not {each}")
        parts = np.minimum(each, extent - np.arange(0, extent, each))
    if parts.sum() != extent or (parts < 0).any():
        raise ValueError(f"its parts, {parts.tolist()}, do not make up an axis of {extent}")
    pieces = np.split(copy(tensor), np.cumsum(parts), axis)[:-1]
    return [np.array(piece if keeps else piece.squeeze(axis), order="C") for piece in pieces]


def concat(sequence: list[Array], *, axis: int, stacks: bool) -> Array:
    if not content(sequence):
        raise ValueError("its sequence is empty")
    return np.stack(sequence, axis) if stacks else np.concatenate(sequence, axis)
