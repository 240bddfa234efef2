"""Has a graph update its state in place.

`place_state` comes before the other passes. It gives each tensor memory with room for the capacity, and turns an
append to a cache into a write of the new rows alone. `store_state` comes after them, and copies the other new values
over the old ones once nothing is left to read those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tactica.errors import ModelError
from tactica.ir import loops, scalars, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.dtypes import BOOL, F16, F32
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op, Require, Scatter
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.state import StateSpec
from tactica.ir.tensors import Place, Tensor

from .context import Context
from .simplify import remove_dead


@dataclass
class Kept:
    spec: StateSpec
    memory: Tensor
    length: Size
    """What it has after the call, if it grows."""
    is_new: bool
    """Whether it is empty before every call of this plan."""
    is_overwritten: bool = False
    """Whether a repeat of the call would not find what the call read."""
    is_copied: bool = False
    """Whether its new value is computed elsewhere, and then copied over the old."""
    position: int | None = None
    """Among the graph's outputs, while the passes run. None if the call leaves it as it is."""


def _write(memory: Tensor, value: Tensor, place: Callable[[Shape], Sequence[Size]], nodes: tuple[str, ...]) -> Scatter:
    point, updated = loops.variables(value.shape), Tensor(memory.dtype, memory.shape)
    updated.place = Place(memory)
    return Scatter(
        outputs=[updated],
        nodes=nodes,
        base=memory,
        extents=value.shape,
        parallel=tuple(variable for variable in point if not isinstance(variable, int)),
        serial=(),
        targets=list(map(scalars.of_size, place(point))),
        value=value[point],
        mask=scalars.const(True, BOOL),
        combine=None,
    )


def _view(tensor: Tensor, memory: Tensor, nodes: tuple[str, ...] = ()) -> LoopNest:
    return loops.into(tensor, lambda *i: memory[i], nodes)


def _appended(old: Tensor, new: Tensor, axis: int, room: int) -> tuple[Tensor, Callable[[Shape], Size]] | None:
    """The rows that `new` adds to `old`, and the position on the axis of each of their elements."""
    op = new.producer
    if isinstance(op, LoopNest) and op.concat and op.concat[1] == axis and op.concat[0][:-1] == (old,):
        return op.concat[0][-1], lambda at: old.shape[axis] + at[axis]
    if isinstance(op, LoopNest) and op.cache_write and axis == 2 and old.users == [op] and op.cache_write[0] is old:
        _, rows, start = op.cache_write
        return rows, lambda at: scalars.as_index(scalars.clamp(start(at[0]) + at[axis], 0, room - 1), room)
    return None


def _unless_out_of_range(op: Scatter) -> Scalar:
    """An index out of range is reported and taken as 0, where a write would spoil the state."""
    checks = (node.args for node in scalars.walk(*op.targets) if node.op == "checked")
    return scalars.fold("and", [op.mask, *((index < extent) & (index >= -extent) for index, extent in checks)])


def _needs(spec: StateSpec, old: Tensor, new: Tensor, memory: Tensor, length: Size) -> list[Op]:
    node = f"the state {spec.input!r}"
    if new.dtype is not old.dtype or new.rank != old.rank:
        raise ModelError(
            f"{node} is {old.dtype} of rank {old.rank}, so it cannot take the value of {spec.output!r}, "
            f"which is {new.dtype} of rank {new.rank}."
        )
    needs = []
    for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
        if axis == spec.axis:
            room = memory.shape[axis]
            needs.append(
                Constraint(sizes.le(after, room), node, "its length, {}, to fit its capacity, {}", (after, room))
            )
            need = "its length, {}, to be that of the other caches, {}"
            needs.append(Constraint(sizes.eq(after, length), node, need, (after, length)))
        elif (equal := sizes.eq(before, after)) == 0:
            raise ModelError(
                f"{node} and {spec.output!r} differ in size on axis {axis}, so one cannot take the other's value. "
                "If it is to grow there, export that axis as dynamic, and give a capacity."
            )
        else:
            need = f"its size on axis {axis}, {{}}, to stay the same, but it would be {{}}"
            needs.append(Constraint(equal, node, need, (before, after)))
    return [Require(outputs=[], constraint=need) for need in needs if need.condition != 1]


