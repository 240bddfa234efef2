"""Remembers the calls that come down to one launch on the caller's own tensors."""

from __future__ import annotations

import math

from tactica.plan.plan import Segment

from .device import VECTOR_BYTES
from .executor import Run, binding_key
from .interop import Facts
from .memory import overlaps_written

_MAX_CALLS = 4096
_MAX_ADDRESS_SETS = 64
_MAX_PAIRS = 64


class DirectCall:
    """All that a call needs, other than addresses, if its tensors have the shapes and types of an earlier one's."""

    def __init__(self, run: Run, segment: Segment, given: int) -> None:
        plan = run.loaded.plan
        buffers, used = (*plan.body.inputs, *plan.body.outputs), (*segment.reads, *segment.results)
        arrays = [run.arrays[buffer] for buffer in buffers]
        self.loaded, self.binding = run.loaded, binding_key(run.loaded, segment, run.symbols)
        self.segment, self.symbols = segment, run.symbols
        self.order = None if used == buffers else list(map(buffers.index, used))
        """In which the binding takes the addresses, unless it is the model's own."""
        missing = zip(plan.outputs, arrays[given:], strict=False)
        self.to_allocate = [(spec.name, array.shape, array.dtype, array.nbytes) for spec, array in missing]
        """The name, shape, type and bytes of each output, if the call gives no buffers."""
        self.accepted: set[tuple[int, ...]] = set()
        self._nbytes, self._inputs = [array.nbytes for array in arrays[:given]], len(plan.body.inputs)
        self._pairs: list[tuple[int, int, int, int]] | None = None
        """Each output with each tensor before it, and the distances at which they overlap. Many tensors are sorted."""
        if given * (given - self._inputs) <= _MAX_PAIRS:
            pairs = ((one, other) for other in range(self._inputs, given) for one in range(other))
            self._pairs = [(one, other, -self._nbytes[other], self._nbytes[one]) for one, other in pairs]

    def accept(self, addresses: tuple[int, ...]) -> bool:
        """Whether kernels can use tensors at these addresses where they lie. If so, `accepted` gains them."""
        if math.gcd(*addresses) % VECTOR_BYTES or 0 in addresses:
            return False
        if self._pairs is None:
            if overlaps_written(addresses, self._nbytes, self._inputs):
                return False
        else:
            for one, other, below, above in self._pairs:
                if below < addresses[other] - addresses[one] < above:
                    return False
        if len(self.accepted) >= _MAX_ADDRESS_SETS:
            self.accepted.clear()
        self.accepted.add(addresses)
        return True


class LaunchCache(dict[tuple[Facts, ...], DirectCall]):
    def note(self, facts: tuple[Facts, ...], addresses: tuple[int, ...], run: Run) -> None:
        """Remember a call that has just worked, if its plan is one segment and it copied none of its tensors."""
        plan, body = run.loaded.plan, run.loaded.plan.body
        if len(body.items) != 1 or not isinstance(segment := body.items[0], Segment):
            return
        if any(spec.dtype.is_complex for spec in (*plan.inputs, *plan.outputs)):
            return  # A conjugate view would be taken for the tensor behind it.
        buffers = (*body.inputs, *body.outputs)
        if sorted(body.outputs) != sorted(segment.results) or not set(segment.reads) <= set(buffers):
            return
        if len(facts) in (len(body.inputs), len(buffers)) and addresses == tuple(
            run.arrays[buffer].address for buffer in buffers[: len(addresses)]
        ):
            if len(self) >= _MAX_CALLS:
                self.clear()
            self[facts] = DirectCall(run, segment, len(facts))
