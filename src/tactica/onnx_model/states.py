"""Pairs a model's inputs with its outputs as state, and works out the shape of each one's memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import onnx

from tactica.errors import Error, ModelError
from tactica.ir.constraints import Origin
from tactica.ir.dtypes import OBJECT
from tactica.ir.interface import UNLIMITED
from tactica.ir.state import State, StateSpec

from . import decoders
from .profiles import DimRanges
from .signature import dynamic_dims, input_specs

DEFAULT_CAPACITY = 2048


def _pairs(graph: onnx.GraphProto, asked: Any) -> dict[str, str]:
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    listing = f"Its inputs are {', '.join(map(repr, inputs))}, and its outputs {', '.join(map(repr, outputs))}."
    if isinstance(asked, str) and asked == "auto":
        if pairs := decoders.cache_pairs(graph):
            return pairs
        raise ModelError(
            "the model has no input such as 'past_key_values.0.key' with an output such as 'present.0.key'. "
            f"Name its state, as in {{'h_in': 'h_out'}}. {listing}"
        )
    if not isinstance(asked, Mapping) or not asked:
        raise Error(f'`state` is "auto" or a dict from input name to output name, not {asked!r}.')
    for role, names, known in (("input", asked, inputs), ("output", asked.values(), outputs)):
        if unknown := [name for name in names if name not in known]:
            raise ModelError(f"the state names {unknown[0]!r}, which is not an {role} of the model. {listing}")
    if twice := [name for name in asked.values() if [*asked.values()].count(name) > 1]:
        raise ModelError(f"the state names output {twice[0]!r} for several inputs. Give each input its own.")
    return {name: asked[name] for name in inputs if name in asked}


def _checked_capacity(capacity: Any) -> int:
    if isinstance(capacity, bool) or not hasattr(capacity, "__index__") or not 0 < capacity < UNLIMITED // 2:
        raise Error(f"the capacity is a whole number from 1 to {UNLIMITED // 2 - 1:,}, not {capacity!r}.")
    return operator.index(capacity)


class _Shapes:
    def __init__(self, graph: onnx.GraphProto, pairs: Mapping[str, str], ranges: DimRanges, asked: int | None) -> None:
        self._pairs, self._ranges, self._asked = pairs, ranges, asked
        self._inputs, self._outputs = ({one.name: one for one in values} for values in (graph.input, graph.output))
        self._specs, self.made_by = {spec.name: spec for spec in input_specs(graph)}, decoders.producers(graph)
        self._alike = [dim.input for dim in decoders.lengths_alike(graph) if dim.input in pairs]
        own = [value for value in graph.input if value.name not in pairs]
        self._named = {n: Origin(one.name, axis) for one in own[::-1] for axis, n in dynamic_dims(one).items() if n}
        first = decoders.token_input(graph) or next((one.name for one in own if self._specs[one.name].shape), "")
        batches = [dim for name, dim in self._named.items() if "batch" in name.lower()]
        self._batch: int | Origin = batches[-1] if batches else Origin(first, 0) if first else 1
        lengths = (ranges.get(Origin(name, axis)) for name in pairs if (axis := self._length_axis(name)) is not None)
        self.capacity = asked or max(
            (one[2] for one in lengths if one and one[2] < UNLIMITED), default=DEFAULT_CAPACITY
        )

    def _length_axis(self, name: str) -> int | None:
        if decoders.is_cache(name) or self.scatter_into(name):
            return decoders.length_axis(self._inputs[name])
        after = dynamic_dims(self._outputs[self._pairs[name]])
        dims = dynamic_dims(self._inputs[name]).items() if self._asked else ()
        own = (axis for axis, n in dims if n not in self._named and "batch" not in n.lower() and after.get(axis) != n)
        return max(own, default=None)

    def scatter_into(self, name: str) -> onnx.NodeProto | None:
        node = self.made_by.get(self._pairs[name])
        return node if node and node.op_type == "TensorScatter" else None

    def spec(self, name: str) -> StateSpec:
        declared, axis = self._specs[name], self._length_axis(name)
        if declared.shape is None or declared.dtype is OBJECT:
            raise ModelError(f"input {name!r} cannot be state, since it is no tensor of numbers with a known rank.")
        shape: list[int | Origin] = [extent or 0 for extent in declared.shape]
        for at, dim in dynamic_dims(self._inputs[name]).items():
            low, _, high = self._ranges.get(Origin(name, at), (0, 0, 1))
            if at == axis and decoders.is_cross_cache(name) and decoders.ENCODED in self._inputs:
                shape[at], axis = Origin(decoders.ENCODED, 1), None
            elif at == axis:
                shape[at], axis = self.capacity, None if self.scatter_into(name) else at
            elif dim in self._named or low == high:
                shape[at] = self._named.get(dim, low)
            elif self._batch not in shape[:at]:
                shape[at] = self._batch
            else:
                raise ModelError(
                    f"the state {name!r} has a dynamic axis {at}, which no other input decides. Give its size in the "
                    f"profile, as in {{{dim or name!r}: (min, opt, max)}} with all three equal."
                    + " If it is to grow, give a capacity."
                    * (self._asked is None)
                )
        leader = "" if axis is None else self._alike[0] if name in self._alike else name
        return StateSpec(
            name, self._pairs[name], declared.dtype.name, tuple(shape), axis, leader, decoders.is_cache(name)
        )


def _slots(spec: StateSpec, scatter: onnx.NodeProto | None) -> int | None:
    """The positions of a cache of a fixed size, unless it wraps around."""
    attributes = {one.name: one for one in scatter.attribute} if scatter else {}
    if scatter is None or ("mode" in attributes and attributes["mode"].s == b"circular"):
        return None
    axis = attributes["axis"].i if "axis" in attributes else -2
    return extent if abs(axis) < len(spec.shape) and isinstance(extent := spec.shape[axis], int) else None


def find(graph: onnx.GraphProto, asked: Any, capacity: Any, ranges: DimRanges) -> State:
    """`asked` and `capacity` are as `tactica.build` takes them, and `ranges` are those of its first profile."""
    pairs, capacity = _pairs(graph, asked), None if capacity is None else _checked_capacity(capacity)
    shapes = _Shapes(graph, pairs, ranges, capacity)
    specs = tuple(map(shapes.spec, pairs))
    limits = {spec.input: slots for spec in specs if (slots := _slots(spec, shapes.scatter_into(spec.input)))}
    limits |= {spec.input: shapes.capacity for spec in specs if spec.axis is not None}
    if capacity and (fixed := [name for name, limit in limits.items() if limit < capacity]):
        raise ModelError(
            f"the capacity is {capacity}, but the model fixes {fixed[0]!r} at {limits[fixed[0]]} positions. "
            "Leave out the capacity, or export the model with a larger cache."
        )
    is_decoder = any(spec.is_cache for spec in specs)
    writers = {node.op_type for spec in specs if (node := shapes.made_by.get(spec.output))}
    return State(
        specs,
        min(shapes.capacity if capacity else UNLIMITED, *limits.values()) if limits else None,
        decoders.token_input(graph) if is_decoder else "",
        mask.input if is_decoder and (mask := decoders.mask_length(graph)) else "",
        decoders.SWITCH if is_decoder and any(value.name == decoders.SWITCH for value in graph.input) else "",
        pads_right=not writers.isdisjoint(("GroupQueryAttention", "TensorScatter")),
    )
