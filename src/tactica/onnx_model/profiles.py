"""Reads profiles as users write them, by input, pattern or dim name, and gives a decoder those that it needs."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import onnx

from tactica.errors import ShapeError
from tactica.ir.constraints import Origin
from tactica.ir.interface import UNLIMITED, DimRange, Profile, check_names
from tactica.ir.state import State

from . import decoders
from .signature import checked_profile, dynamic_dims, input_specs

DimRanges: TypeAlias = dict[Origin, DimRange]
_USUAL_LENGTH = 256
"""The past and the prompt that a decoder is tuned for, and any other dim of which only the max is given."""


def _dim_range(name: str, given: Any, may_be_empty: bool, is_batch: bool) -> DimRange:
    """From (min, opt, max), or from the max alone. The command line gives each number as a shape of one dim."""
    try:
        three = (None, None, given) if hasattr(given, "__index__") and not hasattr(given, "__len__") else given
        numbers: Iterable[Any] = (n[0] if isinstance(n, tuple) and len(n) == 1 else n for n in three)
        low, best, high = (n if n is None else operator.index(n) for n in numbers)
        high = operator.index(high)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ShapeError(f"the range of dim {name!r} must be (min, opt, max) or a max alone, not {given!r}.") from None
    low = min(int(not may_be_empty), high) if low is None else low
    best = max(min(1 if is_batch else _USUAL_LENGTH, high - may_be_empty), low) if best is None else best
    if not 0 <= low <= best <= high:
        raise ShapeError(
            f"the range of dim {name!r} has min {low}, opt {best} and max {high}. "
            "They must be in that order, from least to greatest, and none below 0."
        )
    return low, best, high


def _is_opt_alone(three: Any) -> bool:
    return isinstance(three, (tuple, list)) and len(three) == 3 and three[0] is None and three[2] is None


def read(graph: onnx.GraphProto, given: Any, values: Mapping[str, Any] | None) -> Profile:
    """An input's own name counts first, then the last pattern that matches it, and then the names of its dims."""
    if isinstance(given, Profile):
        return given
    specs = input_specs(graph)
    if not isinstance(given, Mapping):
        raise ShapeError(f"a profile maps input names to (min, opt, max) shapes; {given!r} does not.")
    names, lengths = [spec.name for spec in specs], set(_cache_lengths(graph))
    dims = {Origin(value.name, axis): name for value in graph.input for axis, name in dynamic_dims(value).items()}
    shapes, ranges = dict[str, Any](), DimRanges()
    for key, three in given.items():
        if key in names:
            continue
        if named := [dim for dim, name in dims.items() if name and name == key]:
            found = _dim_range(key, three, lengths.issuperset(named), named[0].position == 0)
            ranges.update(dict.fromkeys(named, found))
        elif matched := [name for name in names if isinstance(key, str) and fnmatchcase(name, key)]:
            shapes.update(dict.fromkeys(matched, three))
        else:
            known = ", ".join(map(repr, dict.fromkeys(filter(None, dims.values()))))
            check_names([key], specs, "the profile", f" Its dims are named {known}." if known else "")
    shapes |= {name: three for name, three in given.items() if name in names}
    open_ended = {name: (three[1],) * 3 for name, three in shapes.items() if _is_opt_alone(three)}
    usual = {name: three[1] for name, three in checked_profile(specs, open_ended, None).shapes.items()}
    shapes = {name: three for name, three in shapes.items() if name not in usual}
    if alone := [name for name, three in shapes.items() if isinstance(three, tuple) and three[:1] == (None,)]:
        raise ShapeError(f"input {alone[0]!r} has a max alone, as only a named dim may. Give it an opt or a min too.")
    profile = replace(checked_profile(specs, shapes, values), usual=usual)
    return _with_ranges(graph, profile, ranges | ranges_of(profile))


def ranges_of(profile: Profile) -> DimRanges:
    by_input = profile.by_axis().items()
    return {Origin(name, axis): three for name, own in by_input for axis, three in enumerate(own) if three}


def _with_ranges(graph: onnx.GraphProto, profile: Profile, ranges: DimRanges) -> Profile:
    """An input whose dims all have limits goes among the shapes, and any other among the dims."""
    shapes, dims = {}, {}
    for spec in input_specs(graph):
        if spec.shape is None or not spec.shape:
            shapes.update({spec.name: profile.shapes[spec.name]} if spec.name in profile.shapes else {})
        elif any(Origin(spec.name, axis) in ranges for axis in range(len(spec.shape))):
            own = [ranges.get(Origin(spec.name, axis)) if n is None else (n, n, n) for axis, n in enumerate(spec.shape)]
            if len(limited := [three for three in own if three and three[2] != UNLIMITED]) == len(own):
                low, best, high = zip(*limited, strict=True)
                shapes[spec.name] = low, best, high
            else:
                dims[spec.name] = tuple(own)
    return replace(profile, shapes=shapes | profile.shapes if ranges == ranges_of(profile) else shapes, dims=dims)


