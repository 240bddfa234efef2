"""The one method by which every runner's time and error are measured."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

Call = Callable[[], object]

ROUNDS = 9
ROUND_MS = 20.0
HOST_CALLS, HOST_BURST = 48, 12  # short bursts, because a full launch queue would block the host

# Measured on an H100: a large 16-bit matrix product, and a copy. Tensor cores run TF32 at half that rate.
PEAK_FLOPS = {"fp16": 798e12, "tf32": 399e12}
PEAK_BYTES_PER_SECOND = 3e12
WEIGHT_SIZE = {"fp16": 2, "tf32": 4}


def open_device(device: str) -> None:
    torch.set_grad_enabled(False)
    allow_tf32(False)
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # all work goes here; the default stream cannot be captured


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def relative_error(outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The worst output's relative L2 error; infinite for a wrong shape or a NaN."""
    errors = []
    for got, want in zip(outputs, reference, strict=True):
        if got.shape != want.shape:
            return math.inf
        errors.append(float((got.double() - want.double()).norm() / want.double().norm()))
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def mean_ms(call: Call, count: int, device: str) -> float:
    """Milliseconds for each of `count` back-to-back calls."""
    if device == "cpu":
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) * 1e3 / count
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # keeps the card busy while the first timed call is enqueued
    start.record()
    for _ in range(count):
        call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / count


def time_together(calls: dict[str, Call], device: str, rounds: int = ROUNDS) -> dict[str, dict[str, float]]:
    """Time the calls in interleaved rounds, so that a drift of clocks or temperature falls on all alike."""
    counts = {}
    for name, call in calls.items():
        estimate = min(mean_ms(call, 2, device) for _ in range(2))
        counts[name] = min(math.ceil(ROUND_MS / max(estimate, 1e-3)), 200)
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]  # nobody always goes first
            samples[name].append(mean_ms(calls[name], counts[name], device))
    return {name: {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)} for name, ms in samples.items()}


def host_milliseconds(call: Call) -> float:
    """The time for which one call holds the host."""
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e3


def host_microseconds(calls: Sequence[Call], device: str) -> float:
    """The median time for which a call holds the host, going round `calls`."""
    samples = []
    for index in range(HOST_CALLS):
        if index % HOST_BURST == 0:
            synchronize(device)
        samples.append(host_milliseconds(calls[index % len(calls)]) * 1e3)
    synchronize(device)
    return statistics.median(samples)


def floor(net: nn.Module, inputs: Sequence[Tensor], precision: str) -> dict[str, float]:
    """The time to do the model's products at the card's peak rate, or to read its weights once if that is longer."""
    with FlopCounterMode(display=False) as counter:
        net(*inputs)
    operations = counter.get_total_flops()
    layers = [layer for layer in net.modules() if not isinstance(layer, nn.Embedding)]  # of a table, few rows are read
    size = WEIGHT_SIZE[precision] * sum(w.numel() for layer in layers for w in layer.parameters(recurse=False))
    seconds = max(operations / PEAK_FLOPS[precision], size / PEAK_BYTES_PER_SECOND)
    return {"ms": seconds * 1e3, "operations": operations, "weight_bytes": size}
