"""Makes a CUDA graph of a sequence of launches.

While any stream is being captured, a thread that synchronizes the device fails, and spoils the capture too. So graphs
are built node by node. Only a library's kernels cannot be, since it does not say what they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from tactica.runtime.device import PreparedLaunch

from .driver import check, cu
from .gpu import Owned
from .kernel import Kernel
from .stream import Stream

Updater: TypeAlias = Callable[[], tuple[Any, ...]]
"""The driver call that gives a kernel's node its present arguments."""

_FIRST_DRIVER_WITH_EDGE_DATA = 12030


def _newest(name: str, suffix: str) -> Any:
    """Older bindings add a suffix to the name of what newer ones call by the plain name."""
    return getattr(cu, name + suffix, None) or getattr(cu, name)


def _add_programmatic_edge(graph: Any, before: Any, after: Any) -> None:
    edge = cu.CUgraphEdgeData()
    edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    check(_newest("cuGraphAddDependencies", "_v2")(graph, [before], [after], [edge], 1), "building a graph")


def _make_cooperative(node: Any) -> None:
    value = cu.CUkernelNodeAttrValue()
    value.cooperative = 1
    attribute = cu.CUkernelNodeAttrID(int(cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE))
    check(cu.cuGraphKernelNodeSetAttribute(node, attribute, value), "building a graph")


class Graph:
    def __init__(self, queue: Stream, launches: Sequence[PreparedLaunch], movable: Container[PreparedLaunch]) -> None:
        self._queue, self._owned = queue, list[Owned]()
        kernels = [launch for launch in launches if isinstance(launch, Kernel)]
        nodes = self._build(kernels) if len(kernels) == len(launches) else self._capture(launches)
        self._executable = check(_newest("cuGraphInstantiate", "WithFlags")(self._graph, 0), "instantiating a graph")
        self._owned.append(Owned(queue.device, cu.cuGraphExecDestroy, self._executable))
        update = functools.partial(functools.partial, cu.cuGraphExecKernelNodeSetParams, self._executable)
        self.updaters: dict[PreparedLaunch, Updater] = {
            kernel: update(node, kernel.node_parameters())
            for kernel, node in zip(kernels, nodes, strict=True)
            if kernel in movable
        }

    def _build(self, kernels: Sequence[Kernel]) -> list[Any]:
        self._graph = graph = check(cu.cuGraphCreate(0), "building a graph")
        self._owned.append(Owned(self._queue.device, cu.cuGraphDestroy, graph))
        has_edge_data = self._queue.device.driver_version >= _FIRST_DRIVER_WITH_EDGE_DATA
        has_edge_data &= hasattr(cu, "CUgraphEdgeData")
        nodes: list[Any] = []
        ahead, current, may_lead = list[Any](), list[Any](), False
        for at, kernel in enumerate(kernels):
            # A kernel follows all of the wave before its own. One that is repeated, to be timed, follows itself.
            if at and (kernel.wave is None or kernel.wave != kernels[at - 1].wave or kernel is kernels[at - 1]):
                ahead, current, may_lead = current, [], not kernels[at - 1].launch.cooperative
            overlaps = may_lead and kernel.launch.dependent_launch and has_edge_data
            after = [] if overlaps else ahead
            node = check(
                cu.cuGraphAddKernelNode(graph, after, len(after), kernel.node_parameters()), "building a graph"
            )
            for before in ahead if overlaps else ():
                _add_programmatic_edge(graph, before, node)
            if kernel.launch.cooperative:
                _make_cooperative(node)
            nodes.append(node)
            current.append(node)
        return nodes

    def _capture(self, launches: Sequence[PreparedLaunch]) -> list[Any]:
        queue, nodes = self._queue, []
        stream, recorder = queue.stream, queue.recorder
        check(cu.cuStreamBeginCapture(recorder, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            queue.stream = recorder
            for launch in launches:
                launch.run()
                if isinstance(launch, Kernel):
                    information = _newest("cuStreamGetCaptureInfo", "_v2")(recorder)
                    check(information, "capturing a graph")
                    nodes.append(cu.CUgraphNode(int(information[4][0])))
        finally:
            queue.stream, ended = stream, cu.cuStreamEndCapture(recorder)
            if not ended[0]:
                self._owned.append(Owned(queue.device, cu.cuGraphDestroy, ended[1]))
        self._graph = check(ended, "capturing a graph")
        return nodes

    def run(self) -> None:
        if (result := cu.cuGraphLaunch(self._executable, self._queue.stream))[0]:
            check(result, "launching a graph")
