"""Takes up an engine's recipe again, and checks new weights against it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from tactica.errors import EngineFileError, ModelError
from tactica.importer import matching
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import F16, F32
from tactica.ir.weights import same_values
from tactica.onnx_model import reader
from tactica.passes.magnitudes import finite_peak
from tactica.runtime.engine_file import Contents

Weights: TypeAlias = dict[str, np.ndarray[Any, Any]]


def recipe_of(contents: Contents) -> reader.Recipe:
    try:
        return reader.from_parts(contents.graph, contents.weights)
    except Exception as error:  # Each parser of protobuf has exceptions of its own.
        raise EngineFileError("the engine is damaged: its graph cannot be read. Copy or build it again.") from error


def _copied(name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).copy()
    except (TypeError, ValueError) as error:
        raise ModelError(f"the new weight {name!r} is a {type(value).__name__} that is no array: {error}") from None


def _by_name(given: Mapping[str, Any], old: Weights) -> Weights:
    for name in given:
        if name not in old:
            near = difflib.get_close_matches(str(name), old) or list(old)[:3]
            raise ModelError(
                f"the engine has no weight {name!r}. `engine.weights` lists those that it has"
                + (f", such as {', '.join(map(repr, near))}." if near else ": none.")
            )
    return {name: _copied(name, value) for name, value in given.items()}


def new_weights(contents: Contents, source: Any, frozen: Collection[str], uses_fp16: bool) -> Weights:
    """Those that a refit replaces, from a mapping by name or from a model."""
    old = contents.weights
    if isinstance(source, Mapping):
        new = _by_name(source, old)
    else:
        new = matching.matched_weights(recipe_of(contents), reader.read(source))
    for name, array in new.items():
        before = old[name]
        if (array.dtype, array.shape) != (before.dtype, before.shape):
            raise ModelError(
                f"the weight {name!r} is {before.dtype} {format_shape(before.shape)}, but the new one is "
                f"{array.dtype} {format_shape(array.shape)}. Convert it, or build a new engine."
            )
        if uses_fp16 and array.dtype == F32.numpy and finite_peak(array) > F16.largest >= finite_peak(before):
            raise ModelError(
                f"the new weight {name!r} reaches {finite_peak(array):.3g}, beyond the float16 in which this engine "
                "may keep it. Build a new engine, which will keep it wide."
            )
    if refused := [name for name in new if name in frozen and not same_values(old[name], new[name])]:
        listed = ", ".join(map(repr, refused[:8])) + (f" and {len(refused) - 8} more" if refused[8:] else "")
        raise ModelError(
            f"the values of {listed} were compiled into the engine, so a refit cannot change them. Build a new engine."
        )
    return {name: array for name, array in new.items() if name not in frozen}
