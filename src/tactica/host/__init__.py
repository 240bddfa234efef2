"""Steps that run as Python. `runtime/loading.py` finds each function, and gives it its settings as keywords."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray


def as_text(array: Any) -> Array:
    """An array of `str` objects, whichever way the strings came."""
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in np.asarray(array, object).flat]
    if wrong := [type(item).__name__ for item in items if not isinstance(item, str)]:
        raise TypeError(f"it needs strings, but was given a {wrong[0]}")
    return np.array(items, object).reshape(np.shape(array))