def place_state(graph: Graph, specs: Sequence[StateSpec], outputs: Mapping[str, int]) -> list[Kept]:
    """`outputs` has each output's position. The state's outputs move to the end, and its inputs follow the others."""
    inputs, results = {tensor.name: tensor for tensor in graph.inputs}, list(graph.outputs)
    taken = {outputs[spec.output] for spec in specs}
    staying = [tensor for position, tensor in enumerate(results) if position not in taken]
    kept, lengths, first, last, replacements = [], dict[str, Size](), list[Op](), list[Op](), dict[Op, list[Op]]()
    with graph.editing():
        remove_dead(graph)
        for spec in specs:
            old, new, axis = inputs.pop(spec.input), results[outputs[spec.output]], spec.axis
            memory, length, op = old, sizes.total(()), new.producer
            if axis is not None:
                memory = Tensor(old.dtype, (*old.shape[:axis], spec.room, *old.shape[axis + 1 :]), old.name)
                length = lengths.setdefault(spec.leader, new.shape[axis] if axis < new.rank else 0)
                first.append(_view(old, memory))
            kept.append(one := Kept(spec, memory, length, 0 in old.shape))
            if new is old or (axis is None and 0 in new.shape):  # A merged decoder gives nothing for what it keeps.
                continue
            last += _needs(spec, old, new, memory, length)
            if axis is not None and op and op not in replacements and (found := _appended(old, new, axis, spec.room)):
                (rows, position), at = found, axis
                write = _write(memory, rows, lambda i: (*i[:at], position(i), *i[at + 1 :]), op.nodes)  # noqa: B023
                replacements[op], new = [write, _view(new, write.output, op.nodes)], write.output
            elif _is_only_scattered_into(memory, op, old):
                assert isinstance(op, Scatter)
                new.place, op.mask = Place(memory), _unless_out_of_range(op)
                one.is_overwritten = op.combine is not None
            else:
                one.is_copied = one.is_overwritten = True
            one.position = len(staying)
            staying.append(new)
    graph.replace(replacements)
    _insert_needs(graph, last)
    graph.ops, graph.outputs = [*first, *graph.ops], staying
    graph.inputs = [*inputs.values(), *(one.memory for one in kept)]
    return kept


def _is_only_scattered_into(memory: Tensor, op: Op | None, old: Tensor) -> bool:
    if not (isinstance(op, Scatter) and op.base is memory and old.users == [op]):
        return False
    return all(load.detail.source is not old for load in scalars.loads(*op.bodies()))


def _insert_needs(graph: Graph, needs: Sequence[Op]) -> None:
    """Each is checked as soon as its sizes are known, and so before the state is written."""
    waiting = {op.constraint.condition: op for op in needs[::-1] if isinstance(op, Require)}
    known = {atom for tensor in graph.inputs for extent in tensor.shape for atom in sizes.free(extent)}
    ops = list[Op]()
    for op in (None, *graph.ops):
        ops += [op] if op else []
        known.update(atom for tensor in (op.outputs if op else ()) for n in tensor.shape for atom in sizes.free(n))
        ops += [waiting.pop(condition) for condition in list(waiting) if sizes.free(condition) <= known]
    graph.ops = [*ops, *waiting.values()]


def narrow_caches(kept: Sequence[Kept], context: Context) -> None:
    """The choice rests on the options alone, so that all of an engine's plans agree on it."""
    policy = context.precision
    for one in kept:
        is_large = policy.all_large or not policy.large_tensors.isdisjoint((one.spec.input, one.spec.output))
        if one.spec.is_cache and one.memory.dtype is F32 and not (is_large and context.narrow is F16):
            one.memory.storage = context.narrow


def store_state(graph: Graph, kept: Sequence[Kept]) -> None:
    """Leave the graph only the inputs and outputs that the caller sees."""
    outputs = list(graph.outputs)
    for one in kept:
        if one.is_copied and one.position is not None:
            graph.append(_write(one.memory, outputs[one.position], tuple, (one.spec.output,)))
    graph.outputs = outputs[: len(outputs) - sum(one.position is not None for one in kept)]
    graph.inputs = graph.inputs[: len(graph.inputs) - len(kept)]
