"""Takes up an engine's recipe again, checks new weights against it, and finds whether they need new kernels."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from tactica.errors import EngineFileError, ModelError, listed, log
from tactica.importer import matching
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import F16, F32
from tactica.ir.weights import same_values
from tactica.onnx_model import graphs, reader
from tactica.passes.magnitudes import LARGE, TINY, finite_peak
from tactica.quantize.staleness import without_stale_ranges
from tactica.runtime.engine_file import Contents

from .options import Options
from .pins import Pins

Weights: TypeAlias = dict[str, np.ndarray]
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_MAX_DRIFT = 16
"""By how much the weight matrices together may scale an activation before its type is chosen again."""


def recipe_of(contents: Contents) -> reader.Recipe:
    try:
        return reader.from_parts(contents.graph, contents.weights)
    except Exception as error:  # Each parser of protobuf has exceptions of its own.
        raise EngineFileError("the engine is damaged: its graph cannot be read. Copy or build it again.") from error


def _copied(name: str, value: Any) -> np.ndarray:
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


def new_weights(contents: Contents, source: Any, frozen: Collection[str]) -> Weights:
    """The weights that a refit replaces, from a mapping by name or from a model."""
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
    if refused := [name for name in new if name in frozen and not same_values(old[name], new[name])]:
        names = listed(refused, 8)
        raise ModelError(
            f"the values of {names} were compiled into the engine, so a refit cannot change them. Build a new engine."
        )
    return {name: array for name, array in new.items() if name not in frozen}


def _outgrowing_float16(old: Weights, changed: Weights) -> list[str]:
    """The weights that are now too large or too small for the types that were chosen with the old ones."""
    extreme, drifts = [], {}
    for name, array in changed.items():
        if array.dtype == F32.numpy and (after := finite_peak(array)):
            before = finite_peak(old[name]) or 1.0
            if after > max(LARGE, before) or after < min(TINY, before):
                extreme.append(name)
            elif array.ndim > 1 and not 0.5 <= after / before <= 2:
                drifts[name] = max(after / before, before / after)
    return extreme or (list(drifts) if math.prod(drifts.values()) > _MAX_DRIFT else [])


def _refuse_if_pinned(recipe: reader.Recipe, options: Options, weights: Weights) -> None:
    """A rebuild keeps a weight wide, unless a pin forbids that."""
    pins = Pins(options.pins)
    for node in recipe.model.graph.node:
        for name in weights.keys() & graphs.reads(node) if pins.of(graphs.label(node)) == "fp16" else ():
            if not _SMALLEST_NORMAL <= (peak := finite_peak(weights[name])) <= F16.largest:
                raise ModelError(
                    f"the new weight {name!r} reaches {peak:.3g}, which float16 does not hold, and "
                    f"{graphs.label(node)!r} is pinned to fp16. Build a new engine without that pin."
                )


def options_for_rebuild(contents: Contents, options: Options, new: Weights) -> Options | None:
    """None if the engine's kernels are right for the new weights too."""
    if not options.uses_fp16:
        return None
    changed = {name: array for name, array in new.items() if not same_values(contents.weights[name], array)}
    if outgrown := _outgrowing_float16(contents.weights, changed):
        _refuse_if_pinned(recipe_of(contents), options, {name: changed[name] for name in outgrown})
        log.warning("Compiling again, since float16 may not suit the new values of %s.", listed(outgrown))
    old = options.quantization
    quantization = without_stale_ranges(old, recipe_of(contents), changed) if old.ranges else old
    if stale := [name for name in quantization.unquantized if name not in old.unquantized]:
        log.warning(
            "The ranges of %s were measured with the old weights, so their layers are compiled again in 16 bits, "
            "which is slower. To keep them in %s, give the refit calibration data.",
            listed(stale),
            options.precision,
        )
    return options.quantized(quantization) if outgrown or stale else None
