"""The tensors that a session keeps between calls, and how much of each is filled."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tactica.errors import DeviceError, Error, ShapeError
from tactica.ir import dtypes
from tactica.ir.constraints import Origin
from tactica.ir.dtypes import DType
from tactica.ir.state import State, StateSpec
from tactica.ir.values import Values
from tactica.plan.plan import Plan

from . import memory
from .device import Array, Memory
from .executor import Executor
from .faults import Faults

_Shape = tuple[int, ...]


class StateMemory:
    """Serves one call at a time: `begin`, then `arrays` for each plan that is tried, and `commit` if it worked."""

    def __init__(self, state: State, executor: Executor, faults: Faults) -> None:
        self.state, self._executor, self._faults = state, executor, faults
        self._followed = list({n: None for spec in state.tensors for n in spec.shape if isinstance(n, Origin)})
        self._leaders = [(at, spec) for at, spec in enumerate(state.tensors) if spec.leader == spec.input]
        self._dims: dict[Origin, int] = {}
        """The sizes, such as the batch, that the first call gave it."""
        self._block: Memory | None = None
        self._arrays: list[Array] = []
        self._by_buffer: tuple[Plan | None, dict[int, Array]] = None, {}
        self.changes = 0
        """Counts the calls and the resets."""
        self.reset()

    @property
    def nbytes(self) -> int:
        return self._block.nbytes if self._block else 0

    def reset(self) -> None:
        self.is_empty, self._tokens, self.changes = True, 0, self.changes + 1
        self._lengths = {spec.input: 0 for _, spec in self._leaders}

    def _room(self, spec: StateSpec) -> _Shape:
        return tuple(n if isinstance(n, int) else self._dims[n] for n in spec.shape)

    def _filled(self, spec: StateSpec) -> _Shape:
        shape = self._room(spec)
        return (
            shape if spec.axis is None else (*shape[: spec.axis], self._lengths[spec.leader], *shape[spec.axis + 1 :])
        )

    def begin(self, shapes: dict[str, _Shape], values: dict[str, tuple[int, ...]]) -> None:
        """Check a call whose inputs have the right ranks, and add what a plan needs to know of the state."""
        state = self.state
        if self._executor.queue.capturing and (self.is_empty or state.capacity):
            raise DeviceError("a run whose state is empty or grows cannot be captured, since each replay would differ.")
        if self.is_empty:
            self._dims = {dim: shapes[dim.input][dim.position] for dim in self._followed}
            self._faults.has_spoiled_state = False
        elif self._faults.has_spoiled_state:
            raise Error("an earlier call failed after it had written the state. Call reset(), and start again.")
        for dim, size in self._dims.items():
            if (given := shapes[dim.input][dim.position]) != size:
                raise ShapeError(
                    f"input {dim.input!r} has size {given} on axis {dim.position}, but the state was begun with "
                    f"{size}. Keep that size, or call reset() first."
                )
        self._new_tokens = shapes[state.tokens][1] if state.tokens else 0
        self.check_room(self._new_tokens)
        if state.mask and state.pads_right and self._leaders:
            covered = shapes[state.mask][1]  # GroupQueryAttention would take a short mask, and write over the cache.
            if covered < self._tokens + self._new_tokens:
                raise ShapeError(
                    f"input {state.mask!r} covers {covered} tokens, but the state holds {self._tokens} and the call "
                    f"adds {self._new_tokens}. Let it cover them all, or call reset() to start a new sequence."
                )
        shapes.update((spec.input, self._filled(spec)) for _, spec in self._leaders)
        if state.switch:
            values[state.switch] = (int(not self.is_empty),)

    def check_room(self, new: int) -> None:
        if (capacity := self.state.capacity) and self._tokens + new > capacity:
            raise ShapeError(
                f"the state holds {self._tokens} tokens, and {new} more would pass its capacity of {capacity}. "
                "Call reset(), or build with a larger capacity."
            )

    def arrays(self, plan: Plan) -> dict[int, Array]:
        """The memory of each of the plan's state buffers."""
        if self.is_empty or plan is not self._by_buffer[0]:
            types = [plan.buffers[one.buffer].dtype for one in plan.state]
            if self.is_empty:
                self._allocate(types)
            elif types != [array.dtype for array in self._arrays]:  # The engine was rebuilt wider.
                held = list(map(self._executor.to_host, self._arrays))
                self._allocate(types)
                for array, value in zip(self._arrays, held, strict=True):
                    self._executor.queue.upload(array.address, value.astype(array.dtype.numpy))
            self._by_buffer = plan, {one.buffer: array for one, array in zip(plan.state, self._arrays, strict=True)}
        self._executor.keep_if_capturing(self._block)
        return self._by_buffer[1]

    def _allocate(self, types: Sequence[DType]) -> None:
        """It is zeroed, since a masked row of V is still multiplied, by a weight of 0."""
        forms = list(zip(map(self._room, self.state.tensors), types, strict=True))
        starts, nbytes = memory.packed(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
        if self._block is None or self._block.nbytes != nbytes:
            self._executor.queue.synchronize()
            self._block, self._arrays, self._by_buffer = None, [], (None, {})  # The two need not both fit.
            self._block = self._executor.device.allocate(nbytes)
        block = self._block
        self._arrays = [Array(block.address + at, *form, block) for at, form in zip(starts, forms, strict=True)]
        self._executor.queue.clear(block.address, nbytes)

    def commit(self, plan: Plan, symbols: Mapping[str, int]) -> None:
        values = Values(symbols)
        self._lengths = {spec.input: values(plan.state[at].length) for at, spec in self._leaders}
        self.is_empty, self._tokens, self.changes = False, self._tokens + self._new_tokens, self.changes + 1

    def on_host(self) -> dict[str, np.ndarray]:
        """As the inputs of the model without state. What has overflowed is 0."""
        found = {}
        for at, spec in enumerate(self.state.tensors):
            found[spec.input] = value = np.zeros(self._filled(spec), dtypes.named(spec.dtype).numpy)
            if not self.is_empty:
                value[...] = self._executor.to_host(self._arrays[at])[tuple(map(slice, value.shape))]
                value[~np.isfinite(value)] = 0
        if self.state.switch:
            found[self.state.switch] = np.array([not self.is_empty])
        return found

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo the calls that are made meanwhile."""
        queue, device, block = self._executor.queue, self._executor.device, None if self.is_empty else self._block
        before, saved = (self.is_empty, self._tokens, self._lengths), device.allocate(block.nbytes if block else 0)

        def copy(target: Memory | None, source: Memory | None) -> None:
            if target and source and block is self._block:
                with queue.on(None):
                    queue.copy(target.address, source.address, saved.nbytes)
                    queue.synchronize()

        copy(saved, block)
        try:
            yield
        finally:
            copy(block, saved)
            self.is_empty, self._tokens, self._lengths = before
