"""Arranges the steps of an optimized graph into segments, and says where each tensor lives."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Mapping, Sequence

import numpy as np

from tactica.backends import specs
from tactica.backends.describe import Described
from tactica.ir import scalars, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.dtypes import OBJECT
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, HostCall, If, Op, Read, Require, While
from tactica.ir.tensors import Phase, Tensor
from tactica.ir.weights import unnoticed
from tactica.plan import plan
from tactica.plan.launches import symbols_in
from tactica.plan.plan import Block, Buffer, Item, Segment, Step, Tactic
from tactica.runtime.engine_file import text_bytes


def step_nodes(op: Op) -> tuple[str, ...]:
    """The nodes of a step, with the main one first."""
    return tuple(dict.fromkeys((*([op.main] if op.main else []), *op.nodes)))


def traffic(described: Described) -> sizes.Size:
    """Counts no buffer as larger than the step's reach, so that a gather is not charged its whole table."""
    spec, slots = described.spec, specs.slots_of(described.spec)
    if not isinstance(spec, specs.LoopSpec):
        return sizes.total(slot.count * slot.dtype.itemsize for slot in slots)
    reach = {store.slot: specs.volume((*spec.variables, *spec.serial)) for store in spec.stores}
    for load in scalars.loads(*spec.roots()):
        slot, (address,), _ = load.detail
        points = sizes.product(atom.args[1] for atom in sizes.free(address) if atom.kind == "index")
        reach[slot] = sizes.maximum(reach.get(slot, points), points)
    return sizes.total(sizes.minimum(slot.count, reach[slot]) * slot.dtype.itemsize for slot in slots)


def segment_of(
    buffers: Sequence[Buffer],
    needs: tuple[Constraint, ...],
    shape_steps: tuple[Step, ...],
    steps: tuple[Step, ...],
    written: set[int],
    constant: set[int],
    results: tuple[int, ...],
) -> Segment:
    """What its steps write lies in the arena, unless it is a result or is computed once for a shape."""
    per_shape = tuple(step.buffers[0] for step in shape_steps)
    local = written - {*results, *per_shape}
    lives = {life[0]: life for life in plan.lifetimes_in(steps)}
    chosen = {id(tactic): tactic for step in (*shape_steps, *steps) for tactic in step.tactics}.values()
    symbols = symbols_in([
        [(need.condition, need.subjects) for need in needs],
        [buffers[buffer].shape for buffer in (*lives, *results, *per_shape)],
        [(tactic.guard, tactic.scratch, tactic.launches) for tactic in chosen],
    ])  # fmt: skip
    return Segment(
        needs,
        shape_steps,
        steps,
        per_shape,
        tuple(life for buffer, life in lives.items() if buffer in local),
        tuple(buffer for buffer in lives if buffer not in written and buffer not in constant),
        results,
        tuple(sorted(symbols)),
    )


