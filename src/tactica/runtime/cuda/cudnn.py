"""Convolutions through cuDNN."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tactica.errors import DeviceError
from tactica.plan.launches import CudnnConvolution, View, Workspace
from tactica.runtime.device import PreparedLaunch, Unsupported

from .stream import Stream

_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
_MAX_KEPT_PLANS = 512
_one_thread = threading.Lock()
"""cuDNN does not promise that threads can share a plan."""


@functools.cache
def _frontend() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for name in ("cudart", "cublasLt", "nvrtc", "cudnn"):  # The front end looks for them only where the system does.
        with contextlib.suppress(Exception):
            load_nvidia_dynamic_lib(name)
    import cudnn

    return cudnn


def sample(like: CudnnConvolution[Any]) -> CudnnConvolution[int]:
    """A small convolution of the same type. Planning it loads the library, which takes most of a second."""
    x, w, y = (
        View(0, 0, (count, 64, side, side), (64 * side * side, 1, 64 * side, 64))
        for count, side in ((1, 18), (64, 3), (1, 16))
    )
    return CudnnConvolution(x, w, y, like.dtype, (0, 0), (0, 0), (1, 1), (1, 1), like.exact, 0, Workspace(0, 16 << 20))


def _planned(cudnn: Any, handle: Any, conv: CudnnConvolution[int]) -> tuple[Any, int]:
    kind, wide = getattr(cudnn.data_type, _TYPES[conv.dtype.name]), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=kind, intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    x, w = (
        graph.tensor(dim=list(view.shape), stride=list(view.strides), data_type=kind, uid=uid)
        for uid, view in enumerate((conv.x, conv.w), 1)
    )
    y = graph.conv_fprop(
        image=x,
        weight=w,
        pre_padding=list(conv.pads_before),
        post_padding=list(conv.pads_after),
        stride=list(conv.strides),
        dilation=list(conv.dilations),
    )
    y.set_output(True).set_data_type(kind).set_dim(list(conv.y.shape)).set_stride(list(conv.y.strides)).set_uid(3)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    notes = cudnn.numerical_note
    lossy = [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS] if conv.exact else []
    graph.deselect_numeric_notes([notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION, *lossy])
    graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    graph.deselect_workspace_greater_than(conv.workspace.nbytes)
    graph.check_support()
    usable = []
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(Exception):
            graph.build_plan_at_index(index)
            if graph.get_workspace_size_plan_at_index(index) <= conv.workspace.nbytes:
                usable.append(index)
        if len(usable) > conv.algorithm:
            break
    if not usable:
        raise Unsupported("cuDNN has no plan for it")
    return graph, usable[-1]


class _Plan:
    """It lets go of its graph at exit, since the front end prints a report of any that outlive the interpreter."""

    def __init__(self, make: Callable[[], tuple[Any, int]]) -> None:
        self._make, self._held = make, [make()]
        weakref.finalize(self, self._held.clear)

    def graph_and_index(self) -> tuple[Any, int]:
        if not self._held:  # A later exit handler is running an engine.
            self._held.append(self._make())
        return self._held[0]


def _planner(cudnn: Any) -> Callable[[CudnnConvolution[int]], _Plan]:
    """Gives a device's plans, which all of its queues run. Its handle, which they may refer to, is never destroyed."""
    handle = cudnn.create_handle()
    return functools.lru_cache(_MAX_KEPT_PLANS)(lambda conv: _Plan(functools.partial(_planned, cudnn, handle, conv)))


class Convolution(PreparedLaunch):
    def __init__(self, queue: Stream, conv: CudnnConvolution[int]) -> None:
        self._queue, self._conv, shared = queue, conv, queue.device.libraries
        self._cudnn = cudnn = _frontend()
        if "cudnn" not in queue.libraries:
            queue.libraries["cudnn"] = cudnn.create_handle()
            weakref.finalize(queue, cudnn.destroy_handle, queue.libraries["cudnn"]).atexit = False
        self._handle = queue.libraries["cudnn"]
        with _one_thread:
            if "cudnn" not in shared:
                shared["cudnn"] = _planner(cudnn)
            self._plan = shared["cudnn"](conv)

    def point_at(self, addresses: Sequence[int]) -> None:
        conv, views = self._conv, enumerate((self._conv.x, self._conv.w, self._conv.y), 1)
        self._pointers = {uid: addresses[view.slot] + view.offset * conv.dtype.itemsize for uid, view in views}
        self._workspace = addresses[conv.workspace.slot]

    def run(self) -> None:
        try:
            self._cudnn.set_stream(handle=self._handle, stream=int(self._queue.stream))
            with _one_thread:
                graph, index = self._plan.graph_and_index()
                graph.execute_plan_at_index(self._pointers, self._workspace, index, handle=self._handle)
        except RuntimeError as error:
            raise DeviceError(f"cuDNN failed: {error}. Build again with TACTICA_DISABLE=cudnn.") from None