def _cache_lengths(graph: onnx.GraphProto) -> list[Origin]:
    caches = (value for value in graph.input if decoders.is_cache(value.name))
    return [Origin(value.name, axis) for value in caches if (axis := decoders.length_axis(value)) is not None]


def _decoder_ranges(graph: onnx.GraphProto, past: DimRange, new: DimRange, lengths: list[Origin]) -> DimRanges:
    ranges = dict.fromkeys(decoders.token_counts(graph), new) | dict.fromkeys(lengths, past)
    if mask := decoders.mask_length(graph):
        ranges[mask] = 1, past[1] + new[1], min(past[2] + new[2], UNLIMITED)
    return ranges


def _token_ranges(graph: onnx.GraphProto, given: DimRanges, most: int) -> list[DimRange]:
    """One new token and a prompt want different kernels and fusions, so each gets a plan of its own."""
    tokens = decoders.token_input(graph)
    if fixed := next(spec.shape[1] for spec in input_specs(graph) if spec.name == tokens and spec.shape):
        return [(fixed,) * 3]
    low, best, high = given.get(Origin(tokens, 1), (1, 1, most))
    high = min(high, most)
    best = min(best if best > 1 else max(min(_USUAL_LENGTH, high // 2), 2), high)
    return [(1, 1, 1)] * (low <= 1) + [(min(max(low, 2), high), best, high)] * (high > 1)


def for_decoder(graph: onnx.GraphProto, profile: Profile) -> list[Profile]:
    """Fills in what a profile leaves open of a decoder whose cache the caller passes. The cache may start empty."""
    given, tokens = ranges_of(profile), decoders.token_input(graph)
    pairs, made_by = decoders.cache_pairs(graph), decoders.producers(graph)
    lengths = [dim for dim in _cache_lengths(graph) if dim.input in pairs]
    if not lengths or any(made_by[name].op_type == "TensorScatter" for name in pairs.values() if name in made_by):
        return [profile]
    own = [dim for dim in lengths if not decoders.is_cross_cache(dim.input)]
    past = next((given[dim] for dim in own if dim in given), (0, _USUAL_LENGTH, UNLIMITED))
    crosses = dict.fromkeys(set(lengths) - set(own), (0, _USUAL_LENGTH, UNLIMITED))
    if not tokens or Origin(tokens, 1) in given or decoders.mask_length(graph) in given:
        return [_with_ranges(graph, profile, crosses | dict.fromkeys(own, past) | given)]
    counts = _token_ranges(graph, given, max(past[2], 2))
    return [_with_ranges(graph, profile, crosses | _decoder_ranges(graph, past, n, own) | given) for n in counts]


def for_state(graph: onnx.GraphProto, profile: Profile, state: State) -> list[Profile]:
    """The profiles of an engine with state. They name its first tensor of each length, and no other."""
    given, most = ranges_of(profile), state.capacity or UNLIMITED
    leaders = [Origin(one.input, one.axis) for one in state.tensors if one.axis is not None and one.leader == one.input]
    ranges = {dim: three for dim, three in given.items() if dim.input not in state.inputs}
    for spec in state.tensors:
        for axis, source in enumerate(spec.shape):
            if isinstance(source, Origin) and (three := given.get(Origin(spec.input, axis))):
                ranges.setdefault(source, three)
    usual = next((given[dim][1] for dim in leaders if dim in given), min(most // 2, 2 * _USUAL_LENGTH))

    def made(past: DimRange, new: DimRange | None, switch: int = 1) -> Profile:
        own = _decoder_ranges(graph, past, new, leaders) if new else dict.fromkeys(leaders, past)
        if new and (mask := decoders.mask_length(graph)):
            own[mask] = *own[mask][:2], most
        values = profile.values | ({state.switch: ((switch,),) * 3} if state.switch else {})
        return _with_ranges(graph, replace(profile, values=values), ranges | own)

    if not state.tokens:
        return [made((0, min(usual, most - 1), most), None)]
    counts = _token_ranges(graph, given, most)
    if state.switch:
        low, high = counts[0][0], counts[-1][2]
        later = made((0, min(usual, most - low), most), (low, low, high))
        return [later, made((0, 0, 0), (low, counts[-1][1], high), switch=0)]
    return [made((0, min(usual, most - new[1]), most), new) for new in counts]
