"""Lets one binding, and so one CUDA graph, serve every shape that takes the same tactics.

Its arena has room to spare, so its addresses stay. For a new shape it rewrites the arguments, grids and tensor maps
that have changed, and updates those nodes of its graph. Kernels thus see exact sizes, and need no masks for stale rows.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tactica.ir import sizes
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Evaluator, Values
from tactica.plan.launches import CudaKernel, Launch, expressions_in
from tactica.plan.plan import Plan, Segment

from .binding import Binding, Layout, choose, prepared_copies
from .device import Array, PreparedLaunch, Queue

_RECENT_SHAPES, _FREQUENT = 256, 32
"""A shape gets a binding of its own if it is the first, comes twice in a row, or comes this often while recent."""
_MAX_VARIANTS = 4096
_LEAST_ROOM, _AFFORDABLE = 1 << 20, 32 << 20
"""A buffer that the profile bounds by `_AFFORDABLE` bytes gets room for its largest size at once."""


def _structure(launch: Launch[Size]) -> Shape:
    """The sizes that a node of a CUDA graph cannot change. An empty kernel has no node."""
    if not isinstance(launch, CudaKernel):
        return ()
    if launch.cooperative:
        return launch.shared, *launch.grid
    return launch.shared, *(sizes.make_atom("ge0", (n - 1,), 0, 1, [n]) for n in launch.grid if sizes.lo(n) < 1)


def _every_run(segment: Segment) -> Segment:
    """The segment, with the work that depends on shapes alone moved among the steps of every run."""
    first, last = len(segment.shape_steps), len(segment.shape_steps) + len(segment.steps) - 1
    lives = [(buffer, start + first, end + first) for buffer, start, end in segment.lifetimes]
    lives += [(buffer, 0, last) for buffer in segment.per_shape]
    steps = *segment.shape_steps, *segment.steps
    return replace(segment, shape_steps=(), steps=steps, per_shape=(), lifetimes=tuple(lives))


class ShapeHistory:
    """The shapes that a session has given a segment, and which of them can share a binding."""

    def __init__(self, plan: Plan, segment: Segment) -> None:
        self.segment = _every_run(segment)
        # Each length of a growing state comes once in every sequence, and binding it would stall that token.
        self._frequent = math.inf if expressions_in([one.length for one in plan.state]) else _FREQUENT
        self._latest: Hashable = None
        self._visits: OrderedDict[Hashable, int] = OrderedDict()
        self._rooms: dict[Shape, int] = {}
        self._conditions: Evaluator | None = None
        self._variants: dict[tuple[int, ...], int | None] = {}
        self._numbers: dict[Hashable, int] = {}

    def deserves_own_binding(self, shape: Hashable) -> bool:
        """Take note of a visit. With its own, a shape costs the host nothing, and its per-shape work is done once."""
        is_repeat, self._latest = self._latest in (shape, None), shape
        if (visits := self._visits.pop(shape, 0) + 1) >= self._frequent or is_repeat:
            return True
        self._visits[shape] = visits
        if len(self._visits) > _RECENT_SHAPES:
            self._visits.popitem(last=False)
        return False

    def variant(self, symbols: Mapping[str, int]) -> int | None:
        """A number that is equal for shapes that take the same launches. None for a shape that breaks a constraint."""
        segment = self.segment
        if self._conditions is None:
            tactics = {id(tactic): tactic for step in segment.steps for tactic in step.tactics}.values()
            parts = [(one.guard, list(map(_structure, one.launches))) for one in tactics]
            self._conditions = Evaluator(expressions_in([[need.condition for need in segment.constraints], parts]))
        if (found := self._conditions.numbers(symbols)) not in self._variants:
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            self._variants[found] = self._number(self._conditions.values(symbols))
        return self._variants[found]

    def _number(self, values: Values) -> int | None:
        if not all(values(need.condition) for need in self.segment.constraints):
            return None
        steps = {id(step.tactics): step for step in self.segment.steps}.values()
        chosen = (choose(step, values) for step in steps)
        key = tuple((id(one), *(values.all(_structure(launch)) for launch in one.launches)) for one in chosen)
        return self._numbers.setdefault(key, len(self._numbers))

    def room(self, factors: Shape, nbytes: int) -> int:
        """The bytes to set aside for a buffer that now needs `nbytes`, the product of its factors. It only grows."""
        if nbytes > self._rooms.get(factors, -1):
            most = math.prod(map(sizes.hi, factors))
            ample = min(max(2 * nbytes, _LEAST_ROOM), nbytes + nbytes // 4 + _AFFORDABLE)
            self._rooms[factors] = max(most if most <= _AFFORDABLE else min(most, ample), nbytes)
        return self._rooms[factors]


class _Reprepared(PreparedLaunch):
    """Stands for a launch that cannot be resized, such as a library's, and is prepared again for each shape."""

    def __init__(self, inner: PreparedLaunch) -> None:
        self._inner, self._addresses = inner, list[int]()

    def become(self, inner: PreparedLaunch) -> None:
        if self._addresses:
            inner.point_at(self._addresses)
        self._inner = inner

    def point_at(self, addresses: Sequence[int]) -> None:
        self._addresses = list(addresses)
        self._inner.point_at(addresses)

    def run(self) -> None:
        self._inner.run()


class _Group:
    """The copies of one launch, in the layers that share its tactic."""

    def __init__(self, launch: Launch[Size], values: Values, queue: Queue) -> None:
        self.launch, self.sizes, self.copies = launch, expressions_in(launch), list[Any]()
        self.numbers, self.resizer = values.all(self.sizes), queue.resizer(launch)


class ResizableBinding(Binding):
    def __init__(self, layout: Layout, constants: Mapping[int, Array], arena: int, queue: Queue) -> None:
        self._by_launch: dict[int, _Group] = {}
        super().__init__(layout, constants, arena, queue)
        self._groups = [group for group in self._by_launch.values() if group.sizes]
        self._rooms = [(factors, room) for factors, room in layout.rooms.items() if expressions_in(factors)]
        self._results = [layout.plan.buffers[buffer].shape for buffer in layout.segment.results]
        needed = [[group.sizes for group in self._groups], [factors for factors, _ in self._rooms], self._results]
        self._evaluate = Evaluator(expressions_in(needed)).values

    def _prepare(self, launch: Launch[Size], copies: dict[int, Iterator[PreparedLaunch]]) -> PreparedLaunch:
        prepared = super()._prepare(launch, copies)
        if id(launch) not in self._by_launch:
            self._by_launch[id(launch)] = _Group(launch, self.values, self._queue)
        if (group := self._by_launch[id(launch)]).sizes:
            group.copies.append(prepared := prepared if group.resizer else _Reprepared(prepared))
            self._changing.append(prepared)
        return prepared

    def resize(self, symbols: Mapping[str, int]) -> bool:
        """Take another shape of its variant, unless that needs more room. After Unsupported it must be dropped."""
        values = self._evaluate(dict(symbols))
        for factors, room in self._rooms:
            if math.prod(values.all(factors)) > room:
                return False
        changed: list[PreparedLaunch] = []
        for group in self._groups:
            if (numbers := values.all(group.sizes)) != group.numbers:
                if group.resizer:
                    group.resizer(group.copies, values)
                else:
                    again = prepared_copies(group.launch, self._plan, values, self._queue)
                    for copy in group.copies:
                        copy.become(next(again))
                group.numbers = numbers
                changed += group.copies
        if changed:
            self.program.resized(changed)
        shapes = {shape: values.all(shape) for shape in set(self._results)}
        self.values, self.result_shapes = values, [shapes[shape] for shape in self._results]
        return True
