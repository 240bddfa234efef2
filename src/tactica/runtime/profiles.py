"""Holds the shapes of a call against the model's inputs and the engine's profiles."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tactica.errors import ShapeError
from tactica.ir.constraints import format_shape
from tactica.ir.interface import DimRange, Example, Profile, TensorSpec


def misfit(specs: Sequence[TensorSpec], example: Example) -> str | None:
    """Why the shapes do not suit the ranks and fixed dims of the inputs, if they do not."""
    for spec in specs:
        shape = example.shapes[spec.name]
        if spec.shape is None:
            continue
        if len(shape) != len(spec.shape):
            return (
                f"input {spec.name!r} has {len(shape)} dims ({format_shape(shape)}), "
                f"but the model takes {len(spec.shape)} ({spec.dims})."
            )
        for axis, (fixed, actual) in enumerate(zip(spec.shape, shape, strict=True)):
            if fixed is not None and fixed != actual:
                return (
                    f"input {spec.name!r} is {format_shape(shape)}, but the model takes {spec.dims}: "
                    f"axis {axis} must be {fixed}, not {actual}."
                )
    return None


def _off_range(name: str, shape: Sequence[int], ranges: Sequence[DimRange | None], bounds: str) -> str | None:
    for axis, (three, actual) in enumerate(zip(ranges, shape, strict=True)):
        if three and not three[0] <= actual <= three[2]:
            limit = f"below the min of {three[0]}" if actual < three[0] else f"above the max of {three[2]}"
            return f"input {name!r} is {format_shape(shape)}, outside {bounds}: on axis {axis}, {actual} is {limit}"
    return None


def _outside(profile: Profile, example: Example) -> str | None:
    for name, (low, _, high) in profile.shapes.items():
        shape = example.shapes[name]
        if len(shape) == len(low) and all(map(operator.le, low, shape)) and all(map(operator.le, shape, high)):
            continue
        bounds = f"the profile, which is from {format_shape(low)} to {format_shape(high)}"
        if len(shape) != len(low):
            return f"input {name!r} is {format_shape(shape)}, of another rank than {bounds}"
        return _off_range(name, shape, profile.by_axis()[name], bounds)
    for name, dims in profile.dims.items():
        if reason := _off_range(name, example.shapes[name], dims, "the profile"):
            return reason
    for name, (low, _, high) in profile.values.items():
        values = example.values[name]
        if len(values) != len(low) or not all(a <= b <= c for a, b, c in zip(low, values, high, strict=True)):
            return f"input {name!r} holds {list(values)}, outside its value range, from {list(low)} to {list(high)}"
    return None


def matching(specs: Sequence[TensorSpec], profiles: Sequence[Profile], example: Example) -> int:
    """The position of the first profile that holds the call."""
    if reason := misfit(specs, example):
        raise ShapeError(reason)
    reasons = []
    for at, profile in enumerate(profiles):
        if (reason := _outside(profile, example)) is None:
            return at
        reasons.append(reason)
    listed = "; ".join(f"profile {at}: {why}" if len(reasons) > 1 else str(why) for at, why in enumerate(reasons))
    raise ShapeError(f"{listed}. Resize the input, or build again with a wider profile.")
