"""Replays the launches of a segment as CUDA graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tactica.runtime.device import PreparedLaunch, Program

from .driver import check, cu
from .kernel import Kernel

if TYPE_CHECKING:
    from .queue import CudaQueue

_Updater = Callable[[], tuple[Any, ...]]
_Pieces = list[Callable[[], None]]
_MANY_UPDATES = 4
"""Each takes the host from 1 to 3 microseconds, and the first about twice that."""
_VISITS_WITH_MANY, _VISITS_WITH_FEW = 2, 8
"""After so many, a set of addresses has earned the millisecond that a graph of its own costs."""
_MAX_KEEPERS = 32
"""Of a queue's programs, since every graph holds memory."""
_MAX_KEPT = 8
_MAX_SEEN = 32


class _Graph:
    _executable = _graph = None

    def __init__(self, queue: CudaQueue, launches: Sequence[PreparedLaunch], movable: set[PreparedLaunch]) -> None:
        self._queue = queue
        nodes: dict[Kernel, Any] = {}
        with queue.recording() as (stream, recorded):
            for launch in launches:
                launch.run()
                if launch in movable and isinstance(launch, Kernel):
                    information = cu.cuStreamGetCaptureInfo(stream)
                    check(information, "recording a graph")
                    nodes[launch] = cu.CUgraphNode(int(information[4][0]))
        (self._graph,) = recorded
        self._executable = check(cu.cuGraphInstantiate(self._graph, 0), "instantiating a graph")
        self.updaters: dict[PreparedLaunch, _Updater] = {
            one: one.updater(self._executable, node) for one, node in nodes.items()
        }

    def run(self) -> None:
        if (result := cu.cuGraphLaunch(self._executable, self._queue.stream))[0]:
            check(result, "launching a graph")

    def __del__(self) -> None:
        if cu and self._executable is not None:
            self._queue.device.release(cu.cuGraphExecDestroy, self._executable)
        if cu and self._graph is not None:
            self._queue.device.release(cu.cuGraphDestroy, self._graph)


class GraphProgram(Program):
    """The first run launches directly, so that a shape which comes once pays for no graph.

    When buffers move, the graphs' nodes are updated. Buffers that keep coming back get graphs of their own.
    """

    def __init__(self, queue: CudaQueue, launches: Sequence[PreparedLaunch], movable: Sequence[PreparedLaunch]) -> None:
        super().__init__([one for one in launches if not (isinstance(one, Kernel) and one.is_empty)], movable)
        self._queue, self._movable = queue, set(movable)
        self._pieces: _Pieces | None = None
        self._updaters: dict[PreparedLaunch, _Updater] = {}
        self._stale: set[PreparedLaunch] = set()
        """Those that have moved since their nodes were last updated."""
        self._addresses: tuple[int, ...] = ()
        self._visits: dict[tuple[int, ...], int] = {}
        self._kept: dict[tuple[int, ...], _Pieces] = {}
        self._has_run = False

    def _record(self) -> tuple[_Pieces, dict[PreparedLaunch, _Updater]]:
        pieces: _Pieces = []
        updaters: dict[PreparedLaunch, _Updater] = {}
        # A library's kernels cannot be given new addresses, so those that need them stay out of the graphs.
        for outside, run in itertools.groupby(
            self.launches, lambda x: x in self._movable and not isinstance(x, Kernel)
        ):
            launches = list(run)
            if outside or len(launches) == 1:
                pieces += [launch.run for launch in launches]
            else:
                graph = _Graph(self._queue, launches, self._movable)
                updaters |= graph.updaters
                pieces.append(graph.run)
        return pieces, updaters

    def settle(self) -> None:
        if self._pieces is None:
            self._pieces, self._updaters = self._record()
            self._stale.clear()

    def moved(self, launches: Sequence[PreparedLaunch], addresses: Sequence[int]) -> None:
        self._stale.update(launches)
        self._addresses = tuple(addresses)

    def _should_keep(self, visits: int) -> bool:
        if len(self._kept) >= _MAX_KEPT or (not self._kept and len(self._queue.keepers) >= _MAX_KEEPERS):
            return False
        return len(self._stale & self._updaters.keys()) >= (1 if visits >= _VISITS_WITH_FEW else _MANY_UPDATES)

    def _after_moving(self) -> _Pieces | None:
        addresses, kept, visits = self._addresses, self._kept, self._visits
        if kept and (pieces := kept.get(addresses)):
            return pieces
        if len(visits) >= _MAX_SEEN:
            visits.clear()
        visits[addresses] = count = visits.get(addresses, 0) + 1
        if count >= _VISITS_WITH_MANY and self._should_keep(count):
            self._queue.keepers.add(self)
            return kept.setdefault(addresses, self._record()[0])
        for update in map(self._updaters.get, self._stale):
            if update and (result := update())[0]:
                check(result, "updating a graph")
        self._stale.clear()
        return self._pieces

    def run(self) -> None:
        if self._queue.capturing or not (self._has_run or self._pieces is not None):
            self._has_run = True
            super().run()
            return
        if self._pieces is None:
            self.settle()
        for piece in (self._after_moving() if self._stale else self._pieces) or ():
            piece()
