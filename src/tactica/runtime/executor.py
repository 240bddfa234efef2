"""Walks a plan's tree of segments for one context."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tactica.errors import DeviceError, Error, ModelError, ShapeError, log
from tactica.ir import sizes
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.sizes import Expr, Size
from tactica.ir.values import Values
from tactica.plan.plan import GENERIC, Block, Branch, Buffer, HostStep, ReadCounts, ReadSizes, Repeat, Segment

from .binding import Binding, Layout, Refused, Unmet
from .device import Array, Device, Memory, Queue, Unsupported
from .faults import Overflowed
from .loading import Loaded
from .memory import Pool
from .resizing import ResizableBinding, ShapeHistory
from .staging import StagingBuffer

BindingKey = tuple[Any, ...]
_NOTICEABLE_FLOPS = 10_000_000
_MAX_BINDINGS = 1024
_MAX_BOUND_STEPS = 32768
_MAX_PER_SHAPE_BYTES = _MAX_OUTGROWN_BYTES = 256 << 20


@dataclass(slots=True)
class Run:
    """The state of one call."""

    loaded: Loaded
    symbols: dict[str, int]
    arrays: dict[int, Array]
    place_output: Callable[[int, tuple[int, ...], DType], Array]
    """Gives the memory for one of the plan's outputs, by position and shape."""

    def value(self, size: Size) -> int:
        return Values(self.symbols)(size)

    def array(self, buffer: int) -> Array:
        return self.arrays.get(buffer) or self.loaded.constants[buffer]

    def adopt(self, buffers: Sequence[int], arrays: Sequence[Array]) -> None:
        """Let buffers stand for arrays, whose shapes give their symbols values."""
        for buffer, array in zip(buffers, arrays, strict=True):
            self.arrays[buffer] = array
            for extent, actual in zip(self.loaded.plan.buffers[buffer].shape, array.shape, strict=False):
                if symbol := sizes.as_symbol(extent):
                    self.symbols[symbol.args[0]] = actual


def binding_key(loaded: Loaded, segment: Segment, symbols: Mapping[str, int]) -> BindingKey:
    return loaded, segment, *map(symbols.get, segment.symbols)


