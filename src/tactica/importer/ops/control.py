"""If, Loop and Scan, which the host steers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import onnx

from tactica.importer import objects
from tactica.importer.branching import Either, boxed, conditional, for_each_side, unboxed
from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.objects import Container
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, I64
from tactica.ir.ops import While
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model import graphs

from .attributes import only
from .indexing import stored_index
from .views import moved, narrowed

_NO_LIMIT = 2**62
_MAX_COPIES = 4
_MAX_CARRIED_RANK = 16


class Body(Protocol):
    @property
    def proto(self) -> onnx.GraphProto: ...

    def __call__(self, *inputs: Tensor) -> list[Tensor]: ...


def _only_size(g: Builder, value: Tensor, what: str) -> Size:
    """The one integer or bool that a tensor holds, whatever its rank."""

    def scalar(x: Tensor) -> list[Tensor]:
        return [x if x.rank == 0 else g.loop([], lambda: only(g, x, what))]

    return g.size(for_each_side(g, [unboxed(g, value)], scalar)[0])


@lowering("If")
def branch(g: Builder, condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return conditional(g, _only_size(g, condition, "condition"), then_branch, else_branch)


def _widened(g: Builder, before: Tensor, after: Tensor, loose: set[Size]) -> Tensor:
    """The type of a carried value that holds `after` as well. `loose` are the dims that may change already."""
    if isinstance(before, Container) or isinstance(after, (Container, Either)) or before.rank != after.rank:
        with g.block():
            form = objects.common_form(objects.form_of(g, before), boxed(g, after).form)
        if form.shapes and len(form.shapes[-1]) > _MAX_CARRIED_RANK:
            raise ValueError("the rank of a value that it carries grows with every trip")
        return before if isinstance(before, Container) and form == before.form else objects.container(form)
    if before.dtype is not after.dtype:
        raise ValueError(f"a value that it carries turns from {before.dtype} to {after.dtype}")
    shape = list(before.shape)
    for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
        if old != new and old not in loose:
            shape[axis] = g.symbols.fresh(hint=max(g.symbols.hint(old), g.symbols.hint(new), 1))
            loose.add(shape[axis])
    return before if tuple(shape) == before.shape else Tensor(before.dtype, tuple(shape))


def _like(value: Tensor) -> Tensor:
    return objects.container(value.form) if isinstance(value, Container) else Tensor(value.dtype, value.shape)


def repeat(
    g: Builder,
    limit: Size,
    going: Size,
    initial: Sequence[Tensor],
    step: Callable[[Size, list[Tensor]], tuple[Size, list[Tensor]]],
) -> list[Tensor]:
    """A loop. `step(trip, carried)` gives whether to go on, and the next carried values followed by rows to stack.

    The result is the last carried values, followed by the stacks. A carried value that changes in rank is boxed.
    """
    counter, count = g.symbols.fresh(0, _NO_LIMIT, 1), len(initial)
    carried, loose = list(map(_like, initial)), set[Size]()
    while True:
        with g.block() as body:
            body.inputs = list(map(_like, carried))
            going_next, results = step(counter, body.inputs)
            if len(results) < count:
                raise ValueError(f"it carries {count} values, but its body gives back {len(results)}")
            wider = [_widened(g, before, after, loose) for before, after in zip(carried, results, strict=False)]
            if wider == carried:
                passed = [boxed(g, x) if isinstance(c, Container) else x for c, x in zip(wider, results, strict=False)]
                rows = [unboxed(g, row) for row in results[count:]]
                body.outputs = [*passed, *rows]
                break
        carried = wider
    if any(isinstance(row, Either) for row in rows):
        raise ValueError("it stacks a value whose rank may differ from trip to trip")
    outputs = list(map(_like, carried))
    for row in rows:
        dims = (n if g.symbols.from_inputs(n) else g.symbols.fresh(hint=g.symbols.hint(n)) for n in row.shape)
        outputs.append(Tensor(row.dtype, (counter, *dims)))
    op = While(
        outputs=outputs,
        initial=[boxed(g, x) if isinstance(c, Container) else x for c, x in zip(carried, initial, strict=True)],
        body=body,
        counter=counter,
        limit=limit,
        going_first=going,
        going_next=going_next,
    )
    g.add(op)

    def last(first: Tensor, after: Tensor, box: Tensor, final: Tensor) -> Tensor:
        if isinstance(after, Container) or not (isinstance(final, Container) and isinstance(box, Container)):
            return final
        final.form = box.form  # After one trip it has the ranks that the body gives, and no longer the first one.
        return conditional(g, going * sizes.ge(limit, 1), lambda: [unboxed(g, final)], lambda: [first])[0]

    return [*map(last, initial, results, passed, outputs), *outputs[count:]]


def count_through(
    g: Builder, trips: Size, initial: Sequence[Tensor], step: Callable[[Scalar, list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """A loop whose trip number stays on the device, so that all trips share one set of launches."""

    def counted(_: Size, carried: list[Tensor]) -> tuple[Size, list[Tensor]]:
        trip, *own = carried
        return 1, [g.loop([], lambda: trip[()] + 1), *step(trip[()], own)]

    _, *results = repeat(g, trips, 1, [g.constant(0, I64), *initial], counted)
    return results


def _passes_through(body: onnx.GraphProto) -> set[int]:
    """The carried values that a Loop's body gives back as it got them. Exporters carry constants so."""
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity" and not node.domain}
    found = set()
    for position, (given, result) in enumerate(zip(body.input[2:], body.output[1:], strict=False)):
        name = result.name
        for _ in range(_MAX_COPIES):
            name = copies.get(name, name)
        if name == given.name:
            found.add(position)
    return found


