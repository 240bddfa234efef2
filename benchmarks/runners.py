"""Each way to run a model, reduced to a call that takes no arguments and leaves its outputs in a known place."""

import copy
import math
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import handfused
from benchmarks.measure import synchronize
from benchmarks.models import as_tuple
from benchmarks.turns import summarize
from benchmarks.workloads import Model, Shape


def applies(peer: str, model: Model, precision: str, device: str) -> bool:
    return peer != "hand-fused" or (model.name in handfused.BUILDERS and (precision, device) == ("fp16", "cuda"))


class Peer:
    """One of PyTorch's ways, on its own copy of the model.

    It is given inputs already in its precision and channels-last, a conversion that tactica does inside its time.
    """

    def __init__(self, name: str, model: str, net: nn.Module, inputs: Sequence[Tensor], precision: str) -> None:
        dtype = torch.float16 if precision == "fp16" else torch.float32
        self.net = copy.deepcopy(net).to(dtype)
        for weight in self.net.parameters():
            weight.data = channels_last(weight.data) if weight.dim() > 3 else weight.data
        self.inputs = [channels_last(x.to(dtype)) if x.is_floating_point() else x for x in inputs]
        self.outputs: tuple[Tensor, ...] = ()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call: Callable[[], object] = self.run_eagerly
        self.forward: Callable[..., Any] = self.net
        if name == "hand-fused":
            self.forward = handfused.BUILDERS[model](self.net, *self.inputs)
        elif name == "torch.compile":
            from torch._inductor import config

            config.freezing = True  # Dynamo reads it too, so an option to `compile` is not enough
            self.forward = torch.compile(self.net, dynamic=False)

    def run_eagerly(self) -> None:
        self.outputs = as_tuple(self.forward(*self.inputs))

    def capture(self) -> str | None:
        """Make `call` replay a CUDA graph, or return why it cannot."""
        for _ in range(2):
            self.run_eagerly()
        torch.cuda.synchronize()
        self.graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            self.graph.capture_begin(pool=pool, capture_error_mode="relaxed")  # libraries may still set up lazily
            try:
                # Have PyTorch refuse to wait for the card. If the driver refuses, the capture cannot be ended cleanly.
                torch.cuda.set_sync_debug_mode("error")
                self.run_eagerly()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self.graph.capture_end()
        except Exception as error:
            traceback.print_exc()
            with suppress(Exception):  # after a broken capture the allocator still believes that one is under way
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            with suppress(Exception):  # and CUDA's last error is reported by the next launch
                torch.ones(1, device="cuda")
            return summarize(error.__context__ or error)
        self.call = self.graph.replay
        return None


def channels_last(x: Tensor) -> Tensor:
    """For a batch of images or videos, or for one colour image with no batch axis."""
    if x.dim() < 4 and x.shape[:-2] != (3,):
        return x
    axis = 1 if x.dim() > 3 else 0
    return x.movedim(axis, -1).contiguous().movedim(-1, axis)


def build_engine(
    model: Model, path: Path, profile: Sequence[Shape], precision: str, job: dict[str, Any], **options: Any
) -> tuple[Any, float]:
    """A tactica engine, and the seconds that its build took."""
    import tactica

    profiles = [dict.fromkeys(model.inputs, tuple(profile))]
    began = time.perf_counter()
    engine = tactica.build(
        str(path), profiles=profiles, device=job["device"], precision=precision, **job["build_options"], **options
    )
    return engine, time.perf_counter() - began


class EngineCall:
    """A tactica context bound to buffers of its own. It launches its own CUDA graph."""

    def __init__(self, context: Any, model: Model, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> None:
        device = inputs[0].device.type
        # NaN shows any element that is never written.
        self.outputs = tuple(torch.full(y.shape, math.nan, dtype=y.dtype, device=device) for y in like)
        self.inputs = buffers(model.inputs, [x.clone(memory_format=torch.contiguous_format) for x in inputs])
        stream = {"stream": torch.cuda.current_stream().cuda_stream} if device == "cuda" else {}
        self.call = partial(context.run, self.inputs, outputs=buffers(list(model.outputs), self.outputs), **stream)
        synchronize(device)


def buffers(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Any]:
    return {name: x if x.is_cuda else x.numpy() for name, x in zip(names, tensors, strict=True)}