class Assembler:
    def __init__(
        self,
        weights: Mapping[str, np.ndarray],
        described: Mapping[Op, Described],
        tactics: Mapping[Op, tuple[Tactic, ...]],
        state: Sequence[Tensor] = (),
        overlapping: Container[Op] = (),
    ) -> None:
        self._described, self._tactics, self._overlapping = described, tactics, overlapping
        self._weights = weights
        self._numbers: dict[Tensor, int] = {}
        self._setup: list[Op] = []
        self._kept: dict[Tensor, None] = {}
        self.buffers: list[Buffer] = []
        self.literals: dict[str, bytes] = {}
        self._state = set(state)
        self.state_buffers = tuple(map(self._number, state))

    def _number(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            weight = literal = None
            if tensor.data is not None:
                weight = tensor.name if self._weights.get(tensor.name) is unnoticed(tensor.data) else None
                if weight is None:
                    blob = text_bytes(tensor.data) if tensor.dtype is OBJECT else tensor.data.tobytes()
                    literal = hashlib.sha256(blob).hexdigest()[:24]
                    self.literals[literal] = blob
            self._numbers[tensor] = len(self.buffers)
            self.buffers.append(Buffer(tensor.stored_as, tensor.shape, tensor.name, weight, literal))
        return self._numbers[tensor]

    def _used(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """The numbers of tensors that runs touch."""
        self._kept.update((tensor, None) for tensor in tensors if tensor.phase is Phase.WEIGHTS)
        return tuple(map(self._number, tensors))

    def _step(self, op: Op) -> Step:
        described = self._described[op]
        # A load that simplified away may leave slots at the end that no kernel knows, where temporaries are numbered.
        tensors = described.tensors[: specs.slots_of(described.spec)[-1].index + 1]
        at_load = op.output.phase is Phase.WEIGHTS
        buffers = tuple(map(self._number, tensors)) if at_load else self._used(tensors)
        cost = described.flops, traffic(described)
        # Temporaries live for their own step alone, so a step that has any waits for the one before.
        overlaps = op in self._overlapping and not any(tactic.scratch for tactic in self._tactics[op])
        return Step(described.kind, step_nodes(op), buffers, self._tactics[op], *cost, len(op.outputs), overlaps)

    def block(self, graph: Graph) -> Block:
        runs: list[list[Op]] = [[]]
        for op in graph.ops:
            if op in self._described and op.output.phase is Phase.WEIGHTS:
                self._setup.append(op)
            elif isinstance(op, Control):
                runs += [[op], []]
            else:
                runs[-1].append(op)
        last_use = {tensor.whole: at for at, ops in enumerate(runs) for op in ops for tensor in op.inputs()}
        last_use.update(dict.fromkeys(graph.outputs, len(runs)))
        items: list[Item] = []
        for at, ops in enumerate(runs):
            if ops and isinstance(ops[0], Control):
                items.append(self._control(ops[0]))
            elif ops:
                written = self._written(ops)
                items.append(self._segment(ops, [tensor for tensor in written if last_use.get(tensor, at) > at]))
        return Block(tuple(map(self._number, graph.inputs)), tuple(items), self._used(graph.outputs))

    def _written(self, ops: Sequence[Op]) -> list[Tensor]:
        """Without the state, whose memory is the context's."""
        wholes = dict.fromkeys(tensor.whole for op in ops for tensor in op.outputs)
        return [tensor for tensor in wholes if tensor not in self._state]

    def setup(self) -> Segment:
        """Call it after `block`, which finds what belongs here."""
        return self._segment(self._setup, list(self._kept))

    def _segment(self, ops: Sequence[Op], results: Sequence[Tensor]) -> Segment:
        working = [op for op in ops if op in self._described]
        once = [op for op in working if op.output.phase is Phase.SHAPE]
        shape_steps = tuple(map(self._step, once))
        steps = tuple(self._step(op) for op in working if op.output.phase is not Phase.SHAPE)
        written = set(map(self._number, self._written(working)))
        leaving = tuple(map(self._number, results))
        constant = {number for tensor, number in self._numbers.items() if tensor.phase is Phase.WEIGHTS}
        needs = tuple(op.constraint for op in ops if isinstance(op, Require))
        return segment_of(self.buffers, needs, shape_steps, steps, written, constant, leaving)

    def _control(self, op: Control) -> Item:
        outputs = tuple(map(self._number, op.outputs))
        if isinstance(op, Read):
            return plan.ReadSizes(self._used([op.source])[0], op.symbols)
        if isinstance(op, If):
            return plan.Branch(op.condition, self.block(op.then), self.block(op.otherwise), outputs)
        if isinstance(op, While):
            initial, body = self._used(op.initial), self.block(op.body)
            return plan.Repeat(initial, body, op.counter, op.limit, op.going_first, op.going_next, outputs)
        assert isinstance(op, HostCall)
        return plan.HostStep(op.function, op.payload, op.nodes, self._used(op.arguments), outputs)
