"""A convolution through cuDNN. Each of x, w and y is (slot, offset, shape, strides)."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tactica.errors import DeviceError
from tactica.ir import dtypes
from tactica.runtime.device import Launch, Unsupported

if TYPE_CHECKING:
    from .queue import CudaQueue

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


def start(queue: CudaQueue, like: Mapping[str, Any]) -> None:
    """Load the library and its engines for a call's type, which takes most of a second, by planning any convolution."""
    tensors = {
        name: (0, 0, (count, 64, side, side), (64 * side * side, 1, 64 * side, 64))
        for name, count, side in (("x", 1, 18), ("w", 64, 3), ("y", 1, 16))
    }
    Convolution(queue, {**like, **tensors, "pads": ((0, 0), (0, 0)), "strides": (1, 1), "dilations": (1, 1)})


def _planned(cudnn: Any, handle: Any, config: dict[str, Any]) -> tuple[Any, int]:
    kind, wide = getattr(cudnn.data_type, _TYPES[config["type"]]), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=kind, intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    x, w = (
        graph.tensor(dim=config[n][2], stride=config[n][3], data_type=kind, uid=uid) for uid, n in enumerate("xw", 1)
    )
    before, after = config["pads"]
    y = graph.conv_fprop(
        image=x,
        weight=w,
        pre_padding=before,
        post_padding=after,
        stride=config["strides"],
        dilation=config["dilations"],
    )
    y.set_output(True).set_data_type(kind).set_dim(config["y"][2]).set_stride(config["y"][3]).set_uid(3)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    notes = cudnn.numerical_note
    lossy = [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS] if config["exact"] else []
    graph.deselect_numeric_notes([notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION, *lossy])
    graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    graph.deselect_workspace_greater_than(config["workspace"][1])
    graph.check_support()
    usable = []
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(Exception):
            graph.build_plan_at_index(index)
            if graph.get_workspace_size_plan_at_index(index) <= config["workspace"][1]:
                usable.append(index)
        if len(usable) > config["rank"]:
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


class _Planner:
    """A device's plans, which all of its queues run. Its handle, which they may refer to, is never destroyed."""

    def __init__(self, cudnn: Any) -> None:
        self._cudnn, self._handle = cudnn, cudnn.create_handle()
        self._plans: dict[str, _Plan] = {}

    def plan(self, config: dict[str, Any]) -> _Plan:
        if (key := repr(config)) not in self._plans:
            if len(self._plans) >= _MAX_KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = _Plan(functools.partial(_planned, self._cudnn, self._handle, config))
        return self._plans[key]


class Convolution(Launch):
    def __init__(self, queue: CudaQueue, config: dict[str, Any]) -> None:
        self._queue, self._config, shared = queue, config, queue.device.libraries
        try:
            self._cudnn = cudnn = _frontend()
            if "cudnn" not in queue.libraries:
                queue.libraries["cudnn"] = cudnn.create_handle()
                weakref.finalize(queue, cudnn.destroy_handle, queue.libraries["cudnn"]).atexit = False
            self._handle = queue.libraries["cudnn"]
            with _one_thread:
                if "cudnn" not in shared:
                    shared["cudnn"] = _Planner(cudnn)
                self._plan = shared["cudnn"].plan(config)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"cuDNN: {str(error)[:200]}") from None

    def point_at(self, addresses: Sequence[int]) -> None:
        config, size = self._config, dtypes.named(self._config["type"]).itemsize
        self._pointers = {uid: addresses[config[n][0]] + config[n][1] * size for uid, n in enumerate("xwy", 1)}
        self._workspace = addresses[config["workspace"][0]]

    def run(self) -> None:
        try:
            self._cudnn.set_stream(handle=self._handle, stream=int(self._queue.stream))
            with _one_thread:
                graph, index = self._plan.graph_and_index()
                graph.execute_plan_at_index(self._pointers, self._workspace, index, handle=self._handle)
        except RuntimeError as error:
            raise DeviceError(f"cuDNN failed: {error}. Build again with TACTICA_DISABLE=cudnn.") from None
