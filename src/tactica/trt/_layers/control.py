"""Loops, conditionals and assertions, and the block in which each layer is written.

A layer is inside a loop or a conditional if it depends on one of its entries: a recurrence, an iterator or an input.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tactica.errors import Error

from .._base import Sealed, required
from .._enums import LoopOutput, TripLimit
from .._logging import all_reported
from .._model import Facts
from .records import ILayer, ITensor, Records, Setting, in_order
from .writer import Value, Writer, is_float, widest


class Construct(Sealed):
    name = ""

    def __init__(self, network: Records, kind: str) -> None:
        self._network, self._logger = network, network._logger
        self._boundary: list[Boundary] = []
        self.name = f"(Unnamed {kind}* {len(network._layers)})"

    def _all(self, kind: type[Boundary]) -> list[Any]:
        return [layer for layer in self._boundary if isinstance(layer, kind)]

    def _body(self) -> set[ILayer]:
        """The layers inside it, with all those of the constructs inside it."""
        found, exits = set[ILayer](), {layer for layer in self._boundary if not layer._IS_ENTRY}
        pending: list[ILayer] = [layer for layer in self._boundary if layer._IS_ENTRY]
        while pending:
            layer = pending.pop()
            if layer not in found and layer not in exits:
                found.add(layer)
                pending += [reader for tensor in layer._outputs for reader in tensor._readers]
                if isinstance(layer, Boundary):
                    pending += layer._construct._boundary
        return found

    def _write(self, assembler: Assembler) -> dict[ITensor, str]:
        """Write its one node, and give the names of its outputs."""
        raise NotImplementedError


class Boundary(ILayer):
    _IS_ENTRY = False

    def __init__(self, construct: Construct, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> None:
        super().__init__(construct._network, inputs, outputs, **attributes)
        self._construct = construct
        construct._boundary.append(self)

    def _typed_by(self) -> list[ITensor]:
        return self._reads()

    def _facts(self, integer: Callable[[ITensor], int | None], *inputs: Value) -> Facts:
        """Of its output, whose values differ between trips or branches. `integer` gives a fixed input's value."""
        return Facts(inputs[0].dtype, inputs[0].shape)


@dataclass
class _Block:
    construct: Construct | None
    body: set[ILayer]
    nodes: list[onnx.NodeProto]
    names: dict[ITensor, str] = field(default_factory=dict)


class Assembler:
    """Writes each layer in the innermost block that it must be in."""

    def __init__(self, network: Records, taken: Iterable[str]) -> None:
        self._network, self.w = network, Writer(taken)
        self._blocks = [_Block(None, set(), self.w.nodes)]
        self._writing: list[Construct] = []
        self.names = self._blocks[0].names

    @contextlib.contextmanager
    def inside(
        self, construct: Construct, nodes: list[onnx.NodeProto], entries: Mapping[ITensor, str]
    ) -> Iterator[None]:
        """Meanwhile the layers of the construct's body are written to `nodes`, and its entries have these names."""
        self._blocks.append(_Block(construct, construct._body(), nodes, dict(entries)))
        try:
            yield
        finally:
            self._blocks.pop()

    def _name(self, tensor: ITensor) -> str:
        """Empty if it has not been written."""
        if tensor._layer is None:
            return tensor._key
        return next((block.names[tensor] for block in reversed(self._blocks) if tensor in block.names), "")

    def values(self, tensors: Iterable[ITensor]) -> list[Value]:
        wanted = list(tensors)
        return [Value(name, self._network._facts_of(t)) for t, name in zip(wanted, self.write(wanted), strict=True)]

    def write(self, tensors: list[ITensor]) -> list[str]:
        def needs(layer: ILayer) -> list[ITensor]:
            return [] if isinstance(layer, Boundary) else layer._reads()

        for tensor in in_order(tensors, lambda tensor: bool(self._name(tensor)), needs):
            layer = tensor._layer
            assert layer is not None
            depth = max(at for at, block in enumerate(self._blocks) if not at or layer in block.body)
            blocks, nodes = self._blocks, self.w.nodes
            self._blocks, self.w.nodes = blocks[: depth + 1], blocks[depth].nodes
            blocks[depth].names.update(self._written(layer))
            self._blocks, self.w.nodes = blocks, nodes
        return list(map(self._name, tensors))

    def _written(self, layer: ILayer) -> dict[ITensor, str]:
        if not isinstance(layer, Boundary):
            return dict(zip(layer._outputs, layer._written(self.w, self._name), strict=True))
        construct = layer._construct
        if layer._IS_ENTRY:
            raise Error(
                f"layer {layer.name!r} belongs inside {construct.name!r}, but something outside it, or its condition, "
                "needs the result. Take results out with add_loop_output or add_output."
            )
        if construct in self._writing:
            raise Error(f"{construct.name!r} needs its own output, that of layer {layer.name!r}.")
        self._writing.append(construct)
        names = construct._write(self)
        self._writing.pop()
        return names


