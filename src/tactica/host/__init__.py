"""Steps that run as Python. Each module has `prepare(payload)`, which gives the function to call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray


def chooser(*functions: Callable[..., Any]) -> Callable[[Mapping[str, Any]], Callable[..., Sequence[Any]]]:
    """A `prepare` whose payload names one of the functions and its settings. A tuple stands for several results."""
    by_name = {function.__name__: function for function in functions}

    def prepare(payload: Mapping[str, Any]) -> Callable[..., Sequence[Any]]:
        function, settings = by_name[payload["function"]], payload["settings"]

        def call(*arguments: Any) -> Sequence[Any]:
            result = function(*arguments, **settings)
            return result if isinstance(result, tuple) else (result,)

        return call

    return prepare


def as_text(array: Any) -> Array:
    """An array of `str` objects, whichever way the strings came."""
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in np.asarray(array, object).flat]
    if wrong := [type(item).__name__ for item in items if not isinstance(item, str)]:
        raise TypeError(f"it needs strings, but was given a {wrong[0]}")
    return np.array(items, object).reshape(np.shape(array))