class Executor:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.queue: Queue = device.queue()
        self.pool = Pool(device)
        self.step_runner: Callable[[Binding], None] | None = None
        """If set, it launches each segment's steps in the place of the segment's program."""
        self._arena: Memory = device.allocate(0)
        self._outgrown: list[Memory] = []
        """Earlier arenas that bindings still use. Together they are no larger than the present one."""
        self._staging = StagingBuffer(device)
        self._bindings: OrderedDict[BindingKey, Binding] = OrderedDict()
        self._histories: dict[tuple[Loaded, Segment], ShapeHistory] = {}
        self._is_lent = False
        self._latest_key: BindingKey | None = None
        self._latest: Binding | None = None
        """The binding that was last looked up. A repeated call finds it without hashing its key."""
        self._bound_steps = self._per_shape_bytes = 0
        self._captured: set[Any] = set()
        """What the caller's own CUDA graphs point into, which must outlive the caches."""

    @property
    def nbytes(self) -> int:
        arenas = sum(arena.nbytes for arena in (self._arena, *self._outgrown))
        return arenas + self.pool.nbytes + self._staging.nbytes + self._per_shape_bytes

    @property
    def captured_plans(self) -> list[Loaded]:
        return [one for one in self._captured if isinstance(one, Loaded)]

    def keep_if_capturing(self, *held: Any) -> None:
        if self.queue.capturing:
            self._captured.update(held)

    def weights_changed(self) -> None:
        """A binding holds results of the weights, so each is dropped. One that the caller captured is redone too."""
        self.forget()
        if captured := [one for one in self._captured if isinstance(one, Binding)]:
            with self.queue.on(None):
                for binding in captured:
                    binding.run_shape_steps()
                self.queue.synchronize()

    def forget(self) -> None:
        self._bindings.clear()
        self._histories.clear()
        self._outgrown.clear()
        self._latest_key = self._latest = None
        self._bound_steps = self._per_shape_bytes = 0

    def lend(self, memory: Memory) -> None:
        if self._bindings:
            self.queue.synchronize()
        self.forget()
        self._arena, self._is_lent = memory, True

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Array:
        lease = self.pool.allocate(math.prod(shape) * dtype.itemsize)
        self.keep_if_capturing(lease)
        return Array(lease.address, shape, dtype, lease)

    def to_device(self, value: Any, dtype: DType) -> Array:
        if dtype is OBJECT:
            return Array(0, value.shape if isinstance(value, np.ndarray) else (), dtype, value, True)
        array = np.asarray(value, dtype.numpy, order="C")
        if self.device.shares_host_memory and array.flags.aligned:
            return Array(array.ctypes.data, array.shape, dtype, array, True)
        held = self.temporary(array.shape, dtype)
        self.queue.upload(held.address, array)
        return held

    def to_host(self, array: Array) -> Any:
        if array.dtype is OBJECT:
            return array.owner
        result = np.empty(array.shape, array.dtype.numpy)
        self.queue.download(result, array.address)
        return result

    def bound(self, key: BindingKey) -> Binding | None:
        if key is self._latest_key and not self.queue.capturing:
            return self._latest
        self._latest_key, self._latest = key, (binding := self._bindings.get(key))
        if binding is None:
            self._latest_key = None  # A new one may now be made, and others dropped for it.
        else:
            self._bindings.move_to_end(key)
            if self.queue.capturing:
                self._captured.update((binding, self._arena, *self._outgrown, key[0]))
        return binding

    def bind(self, loaded: Loaded, segment: Segment, symbols: Mapping[str, int]) -> Binding:
        key = binding_key(loaded, segment, symbols)
        if binding := self.bound(key) or self._shared(key, symbols):
            return binding
        if self.queue.capturing:
            raise DeviceError("a new shape cannot be set up during stream capture. Run it once before capturing.")
        return self._keep(key, self._new_binding(loaded, segment, Values(dict(symbols))))

    def _keep(self, key: BindingKey, binding: Binding) -> Binding:
        self._bindings[key] = binding
        self._bound_steps += len(binding.steps)
        self._per_shape_bytes += binding.nbytes
        self._warn_of_generic_kernels(binding)
        return binding

    def _drop(self, key: BindingKey) -> None:
        dropped, self._latest_key = self._bindings.pop(key), None
        self._bound_steps -= len(dropped.steps)
        self._per_shape_bytes -= dropped.nbytes

    def _shared(self, shape: BindingKey, symbols: Mapping[str, int]) -> Binding | None:
        """A binding that many shapes share, set to this one. None if the shape needs or deserves one of its own."""
        (loaded, segment, *numbers), capturing = shape, self.queue.capturing
        if self.step_runner or not numbers:
            return None
        if (history := self._histories.get((loaded, segment))) is None:
            history = self._histories[loaded, segment] = ShapeHistory(loaded.plan, segment)
        if not capturing and history.deserves_own_binding(shape):
            return None
        try:
            if (variant := history.variant(symbols)) is None:
                return None
            if isinstance(binding := self.bound(key := (loaded, history, variant)), ResizableBinding):
                if self._resize(key, binding, symbols):
                    return binding
                self._drop(key)
            layout = Layout(loaded.plan, history.segment, Values(dict(symbols)), room=history.room)
            if capturing or (self._is_lent and layout.arena_bytes > self._arena.nbytes):
                return None
            self._make_room(layout.arena_bytes)
            return self._keep(key, ResizableBinding(layout, loaded.constants, self._arena.address, self.queue))
        except (Unmet, Unsupported, DeviceError) as reason:  # Its own binding has other tactics, and needs less memory.
            log.debug("This shape cannot share a binding: %s", reason)
            return None

    def _resize(self, key: BindingKey, binding: ResizableBinding, symbols: Mapping[str, int]) -> bool:
        try:
            return binding.resize(symbols)
        except BaseException:
            self._drop(key)  # It is part one shape and part another.
            raise

    @staticmethod
    def _warn_of_generic_kernels(binding: Binding) -> None:
        for bound in binding.steps:
            step = bound.step
            if bound.tactic.family == GENERIC and step.tactics[1:] and binding.values(step.flops) > _NOTICEABLE_FLOPS:
                log.warning("At this shape, %r runs on its generic kernel, which is slow.", step.nodes[0])

    def _new_binding(self, loaded: Loaded, segment: Segment, values: Values) -> Binding:
        plan, refused = loaded.plan, set[int]()
        while True:
            layout = Layout(plan, segment, values, refused)
            self._make_room(layout.arena_bytes)
            try:
                binding = Binding(layout, loaded.constants, self._arena.address, self.queue)
            except Refused as refusal:
                if refusal.tactic is refusal.step.tactics[-1]:
                    nbytes = max(plan.buffers[buffer].nbytes(values) for buffer in refusal.step.buffers)
                    raise DeviceError(f"{refusal} Use smaller shapes: a tensor of it has {nbytes:,} bytes.") from None
                log.warning("%s The next tactic is taken.", refusal)
                refused.add(id(refusal.tactic))
                continue
            if segment in plan.body.items:  # A loop would copy them in every turn.
                inputs = ((at, buffer) for at, buffer in enumerate(segment.reads) if buffer in plan.body.inputs)
                binding.allow_staging({at: plan.buffers[buffer].nbytes(values) for at, buffer in inputs}, self._staging)
            return binding

    def _make_room(self, arena_bytes: int) -> None:
        grows, old = arena_bytes > self._arena.nbytes, [*self._outgrown, self._arena]
        may_keep = not self._is_lent and sum(one.nbytes for one in old) <= min(arena_bytes, _MAX_OUTGROWN_BYTES)
        while self._bindings and (
            (grows and not may_keep)
            or len(self._bindings) >= _MAX_BINDINGS
            or self._bound_steps > _MAX_BOUND_STEPS
            or self._per_shape_bytes > _MAX_PER_SHAPE_BYTES
        ):
            self.queue.synchronize()
            self._drop(next(iter(self._bindings)))
        if grows:
            self.queue.synchronize()
            self._outgrown = old = old if self._bindings else []
            self._arena = self.device.allocate(0)  # A large one goes first, so that the two need not both fit.
            self._arena, self._is_lent = self.device.allocate(arena_bytes), False

    def execute(self, block: Block, run: Run) -> list[Array]:
        for item in block.items:
            if isinstance(item, Segment):
                self._segment(item, run)
            elif isinstance(item, ReadSizes):
                self._read(item.source, item.symbols, run)
            elif isinstance(item, ReadCounts):
                self._read_counts(item, run)
            elif isinstance(item, Branch):
                run.adopt(item.outputs, self.execute(item.then if run.value(item.condition) else item.otherwise, run))
            elif isinstance(item, Repeat):
                self._repeat(item, run)
            else:
                self._host_step(item, run)
        return list(map(run.array, block.outputs))

    def _read(self, source: int, symbols: Sequence[Size], run: Run) -> list[int]:
        found: list[int] = self.to_host(run.array(source)).reshape(-1).tolist()
        if self.queue.flag[1]:  # Sizes that come from an overflow could be vast, or keep a loop from ending.
            raise Overflowed
        pairs = zip(symbols, found, strict=True)
        run.symbols.update((sizes.atom_of(s).args[0], value) for s, value in pairs if isinstance(s, Expr))
        return found

    def _read_counts(self, read: ReadCounts, run: Run) -> None:
        holds, *_ = self._read(read.source, (0, *read.symbols), run)
        plan, values = run.loaded.plan, Values(run.symbols)
        if not holds:
            raise Unmet(next(need for need in read.constraints if not values(need.condition)), values)
        for padded, trimmed in zip(read.padded, read.trimmed, strict=True):
            whole, shape = run.arrays.pop(padded), values.all(plan.buffers[trimmed].shape)
            if trimmed in plan.body.outputs:  # It is copied, since the caller may keep it, or have memory for no more.
                run.arrays[trimmed] = output = run.place_output(plan.body.outputs.index(trimmed), shape, whole.dtype)
                self.queue.copy(output.address, whole.address, output.nbytes)
            else:
                run.arrays[trimmed] = Array(whole.address, shape, whole.dtype, whole.owner)

    def _segment(self, segment: Segment, run: Run) -> None:
        plan, arrays = run.loaded.plan, run.arrays
        binding = self.bind(run.loaded, segment, run.symbols)
        addresses = [arrays[buffer].address for buffer in segment.reads]
        final = plan.body.outputs
        for buffer, shape in zip(segment.results, binding.result_shapes, strict=True):
            if buffer in final:
                arrays[buffer] = run.place_output(final.index(buffer), shape, plan.buffers[buffer].dtype)
            else:
                arrays[buffer] = self.temporary(shape, plan.buffers[buffer].dtype)
            addresses.append(arrays[buffer].address)
        binding.point_at(addresses)
        if self.step_runner:
            if binding.staging_copy:
                binding.staging_copy.run()
            self.step_runner(binding)
        else:
            binding.program.run()

    def _repeat(self, loop: Repeat, run: Run) -> None:
        carried = list(map(run.array, loop.initial))
        stacks = [_Stack(self, run.loaded.plan.buffers[buffer]) for buffer in loop.outputs[len(carried) :]]
        counter = sizes.atom_of(loop.counter).args[0]
        trips, limit, going = 0, run.value(loop.limit), run.value(loop.going_first)
        while going and trips < limit:
            run.symbols[counter] = trips
            run.adopt(loop.body.inputs, carried)
            results = self.execute(loop.body, run)
            for stack, row in zip(stacks, results[len(carried) :], strict=True):
                stack.append(row)
            carried, going, trips = results[: len(carried)], run.value(loop.going_next), trips + 1
        run.symbols[counter] = trips
        run.adopt(loop.outputs, [*carried, *(stack.finish(run) for stack in stacks)])

    def _host_step(self, step: HostStep, run: Run) -> None:
        function = run.loaded.host_function(step)
        arguments = [self.to_host(run.array(buffer)) for buffer in step.arguments]
        try:
            results = function(*arguments)
        except Error:
            raise
        except Exception as error:
            raise ModelError(f"node {step.nodes[-1]!r} failed on the host: {type(error).__name__}: {error}") from error
        described = [run.loaded.plan.buffers[buffer] for buffer in step.outputs]
        arrays = [self.to_device(value, d.dtype) for value, d in zip(results, described, strict=True)]
        # Only sizes that are the step's own may be taken from its results. The others are there to check them.
        given = (
            atom.args[0] for b in step.arguments for n in run.loaded.plan.buffers[b].shape for atom in sizes.free(n)
        )
        settled = {name: run.symbols[name] for name in (*run.loaded.plan.origins, *given) if name in run.symbols}
        run.adopt(step.outputs, arrays)
        run.symbols.update(settled)
        for array, d in zip(arrays, described, strict=True):
            if d.dtype is not OBJECT and array.shape != (expected := tuple(map(run.value, d.shape))):
                raise ModelError(
                    f"node {step.nodes[-1]!r} gave a result of shape {format_shape(array.shape)}, "
                    f"where {format_shape(expected)} was expected."
                )