def _only_gathers_by_trip(body: onnx.GraphProto) -> bool:
    """Whether the trip number can stay on the device, which spares the host a new set of launches on every trip."""
    uses = {node.op_type for node in graphs.walk(body.node) if body.input[0].name in node.input}
    return uses == {"Gather"}


@lowering("Loop", takes="containers")
def loop(
    g: Builder, trips: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Body
) -> list[Tensor]:
    fixed = _passes_through(body.proto)
    counters = [g.constant(0, I64)] * _only_gathers_by_trip(body.proto)

    def changing(values: Sequence[Tensor]) -> list[Tensor]:
        return [value for position, value in enumerate(values) if position not in fixed]

    def with_fixed(values: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(values)
        return [*(value if position in fixed else next(rest) for position, value in enumerate(initial)), *rest]

    def step(trip: Size, carried: list[Tensor]) -> tuple[Size, list[Tensor]]:
        number = carried[0] if counters else g.from_elements([], [scalars.of_size(trip)], I64)
        going, *results = body(number, g.constant(True, BOOL), *with_fixed(carried[len(counters) :]))
        goes_on = 1 if condition is None and trips is not None else _only_size(g, going, "condition")
        return goes_on, [*(g.loop([], lambda: number[()] + 1) for _ in counters), *changing(results)]

    limit = _NO_LIMIT if trips is None else _only_size(g, trips, "trip count")
    starts = 1 if condition is None else _only_size(g, condition, "condition")
    return with_fixed(repeat(g, limit, starts, [*counters, *changing(initial)], step)[len(counters) :])


def _each(given: Sequence[int] | None, count: int, what: str) -> Sequence[int]:
    if given is not None and len(given) != count:
        raise ValueError(f"it has {len(given)} {what} for {count} tensors")
    return given or [0] * count


def _row(g: Builder, x: Tensor, axis: int, position: Scalar) -> Tensor:
    def take(source: Tensor) -> Tensor:
        at = stored_index(position, x.shape[axis])
        return g.loop(replaced(x.shape, axis), lambda *i: source[(*i[:axis], at, *i[axis:])])

    return objects.rearranged(g, x, take)


def _split_inputs(inputs: Sequence[Tensor], scanned: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not 0 < scanned <= len(inputs):
        raise ValueError(f"it scans {scanned} inputs, but has {len(inputs)}")
    return inputs[:-scanned], inputs[-scanned:]


@lowering("Scan", since=9, takes="strings")
def scan(
    g: Builder,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[Tensor]:
    states, scanned = _split_inputs(inputs, num_scan_inputs)
    axes = list(map(axis_of, _each(scan_input_axes, len(scanned), "input axes"), (x.rank for x in scanned)))
    directions = _each(scan_input_directions, len(scanned), "input directions")
    trips = scanned[0].shape[axes[0]]
    for x, axis in zip(scanned, axes, strict=True):
        trips = g.same(trips, x.shape[axis], "the lengths of the inputs that it scans")

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        positions = (-trip + (trips - 1) if backward else trip for backward in directions)
        return body(*carried, *map(_row, [g] * len(scanned), scanned, axes, positions))

    def arranged(stack: Tensor, axis: int, backward: int) -> Tensor:
        def arrange(x: Tensor) -> Tensor:
            rows = g.loop((trips, *x.shape[1:]), lambda t, *i: x[(trips - 1 - t if backward else t, *i)])
            return moved(g, rows, 0, axis)

        return objects.rearranged(g, stack, arrange)

    results = count_through(g, trips, states, step)
    finals, stacks = results[: len(states)], results[len(states) :]
    places = _each(scan_output_axes, len(stacks), "output axes")
    return [*finals, *map(arranged, stacks, places, _each(scan_output_directions, len(stacks), "output directions"))]


@lowering("Scan", since=8)
def batched_scan(
    g: Builder,
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> list[Tensor]:
    states, scanned = _split_inputs(inputs, num_scan_inputs)
    batch, steps = scanned[0].shape[:2]
    for x in (*inputs, *([lengths] if lengths else [])):
        batch = g.same(batch, x.shape[0], "the batch sizes of its inputs")
    for x in scanned:
        steps = g.same(steps, x.shape[1], "the lengths of the inputs that it scans")

    def one(item: Scalar, _: list[Tensor]) -> list[Tensor]:
        length = steps if lengths is None else g.dim(g.size(_row(g, lengths, 0, item)), "a sequence")
        g.require(sizes.le(length, steps), "a sequence length, {}, to be at most {}", length, steps)

        def padded(x: Tensor) -> Tensor:
            return g.loop((steps, *x.shape[1:]), lambda *i: x.masked(i, sizes.lt(i[0], length)))

        own = [_row(g, x, 0, item) for x in states] + [narrowed(g, _row(g, x, 0, item), 0, 0, length) for x in scanned]
        results = scan(g, *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return [*results[: len(states)], *map(padded, results[len(states) :])]

    return count_through(g, batch, [], one)
