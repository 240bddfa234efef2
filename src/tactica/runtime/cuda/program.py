"""Replays the launches of a segment as CUDA graphs."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

from tactica.errors import DeviceError, log
from tactica.runtime import threads
from tactica.runtime.device import PreparedLaunch, Program

from .driver import check
from .graph import Graph, Updater
from .kernel import Kernel
from .stream import Stream

_Pieces = list[Callable[[], None]]
_MANY_UPDATES = 4
"""Updating a node takes the host from 1 to 3 microseconds, and the first about twice that."""
_VISITS_WITH_MANY, _VISITS_WITH_FEW = 2, 8
"""How often a set of addresses must come, with many or few nodes to update, before it is worth a graph of its own."""
_MAX_WITH_EXTRA_GRAPHS = 32
"""This limit on programs and the next on the graphs of each bound the memory that graphs hold."""
_MAX_KEPT = 8
_MOST = 0.75
_MAX_SEEN = 32


@functools.cache
def _note_libraries_outside() -> None:
    log.info("Calls to cuBLASLt and cuDNN stay outside CUDA graphs, since capturing them could fail another thread.")


class GraphProgram(Program):
    """The first run launches directly, so that a shape which comes once pays for no graph.

    When buffers move or sizes change, the graphs' nodes are updated. Buffers that keep coming back get graphs of their
    own.
    """

    def __init__(
        self,
        queue: Stream,
        launches: Sequence[PreparedLaunch],
        movable: Sequence[PreparedLaunch],
        with_extra_graphs: weakref.WeakSet[GraphProgram],
    ) -> None:
        super().__init__([one for one in launches if not (isinstance(one, Kernel) and one.is_empty)])
        self._queue, self._movable = queue, set(movable)
        self._with_extra_graphs = with_extra_graphs
        """The queue's programs that hold graphs for particular sets of addresses."""
        self._pieces: _Pieces | None = None
        self._updaters: dict[PreparedLaunch, Updater] = {}
        self._stale: set[PreparedLaunch] = set()
        """The launches whose buffers have moved since their nodes were last updated."""
        self._addresses: tuple[int, ...] = ()
        self._visits: dict[tuple[int, ...], int] = {}
        self._kept: dict[tuple[int, ...], _Pieces] = {}
        self._has_run = self._is_mostly_resized = False

    def _record(self) -> tuple[_Pieces, dict[PreparedLaunch, Updater]]:
        pieces: _Pieces = []
        updaters: dict[PreparedLaunch, Updater] = {}
        may_capture = not threads.caller_has_threads()  # Another thread might synchronize the device meanwhile.

        def fits_a_graph(launch: PreparedLaunch) -> bool:
            # A library's nodes cannot be given new addresses.
            return isinstance(launch, Kernel) or (may_capture and launch not in self._movable)

        if not may_capture and not all(isinstance(launch, Kernel) for launch in self.launches):
            _note_libraries_outside()
        for fits, run in itertools.groupby(self.launches, fits_a_graph):
            launches = list(run)
            if fits and len(launches) > 1 and (graph := self._graph_of(launches)):
                updaters |= graph.updaters
                pieces.append(graph.run)
            else:
                pieces += [launch.run for launch in launches]
        return pieces, updaters

    def _graph_of(self, launches: Sequence[PreparedLaunch]) -> Graph | None:
        try:
            with self._queue.device.current():
                return Graph(self._queue, launches, self._movable)
        except DeviceError as error:
            log.warning("Kernels are launched one by one, which costs the host more, since %s", error)
            return None

    def settle(self) -> None:
        if self._pieces is None:
            self._pieces, self._updaters = self._record()
            self._stale.clear()

    def moved(self, launches: Sequence[PreparedLaunch], addresses: Sequence[int]) -> None:
        self._stale.update(launches)
        self._addresses = tuple(addresses)

    def resized(self, launches: Sequence[PreparedLaunch]) -> None:
        self._stale.update(launches)
        self._kept.clear()
        self._visits.clear()
        self._is_mostly_resized = len(launches) >= _MOST * len(self.launches)

    def _should_keep(self, visits: int) -> bool:
        if len(self._kept) >= _MAX_KEPT or (not self._kept and len(self._with_extra_graphs) >= _MAX_WITH_EXTRA_GRAPHS):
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
            self._with_extra_graphs.add(self)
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
        if self._is_mostly_resized:
            self._is_mostly_resized = False
            if self._queue.is_idle():  # It would wait for every update, where it can start on the first launch.
                super().run()
                return
        if self._pieces is None:
            self.settle()
        for piece in (self._after_moving() if self._stale else self._pieces) or ():
            piece()