def _graph(name: str, nodes: list[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.GraphProto:
    takes, gives = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    return onnx.helper.make_graph(nodes, name, takes, gives)


@contextlib.contextmanager
def _into(w: Writer, nodes: list[onnx.NodeProto], label: str) -> Iterator[None]:
    outer, w.nodes, w.label = w.nodes, nodes, label
    try:
        yield
    finally:
        w.nodes = outer


class ILoopBoundaryLayer(Boundary):
    loop = property(lambda self: self._construct)


class ITripLimitLayer(ILoopBoundaryLayer):
    kind = Setting(TripLimit)


class IRecurrenceLayer(ILoopBoundaryLayer):
    _IS_ENTRY = True
    _MOST_INPUTS = 2

    def _typed_by(self) -> list[ITensor]:
        return self._reads()[:1]

    def _next(self, w: Writer, initial: Value, after: Value) -> str:
        if after.rank != initial.rank or is_float(after.dtype) != is_float(initial.dtype):
            raise self._fault("its next value differs from its initial one in rank or in type")
        return w.cast(after, initial.dtype)


class IIteratorLayer(ILoopBoundaryLayer):
    _IS_ENTRY = True
    axis, reverse = Setting(int), Setting(bool)

    def _facts(self, integer: Callable[[ITensor], int | None], *inputs: Value) -> Facts:
        (x,) = inputs
        if not 0 <= self.axis < x.rank:
            raise ValueError(f"its axis {self.axis} is out of range for rank {x.rank}")
        return Facts(x.dtype, x.shape[: self.axis] + x.shape[self.axis + 1 :])


class ILoopOutputLayer(ILoopBoundaryLayer):
    _MOST_INPUTS = 2
    kind, axis = Setting(LoopOutput), Setting(int)

    def _facts(self, integer: Callable[[ITensor], int | None], *inputs: Value) -> Facts:
        x = inputs[0]
        if self.kind == LoopOutput.LAST_VALUE:
            return Facts(x.dtype, x.shape)
        if not 0 <= self.axis <= x.rank:
            raise ValueError(f"its axis {self.axis} is out of range for rank {x.rank + 1}")
        length = integer(self._reads()[1]) if inputs[1:] else None
        return Facts(x.dtype, (*x.shape[: self.axis], length, *x.shape[self.axis :]))

    def _arranged(self, w: Writer, stack: str, rank: int, length: Value | None) -> str:
        """From the rows of every trip, in order. Rows after the last trip's are zeros."""
        w.label, trips = self.name, w.dims(stack, 0, 1)
        rows = trips if length is None else w.reshape(w.integers(length), 1)
        stack = w.checked(stack, w.LessOrEqual(trips, rows), "the length of a loop's output holds all its trips")
        start, step = (w.Sub(trips, w.constant([1])), -1) if self.kind == LoopOutput.REVERSE else (w.constant([0]), 1)
        y = w.sample(stack, start, rows, w.constant([step]), None, w.constant([0]), mode="constant")
        return w.transpose(y, [*range(1, self.axis + 1), 0, *range(self.axis + 1, rank + 1)])


@all_reported
class ILoop(Construct):
    def add_trip_limit(self, tensor: ITensor, kind: Any) -> ITripLimitLayer:
        if self._limit(required(kind, TripLimit, "kind")) is not None:
            raise Error(f"loop {self.name!r} has a {kind} already.")
        return ITripLimitLayer(self, [tensor], 0, kind=kind)

    def add_recurrence(self, initial_value: ITensor) -> IRecurrenceLayer:
        return IRecurrenceLayer(self, [initial_value])

    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> IIteratorLayer:
        return IIteratorLayer(self, [tensor], axis=axis, reverse=reverse)

    def add_loop_output(self, tensor: ITensor, kind: Any, axis: int = 0) -> ILoopOutputLayer:
        return ILoopOutputLayer(self, [tensor], kind=kind, axis=axis)

    def _limit(self, kind: Any) -> ITensor | None:
        return next((layer._inputs[0] for layer in self._all(ITripLimitLayer) if layer.kind == kind), None)

    def _check(self) -> None:
        if not self._all(ITripLimitLayer):
            raise Error(f"loop {self.name!r} has no trip limit. Give it one with add_trip_limit.")
        for layer in self._all(IRecurrenceLayer):
            if len(layer._inputs) < 2:
                raise layer._fault("it has no next value; give it one with set_input(1, tensor)")
        for layer in self._all(ILoopOutputLayer):
            if layer.kind == LoopOutput.LAST_VALUE and layer._inputs[0]._layer not in self._all(IRecurrenceLayer):
                raise layer._fault("a LAST_VALUE must be the output of one of its loop's recurrences")

    def _goes_on(self, assembler: Assembler, nodes: list[onnx.NodeProto], carried: Sequence[str]) -> str | None:
        """The WHILE limit, for these values of the recurrences."""
        if (limit := self._limit(TripLimit.WHILE)) is None:
            return None
        entries = dict(zip((layer._outputs[0] for layer in self._all(IRecurrenceLayer)), carried, strict=True))
        with assembler.inside(self, nodes, entries):
            return assembler.values([limit])[0]

    def _write(self, assembler: Assembler) -> dict[ITensor, str]:
        self._check()
        w, count = assembler.w, self._limit(TripLimit.COUNT)
        recurrences, iterators, exits = map(self._all, (IRecurrenceLayer, IIteratorLayer, ILoopOutputLayer))
        stacked = [layer for layer in exits if layer.kind != LoopOutput.LAST_VALUE]
        initial, sources = (assembler.values(layer._inputs[0] for layer in kind) for kind in (recurrences, iterators))
        limit = assembler.values([count])[0] if count else None
        starts, w.label = self._goes_on(assembler, w.nodes, initial), self.name
        trips = limit and w.reshape(w.integers(limit))

        trip, going, *carried = (w.unique(f"{self.name}/carried") for _ in range(2 + len(recurrences)))
        entries = {layer._outputs[0]: name for layer, name in zip(recurrences, carried, strict=True)}
        nodes: list[onnx.NodeProto] = []
        for layer, value in zip(iterators, sources, strict=True):
            source: str = value
            if layer.reverse:
                end = trips or w.reshape(w.dims(value, layer.axis, layer.axis + 1))
                backward = w.Range(w.Sub(end, w.constant(1)), w.constant(-1), w.constant(-1))
                source = w.Gather(value, backward, axis=layer.axis)
            with _into(w, nodes, self.name):
                entries[layer._outputs[0]] = w.Gather(source, trip, axis=layer.axis)
        with assembler.inside(self, nodes, entries):
            nexts = assembler.values(layer._inputs[1] for layer in recurrences)
            rows = assembler.values(layer._inputs[0] for layer in stacked)
        with _into(w, nodes, self.name):
            passed = [layer._next(w, *pair) for layer, *pair in zip(recurrences, initial, nexts, strict=True)]
        goes_on = self._goes_on(assembler, nodes, passed) or going
        with _into(w, nodes, self.name):
            outputs = [w.Identity(name) for name in (goes_on, *passed, *rows)]
        body = _graph(self.name, nodes, [trip, going, *carried], outputs)

        results = w.node("Loop", [trips, starts, *initial], len(outputs) - 1, body=body)
        finals = dict(zip(recurrences, results, strict=False))
        names = {
            layer._outputs[0]: w.Identity(finals[layer._inputs[0]._layer]) for layer in exits if layer not in stacked
        }
        for layer, row, stack in zip(stacked, rows, results[len(recurrences) :], strict=True):
            length = next(iter(assembler.values(layer._reads()[1:])), None)
            names[layer._outputs[0]] = layer._arranged(w, stack, row.rank, length)
        return names


class IIfConditionalBoundaryLayer(Boundary):
    conditional = property(lambda self: self._construct)


class IConditionLayer(IIfConditionalBoundaryLayer):
    pass


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer):
    _IS_ENTRY = True


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer):
    def _facts(self, integer: Callable[[ITensor], int | None], *inputs: Value) -> Facts:
        then, otherwise = inputs
        if then.rank != otherwise.rank:
            raise ValueError("its two branches differ in rank")
        shape = tuple(a if a == b else None for a, b in zip(then.shape, otherwise.shape, strict=True))
        return Facts(widest([then.dtype, otherwise.dtype]), shape)


