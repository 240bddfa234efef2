"""Tensors of strings, as arrays of `str` objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from tactica.ir import dtypes
from tactica.text import compile_pattern

from . import Array, as_text

_TURKIC_LOWER = str.maketrans("I\u0130", "\u0131i")


def _each(function: Callable[[Any], Any], array: Array, dtype: Any = object) -> Array:
    return np.array([function(item) for item in array.flat], dtype).reshape(array.shape)


def encode(*tensors: Array) -> tuple[Array, ...]:
    """A sorted table, and each string's place in it. The empty string is number 0, so it pads as zeros do."""
    texts = list(map(as_text, tensors))
    table = sorted({"", *(item for text in texts for item in text.flat)})
    places = {item: place for place, item in enumerate(table)}
    return np.array(table, object), *(_each(places.__getitem__, text, np.int64) for text in texts)


def decode(table: Array, codes: Array) -> Array:
    return table[codes.reshape(-1)].reshape(codes.shape)


def _written(number: Any) -> str:
    if np.asarray(number).dtype.kind == "b":
        return str(int(number))
    text = str(number)
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _whole(text: str) -> int:
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ValueError(f"{text!r} is not a number") from None
    if not number.is_finite() or number.adjusted() > 20:
        raise ValueError(f"{text!r} does not fit in an integer")
    return int(number) % 2**64


def cast(tensor: Array, *, dtype: str) -> Array:
    target = dtypes.named(dtype)
    if target is dtypes.OBJECT:
        return _each(_written, tensor)
    if target.is_integer:
        return _each(_whole, as_text(tensor), np.uint64).view(np.int64).astype(target.numpy)
    with np.errstate(over="ignore"):
        return _each(float, as_text(tensor), np.float64).astype(target.numpy)


def concat(a: Array, b: Array) -> Array:
    return np.asarray(as_text(a) + as_text(b), object)


def full_match(tensor: Array, *, pattern: str) -> Array:
    matches = compile_pattern(pattern).fullmatch
    return _each(lambda text: matches(text.encode(errors="surrogateescape")) is not None, as_text(tensor), bool)


def split(tensor: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows: list[list[str]] = [text.split(delimiter or None, most) if text else [] for text in as_text(tensor).flat]
    width = max(map(len, rows), default=0)
    padded = np.array([[*row, *[""] * (width - len(row))] for row in rows], object)
    return padded.reshape(*tensor.shape, width), np.array(list(map(len, rows)), np.int64).reshape(tensor.shape)


def normalize(tensor: Array, *, case: str, case_sensitive: bool, stopwords: Sequence[str], locale: str) -> Array:
    is_turkic = locale.lower().replace("-", "_").partition(".")[0].partition("_")[0] in ("tr", "az")

    def lower(word: str) -> str:
        return (word.translate(_TURKIC_LOWER) if is_turkic else word).lower()

    def upper(word: str) -> str:
        return (word.replace("i", "\u0130") if is_turkic else word).upper()

    key: Callable[[str], str] = str if case_sensitive else lower
    change: Callable[[str], str] = lower if case == "LOWER" else upper if case == "UPPER" else str
    stops = set(map(key, stopwords))
    kept = [change(word) for word in as_text(tensor).flat if key(word) not in stops]
    return np.array(kept or [""], object).reshape(*tensor.shape[:-1], -1)


def count_ngrams(
    tokens: Array, *, ngrams: Sequence[Sequence[Any]], columns: Sequence[int], lengths: Sequence[int], most_skipped: int
) -> Array:
    """How often each n-gram occurs in each row, with every even gap between its tokens up to `most_skipped`."""
    column_of = dict(zip(map(tuple, ngrams), columns, strict=True))
    rows = np.atleast_2d(as_text(tokens) if tokens.dtype.kind in "OUS" else tokens).tolist()
    counts = np.zeros((len(rows), max(columns) + 1), np.float32)
    for row, found in zip(rows, counts, strict=True):
        for length in lengths:
            for stride in range(1, min(most_skipped, len(row)) + 2 if length > 1 else 2):
                for start in range(len(row) - (length - 1) * stride):
                    if (column := column_of.get(tuple(row[start : start + length * stride : stride]))) is not None:
                        found[column] += 1
    return counts if tokens.ndim == 2 else counts[0]