class _Stack:
    """A loop's scan output. Each trip's row is copied in at once, so that the next trip reuses the row's memory."""

    def __init__(self, executor: Executor, described: Buffer) -> None:
        self._executor, self._described = executor, described
        self._rows, self._objects = 0, list[Any]()
        self._shape: tuple[int, ...] = ()

    def append(self, row: Array) -> None:
        if self._rows and row.shape != self._shape:
            raise ShapeError(
                f"a loop stacks {self._described.name!r}, whose shape must be the same on every trip, but it was "
                f"{format_shape(self._shape)} and then {format_shape(row.shape)}."
            )
        self._shape, queue, nbytes = row.shape, self._executor.queue, row.nbytes
        if row.dtype is OBJECT:
            self._objects.append(row.owner)
        else:
            if not self._rows or self._rows == self._array.shape[0]:
                grown = self._executor.temporary((2 * self._rows or 1, *row.shape), self._described.dtype)
                if self._rows:
                    queue.copy(grown.address, self._array.address, self._rows * nbytes)
                self._array: Array = grown
            queue.copy(self._array.address + self._rows * nbytes, row.address, nbytes)
        self._rows += 1

    def finish(self, run: Run) -> Array:
        if self._objects:
            return self._executor.to_device(np.stack(self._objects), OBJECT)
        if self._rows:
            return replace(self._array, shape=(self._rows, *self._shape))
        origins, extents = run.loaded.plan.origins, self._described.shape
        shape = tuple(run.value(n) if all(atom.args[0] in origins for atom in sizes.free(n)) else 0 for n in extents)
        return self._executor.temporary(shape, self._described.dtype)