@all_reported
class IIfConditional(Construct):
    def set_condition(self, condition: ITensor) -> IConditionLayer:
        for layer in self._all(IConditionLayer):
            layer.set_input(0, condition)
            return layer  # type: ignore[no-any-return]
        return IConditionLayer(self, [condition], 0)

    def add_input(self, input: ITensor) -> IIfConditionalInputLayer:
        return IIfConditionalInputLayer(self, [input])

    def add_output(self, true_subgraph_output: ITensor, false_subgraph_output: ITensor) -> IIfConditionalOutputLayer:
        return IIfConditionalOutputLayer(self, [true_subgraph_output, false_subgraph_output])

    def _write(self, assembler: Assembler) -> dict[ITensor, str]:
        if not self._all(IConditionLayer):
            raise Error(f"conditional {self.name!r} has no condition. Give it one with set_condition.")
        w, inputs, exits = assembler.w, self._all(IIfConditionalInputLayer), self._all(IIfConditionalOutputLayer)
        condition, *given = assembler.values(layer._inputs[0] for layer in [*self._all(IConditionLayer), *inputs])
        entries = {layer._outputs[0]: name for layer, name in zip(inputs, given, strict=True)}
        types = [self._network._facts_of(layer._outputs[0]).dtype for layer in exits]
        branches = {}
        for side, attribute in enumerate(("then_branch", "else_branch")):
            nodes: list[onnx.NodeProto] = []
            with assembler.inside(self, nodes, entries):
                results = assembler.values(layer._inputs[side] for layer in exits)
            with _into(w, nodes, self.name):
                outputs = [w.Identity(w.cast(result, dtype)) for result, dtype in zip(results, types, strict=True)]
            branches[attribute] = _graph(self.name, nodes, [], outputs)
        names = w.node("If", [condition], len(exits), **branches)
        return {layer._outputs[0]: name for layer, name in zip(exits, names, strict=True)}


class IAssertionLayer(ILayer):
    message = Setting(str)

    def _guarding(self, w: Writer, name: str, condition: Value) -> str:
        """A graph keeps only what an output needs, so an output passes through the assertion."""
        if condition.dtype != np.bool_:
            raise self._fault(f"its condition must be a bool, not {condition.dtype.name}")
        w.label = self.name
        return w.checked(name, condition, self.message)
