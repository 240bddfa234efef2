"""Replays the launches of a segment as CUDA graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tactica.runtime.device import Launch, Program

from .driver import check, cu
from .kernel import Kernel

if TYPE_CHECKING:
    from .queue import CudaQueue

_Updater = Callable[[], tuple[Any, ...]]


class _Graph:
    _executable = _graph = None

    def __init__(self, queue: CudaQueue, launches: Sequence[Launch], movable: set[Launch]) -> None:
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
        self.updaters: dict[Launch, _Updater] = {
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
    """The first run launches directly, so that a shape which comes once pays for no graph."""

    def __init__(self, queue: CudaQueue, launches: Sequence[Launch], movable: Sequence[Launch]) -> None:
        super().__init__([one for one in launches if not (isinstance(one, Kernel) and one.is_empty)], movable)
        self._queue, self._movable = queue, set(movable)
        self._pieces: list[Callable[[], None]] | None = None
        self._updaters: dict[Launch, _Updater] = {}
        self._has_run = False

    def settle(self) -> None:
        if self._pieces is not None:
            return
        pieces: list[Callable[[], None]] = []
        # A library's kernels cannot be given new addresses, so those that need them stay out of the graphs.
        for outside, run in itertools.groupby(
            self.launches, lambda x: x in self._movable and not isinstance(x, Kernel)
        ):
            launches = list(run)
            if outside or len(launches) == 1:
                pieces += [launch.run for launch in launches]
            else:
                graph = _Graph(self._queue, launches, self._movable)
                self._updaters |= graph.updaters
                pieces.append(graph.run)
        self._pieces = pieces

    def moved(self, launch: Launch) -> None:
        if (update := self._updaters.get(launch)) and (result := update())[0]:
            check(result, "updating a graph")

    def run(self) -> None:
        if self._queue.capturing or not (self._has_run or self._pieces is not None):
            self._has_run = True
            super().run()
            return
        if self._pieces is None:
            self.settle()
        for piece in self._pieces or ():
            piece()
