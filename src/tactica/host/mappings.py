"""The lookups of `ai.onnx.ml`: labels, categories and maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tactica.ir import dtypes

from . import Array, as_text, strings

_MAX_COUPLING_ROUNDS = 100


def places(tensor: Array, *, keys: Sequence[str], strict: bool) -> Array:
    """Each string's position among the keys, the last where one repeats, or else their count."""
    known, texts = {key: place for place, key in enumerate(keys)}, as_text(tensor)
    if strict and (unknown := [text for text in texts.flat if text not in known]):
        raise ValueError(f"{unknown[0]!r} is not one of its categories")
    return np.array([known.get(text, len(keys)) for text in texts.flat], np.int64).reshape(tensor.shape)


def zip_map(scores: Array, *, labels: Sequence[Any]) -> list[dict[Any, float]]:
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]


def _row(values: Sequence[Any], dtype: str) -> Array:
    if dtype == "object":
        return np.array([[value if isinstance(value, str) else f"{value:f}" for value in values]], object)
    is_text = any(isinstance(value, str) for value in values)
    return strings.cast(np.array([values], object), dtype=dtype) if is_text else np.array([values]).astype(dtype)


def vectorize(mapping: Mapping[Any, Any], *, keys: Sequence[Any], dtype: str) -> Array:
    return _row([mapping.get(key, "" if dtypes.named(dtype) is dtypes.OBJECT else 0) for key in keys], dtype)


def flatten_map(mapping: Mapping[int, Any], *, length: int | None, dtype: str) -> Array:
    if length is not None and (outside := [key for key in mapping if not 0 <= key < length]):
        raise ValueError(f"its map has the key {outside[0]}, outside 0 to {length - 1}")
    is_text = dtype == "object" or any(isinstance(value, str) for value in mapping.values())
    keys = sorted(mapping) if length is None else range(length)
    return _row([mapping.get(key, "0" if is_text else 0) for key in keys], dtype)


def couple(pairs: Array, *, classes: int) -> Array:
    """Class probabilities from those of each pair, by the second method of Wu, Lin and Weng (2004).

    It stops as early as LIBSVM does, since the models were fitted with that.
    """
    wins = np.zeros((len(pairs), classes, classes))
    first, second = np.triu_indices(classes, 1)
    wins[:, first, second], wins[:, second, first] = pairs, 1 - pairs
    q = -wins * wins.transpose(0, 2, 1) + np.eye(classes) * (wins**2).sum(1)[:, None]
    p = np.full((len(pairs), classes), 1 / classes)

    def slopes() -> Array:
        pulls = np.einsum("nij,nj->ni", q, p)
        return pulls - (p * pulls).sum(1, keepdims=True)

    for _ in range(max(_MAX_COUPLING_ROUNDS, classes)):
        if not (unsettled := np.abs(slopes()).max(1) >= 0.005 / classes).any():
            break
        for k in range(classes):
            p[:, k] -= unsettled * slopes()[:, k] / q[:, k, k]
            p /= p.sum(1, keepdims=True)
    return p
