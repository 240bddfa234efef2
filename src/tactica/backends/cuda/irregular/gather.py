"""Loops that sample every channel of a tensor at places that data gives, as GridSample and DeformConv do.

With channels first, each sample is a memory transaction of its own. From a channels-last copy, a thread loads a vector
of channels at a time, and works out their place once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from tactica.backends import specs
from tactica.backends.cuda import loops
from tactica.backends.cuda.families import CUDA, Request
from tactica.backends.specs import LoopSpec, Scratch, Slot, Store
from tactica.backends.tactics import Candidate, Implementation, joined
from tactica.ir import rewrite, scalars, sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size

_TRIED = (1, 3, 3, 4, 5, 5)
_LEAST_READS = 2
"""How often the loop must read each element, on average, for the copy to be worth timing."""
_LEAST_READS_UNTIMED = 8
_LEAST_SAMPLES = 1 << 18
_VECTOR_BYTES = 16


@dataclass(frozen=True)
class _Sampled:
    slot: Slot
    channel: Size
    """The loop variable."""
    stride: Size

    def address(self, old: Size) -> Size:
        """Where an element lies in the channels-last copy."""
        channels = specs.extent(self.channel)
        image, plane = old // (channels * self.stride), old // self.stride % channels
        return (image * self.stride + old % self.stride) * channels + plane


def _stride(addresses: Iterable[Size], variable: Size) -> Size:
    """The step that all the addresses take with a variable, or 0 if there is no such step."""
    forms = (sizes.linear(address, [variable]) for address in addresses)
    stride, *others = {form[1][0] if form else 0 for form in forms}
    return 0 if others else stride


def _sampled(spec: LoopSpec, request: Request) -> _Sampled | None:
    point, loads = request.options.point, scalars.loads(*spec.roots())
    for slot in dict.fromkeys(load.detail.source for load in loads if load.children):
        own = [load for load in loads if load.detail.source == slot]
        reads = sum(point(sizes.product(atom.args[1] for atom in load.free if atom.kind == "index")) for load in own)
        least = _LEAST_READS if request.options.effort else _LEAST_READS_UNTIMED
        if len(own) < 2 or slot.dtype.is_complex or reads < max(least * point(slot.count), _LEAST_SAMPLES):
            continue
        for channel in (v for v in spec.variables if sizes.divisible(specs.extent(v), 4)):
            addresses = [load.detail.indices[0] for load in own]
            stride = _stride(addresses, channel)
            if stride == 0 or sizes.lo(stride) < 0 or slot.count % (specs.extent(channel) * stride) != 0:
                continue
            found = _Sampled(slot, channel, stride)
            if _stride(map(found.address, addresses), channel) == 1:
                return found
    return None


def _render(spec: LoopSpec, sampled: _Sampled, schedule: loops.Schedule | None, request: Request) -> Implementation:
    scratch, parts, slot = Scratch(spec), [], sampled.slot
    if sampled.stride != 1:
        copy, channels = scratch.take(slot.dtype, slot.count), specs.extent(sampled.channel)
        shape = slot.count // (channels * sampled.stride), sampled.stride, channels
        image, pixel, channel = at = tuple(sizes.index(f"x{axis}", extent) for axis, extent in enumerate(shape))
        element = slot.load((image * channels + channel) * sampled.stride + pixel)
        parts.append(request.loop(LoopSpec(specs.moving(at), Store(copy, sizes.flatten(at, shape), element))))

        def redirected(load: Scalar) -> Scalar:
            source, (address,), mask = load.detail
            return scalars.load(copy, (sampled.address(address),), mask) if source == slot else load

        spec = spec.rewritten(rewrite.Rewriter(on_load=redirected))
    parts.append(loops.render(spec, schedule, request.target, request.options) if schedule else request.loop(spec))
    return joined(parts, scratch.sizes).guarded(sizes.ge(slot.count, 1))


def _schedules(spec: LoopSpec, sampled: _Sampled) -> Iterator[loops.Schedule | None]:
    """None stands for the schedule that the rewritten loop would get by itself."""
    axis, channels = spec.variables.index(sampled.channel), specs.extent(sampled.channel)
    if axis < len(spec.variables) - 1:
        vector = min(_VECTOR_BYTES // sampled.slot.dtype.itemsize, 8)
        # Threads that are woven together read one cache line of channels between them.
        for lanes, depth, weave in ((1, 2 * vector, 4), (4, vector, 8), (1, 4 * vector, 2), (1, 2 * vector, 1)):
            lanes = lanes if sizes.divisible(specs.extent(spec.variables[-1]), lanes) else 1
            while not sizes.divisible(channels, depth):
                depth //= 2
            while weave > 1 and not sizes.divisible(channels, depth * weave):
                weave //= 2
            yield loops.Schedule(lanes, 128, axis=axis, depth=depth, weave=weave)
    if sampled.stride != 1:
        yield None


@CUDA.offers(LoopSpec, order=-1)
def _from_channels_last(spec: LoopSpec, request: Request) -> Iterator[Candidate]:
    if spec.combine or spec.serial or not (sampled := _sampled(spec, request)):
        return
    for schedule in list(dict.fromkeys(_schedules(spec, sampled)))[: request.count(_TRIED)]:
        name = f"channels-last {schedule or 'copy'}"
        yield Candidate("cuda", name, partial(_render, spec, sampled, schedule, request))
