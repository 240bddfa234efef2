"""A GPU as a device: how it is opened, and what it loads ahead of the first call."""

from __future__ import annotations

import contextlib
import importlib.metadata
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from tactica.errors import DeviceError
from tactica.ir.values import Values
from tactica.plan.launches import CublasLtGemm, CudaKernel, CudnnConvolution, Launch, LibraryCall, evaluated
from tactica.plan.plan import Plan
from tactica.runtime import memory
from tactica.runtime.binding import Unmet, choose
from tactica.runtime.device import Queue

from . import cublaslt, cudnn
from .driver import check, cu, describe
from .gpu import Gpu, identity_of
from .queue import CudaQueue

_LIBRARY_PACKAGES = {"cublaslt": "nvmath-python", "cudnn": "nvidia-cudnn-frontend"}
_MAX_WARM_UP_BYTES = 1 << 30


def _handle_of(ordinal: int) -> Any:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver cannot be loaded: {error}") from None
    if status:
        raise DeviceError(
            f"no GPU can be used: {describe(status)}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "and in a container start it with `--gpus all`."
        )
    count = check(cu.cuDeviceGetCount())
    if ordinal >= count:
        raise DeviceError(f"there is no device cuda:{ordinal}: this machine has {count}, numbered from 0.")
    return check(cu.cuDeviceGet(ordinal))


_opened: dict[int | None, CudaDevice] = {}
_opening = threading.Lock()


def open_gpu(ordinal: int) -> CudaDevice:
    """In the caller's CUDA context if one on that GPU is current, and else in the primary one."""
    handle = _handle_of(ordinal)
    failed, context = cu.cuCtxGetCurrent()
    if failed or not int(context) or identity_of(context) is None or int(cu.cuCtxGetDevice()[1]) != int(handle):
        has_none = not failed and not int(context)
        context = check(cu.cuDevicePrimaryCtxRetain(handle), "opening the GPU")
        if has_none and ordinal == 0:  # CUDA's runtime takes this context for such a thread too, so nothing changes.
            cu.cuCtxSetCurrent(context)
    with _opening:
        if identity_of(context) not in _opened:
            _opened[identity_of(context)] = CudaDevice(ordinal, handle, context)
        return _opened[identity_of(context)]


def _tuned_library_calls(plan: Plan) -> Iterator[tuple[Launch[int], list[int]]]:
    """Each at a shape that was tuned for, with the bytes of each slot of its step."""
    for values, segment in itertools.product(map(Values, plan.tuned_for), plan.segments()[1:]):
        for step in segment.steps if all(symbol in values.symbols for symbol in segment.symbols) else ():
            with contextlib.suppress(Unmet):
                tactic = choose(step, values)
                for call in (launch for launch in tactic.launches if isinstance(launch, LibraryCall)):
                    nbytes = [plan.buffers[number].nbytes(values) for number in step.buffers]
                    yield evaluated(call, values), [*nbytes, *values.all(tactic.scratch)]


class CudaDevice(Gpu):
    def __init__(self, ordinal: int, handle: Any, context: Any) -> None:
        super().__init__(ordinal, handle, context)
        self._preloaded: set[Launch[int]] = set()

    def queue(self) -> Queue:
        with self.current():
            return CudaQueue(self)

    def provides(self, kind: str) -> str | None:
        if kind not in _LIBRARY_PACKAGES:
            return ""
        try:
            importlib.metadata.version(_LIBRARY_PACKAGES[kind])
        except importlib.metadata.PackageNotFoundError:
            return None
        return "through " + _LIBRARY_PACKAGES[kind]

    def preload(self, plan: Plan, queue: Queue) -> None:
        """A library's failure is ignored here. If it fails again when it is needed, the next tactic is taken."""
        steps = (step for segment in plan.segments()[1:] for step in (*segment.shape_steps, *segment.steps))
        samples: list[tuple[Launch[int], list[int]]] = []
        for launch in (launch for step in steps for tactic in step.tactics for launch in tactic.launches):
            if isinstance(launch, CudaKernel) and isinstance(launch.shared, int):
                self.function(launch, plan.blobs[launch.code])
            elif isinstance(launch, CublasLtGemm):
                samples.append((cublaslt.sample(launch), []))
            elif isinstance(launch, CudnnConvolution):
                samples.append((cudnn.sample(launch), []))
        for call, nbytes in (*samples, *_tuned_library_calls(plan)) if samples else ():
            if sum(nbytes) <= _MAX_WARM_UP_BYTES and call not in self._preloaded:
                self._preloaded.add(call)
                with contextlib.suppress(Exception):
                    self._warm_up(call, nbytes, queue)

    def _warm_up(self, call: Launch[int], nbytes: list[int], queue: Queue) -> None:
        """A library loads a kernel only when it first runs, on any data. A sample has no slots, and is only planned."""
        launch = queue.prepare(call, {})
        if nbytes:
            offsets, total = memory.packed(nbytes)
            scratch = self.allocate(total)
            launch.point_at([scratch.address + offset for offset in offsets])
            launch.run()
            queue.synchronize()
