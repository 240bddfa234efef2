"""The sequences that seeds start."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import Array

_STEP = 0x9E3779B97F4A7C15
"""Odd, so that no key comes twice."""


def prepare(payload: Mapping[str, Any]) -> Callable[[], Sequence[Array]]:
    """Each call gives the next key. The first is the seed itself."""
    keys = itertools.count(payload["settings"]["seed"], _STEP)
    return lambda: [np.array([next(keys) % 2**64], np.uint64)]
