"""The way through a run. It is what stands behind a `Context`, and what the package's other layers use."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tactica.errors import DeviceError, Error, ShapeError, log
from tactica.ir.interface import Example

from . import profiles, tensors
from .binding import Binding
from .device import Array, Memory
from .dlpack import DeviceArray
from .executor import Executor, Run
from .faults import Faults, Overflowed, is_faint
from .interop import Interop
from .launch_cache import DirectCall, LaunchCache
from .loading import Loaded
from .memory import Results
from .plans import PlanSet, symbols_of
from .state import StateMemory
from .transfers import Inputs, Outputs

_MAX_SELECTIONS = 4096


class Session:
    """The memory, bindings and stream order of one caller's runs."""

    def __init__(self, plans: PlanSet, pooled: bool = False) -> None:
        """A `pooled` one serves any thread, and is synchronized after each call.

        So it waits for PyTorch's current stream rather than move to it, and its results have no faults left to raise.
        """
        self.plans, self.executor, self.lock = plans, Executor(plans.device), threading.Lock()
        self.loaded: Loaded | None = None
        """The plan of the latest run."""
        self._queue = self.executor.queue
        self._faults = Faults(self._queue.flag)
        self._flag = self._faults.flag
        self._unchecked = False
        """Whether a run was enqueued since the last wait."""
        self._version, self._overflows = plans.version, 0
        """The plans' version and the count of overflows when the session last dropped its bindings."""
        if not pooled and not plans.device.shares_host_memory:
            self._queue.fence.check = self._faults.check
        self._signature = tensors.Signature(plans.inputs, plans.outputs)
        self._interop = Interop(plans.device, self._queue, follows_pytorch=not pooled)
        self._inputs = Inputs(self.executor, self._interop)
        self._results = Results(plans.device, 2 * len(plans.outputs))
        self._selections: dict[Any, tuple[Loaded, dict[str, int]]] = {}
        """The plan and the symbols for each set of input shapes and values."""
        self._direct = LaunchCache()
        self.state = StateMemory(plans.state, self.executor, self._faults) if plans.state else None

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        stream: int | None = None,
        wait: bool = False,
    ) -> dict[str, Any]:
        """See `Context.run`. Each line here and in `_launch` is a few percent of a repeated call's time on the host."""
        with self.lock:
            if self._flag[0] or self._version != self.plans.version or self._faults.overflows:
                wait |= self._catch_up()
            given, interop, queue = self._signature.ordered(inputs, outputs), self._interop, self._queue
            stream = interop.begin(stream, given)
            facts, addresses = interop.read_all(given) if self._direct else ((), ())
            direct = self._direct.get(facts)
            if stream is None and (direct or any(map(tensors.is_on_gpu, given))):
                stream = 0
            queue.begin(stream)
            try:
                results = self._launch(direct, addresses, outputs, stream or 0) if direct else None
                if results is None:
                    with self.plans.device.current():
                        results = self._execute(given, outputs or {}, stream or 0, wait and not queue.capturing)
                elif wait and not queue.capturing:
                    with self.plans.device.current():
                        self._wait(in_call=True)
                else:
                    self._unchecked = True
                if interop.has_met_own and outputs and (stream or interop.foreign):
                    interop.wrote(outputs.values())
                return results
            except Overflowed:
                version, kept = self._version, self.state.on_host() if self.state else {}
            finally:
                try:
                    if interop.foreign:
                        interop.end()
                finally:
                    queue.end()
        return self._after_overflow(version, {**inputs, **kept}).run(inputs, outputs, stream, wait=True)

    def _after_overflow(self, version: int, inputs: Mapping[str, Any]) -> Session:
        """The session on which to repeat the call."""
        try:
            plans = self.plans.after_overflow(version, inputs)
        except DeviceError as error:
            raise DeviceError(f"these inputs overflow or are not finite, and the rebuild failed: {error}") from None
        if self.state and plans is not self.plans:
            raise Error("this call meets an infinity or NaN, which a float16 engine with state cannot take. Check it.")
        if self.state and self._faults.has_spoiled_state and not self.state.is_empty:
            raise Error(
                "float16 overflowed, and the call has overwritten the state. The engine is now rebuilt wider: "
                "call reset(), and start again."
            )
        return self if plans is self.plans else Session(plans, pooled=True)

    def _catch_up(self) -> bool:
        """Raise what earlier runs left, and drop what is stale. Says whether an overflow has yet to be mended."""
        faults, version = self._faults, self.plans.version
        if self._flag[0] or self._version != version or self._overflows != faults.overflows:
            self._wait(in_call=False)
            self._selections.clear()
            self._direct.clear()
            self.executor.forget()  # What was computed once for a shape may be what overflowed.
            if self._version != version or not faults.was_late:
                faults.overflows, faults.was_late = 0, False
            self._version, self._overflows = version, faults.overflows
        return faults.was_late

    def _wait(self, in_call: bool) -> None:
        self._queue.synchronize()
        self._check(in_call)

    def _check(self, in_call: bool) -> None:
        """An overflow can be mended only if no run but the present call's could have caused it."""
        repeatable, self._unchecked = in_call and not self._unchecked, False
        self._faults.check(repeatable)

    def run_steps(self, inputs: Mapping[str, Any], runner: Callable[[Binding], None]) -> None:
        """Make a run in which `runner` launches each segment's steps, so that it can time or look at each."""
        self.executor.step_runner = runner
        try:
            self.run(inputs)
        finally:
            self.executor.step_runner = None
        self.synchronize()

    def synchronize(self) -> None:
        with self.lock:
            self._wait(in_call=False)

    def raise_faults(self) -> None:
        """Like `synchronize`, but waits only if a run that has ended reported something."""
        if self._flag[0]:
            self.synchronize()

    def reset(self) -> None:
        if self.state:
            with self.lock:
                self.state.reset()

    def stream_for(self, given: Iterable[Any]) -> int:
        """The stream that a run with these tensors, and others on the device, would take."""
        with self.lock:
            return self._interop.begin(None, given) or 0

    def lend(self, memory: Memory) -> None:
        """Use the caller's memory as the arena, for as long as it is large enough."""
        with self.lock:
            self.executor.lend(memory)

    def weights_changed(self) -> None:
        """Drop or redo all that was made from the old weights. The caller holds the lock, and no run is in flight."""
        self._selections.clear()
        self._direct.clear()
        self.executor.weights_changed()

    def _launch(
        self, call: DirectCall, addresses: tuple[int, ...], buffers: Mapping[str, Any] | None, stream: int
    ) -> dict[str, Any] | None:
        """Enqueue a call that has passed the checks before. None if it needs a copy after all."""
        executor = self.executor
        if executor.step_runner or not (addresses in call.accepted or call.accept(addresses)):
            return None
        binding = executor.bound(call.binding) or executor.bind(call.loaded, call.segment, call.symbols)
        if call.loaded is not self.loaded:
            self.loaded, self._faults.plan = call.loaded, call.loaded.plan
        results = {}
        if buffers:
            for name in self._signature.output_names:
                results[name] = buffers[name]
        elif self._queue.capturing:
            return None
        for name, shape, dtype, nbytes in call.to_allocate:
            memory = self._results.allocate(nbytes, stream)
            addresses += (memory.address,)
            array = Array(memory.address, shape, dtype, memory)
            results[name] = DeviceArray(array, executor.device, stream, self._queue.fence)
        if self._interop.foreign:
            self._interop.wait()
        binding.point_at(addresses if call.order is None else [addresses[at] for at in call.order])
        binding.program.run()
        return results

    def _execute(self, given: tuple[Any, ...], buffers: Mapping[str, Any], stream: int, wait: bool) -> dict[str, Any]:
        """Check a call's tensors, copy those that kernels cannot use where they lie, and walk its plan."""
        plans, interop = self.plans, self._interop
        borrowed = [self._inputs.borrow(value, spec) for value, spec in zip(given, plans.inputs, strict=False)]
        on_device = not all(array.on_host for array in borrowed)
        outputs = Outputs(self.executor, interop, self._results if on_device else None, plans.outputs, buffers, stream)
        interop.wait()
        try:
            run, results = self._walk(borrowed, outputs)
            if buffers and (wait or outputs.waits) and not self._queue.capturing:
                self._wait(in_call=True)  # A buffer may be an input's memory, which a repeat must find as it was.
            delivered = outputs.deliver(results)
        except BaseException as error:
            self._after_failure(error)
            raise
        if outputs.waited:
            if not on_device and not buffers:
                self._queue.note_idle()
            self._check(in_call=True)
        elif wait:
            self._wait(in_call=True)
        else:
            self._unchecked = True
        if self.state:
            self.state.commit(run.loaded.plan, run.symbols)
        elif on_device and not outputs.waited and not plans.valued and not self.executor.step_runner:
            facts, addresses = interop.read_all(given)
            if facts:
                self._direct.note(facts, addresses, run)
        return delivered

    def _walk(self, borrowed: list[Array], outputs: Outputs) -> tuple[Run, list[Array]]:
        plans, valued = self.plans, self.plans.valued
        named = {spec.name: array for spec, array in zip(plans.inputs, borrowed, strict=True)}
        values = _InputValues(named, self._inputs.values_of)
        call = Example({name: array.shape for name, array in named.items()}, values)
        if state := self.state:
            if reason := profiles.misfit(plans.inputs, call):
                raise ShapeError(reason)
            state.begin(call.shapes, values)
        key = (*call.shapes.values(), *(values[plans.inputs[at].name] for at in valued), state and state.is_empty)
        first, known = self._selections.get(key, (None, {}))

        def attempt(loaded: Loaded) -> tuple[Run, list[Array]]:
            self.loaded, self._faults.plan, body = loaded, loaded.plan, loaded.plan.body
            narrowed = (borrowed[at] for at in loaded.plan.narrowed)
            if loaded.overflowed or any(array.on_host and is_faint(array.owner) for array in narrowed):
                raise Overflowed
            symbols = known if loaded is first else symbols_of(loaded.plan, call)
            arrays = [self._inputs.place(x, name, at in plans.valued) for at, (name, x) in enumerate(named.items())]
            outputs.avoid(arrays)
            run = Run(loaded, dict(symbols), dict(zip(body.inputs, arrays, strict=True)), outputs.place)
            if state:
                run.arrays.update(state.arrays(loaded.plan))
            results = self.executor.execute(body, run)
            # A new plan may need the values of more inputs than this key holds.
            if loaded is not first and plans.valued == valued:
                if len(self._selections) >= _MAX_SELECTIONS:
                    self._selections.clear()
                self._selections[key] = loaded, symbols
            return run, results

        return plans.select(call, attempt, first)

    def _after_failure(self, error: BaseException) -> None:
        """Leave no work in flight, and no fault for the next run to be blamed for. A fault is the likelier cause."""
        if self._queue.capturing:
            return
        try:
            self._queue.synchronize()
        except Error:
            return
        try:
            self._check(in_call=isinstance(error, Exception))
        except Error as fault:
            if isinstance(error, Exception):
                raise fault from error
            log.warning("Before the interrupt, %s", fault)


class _InputValues(dict[str, tuple[int, ...]]):
    """The values of inputs, each read when it is first asked for."""

    def __init__(self, arrays: dict[str, Array], read: Callable[[Array], tuple[int, ...]]) -> None:
        self._arrays, self._read = arrays, read

    def __missing__(self, name: str) -> tuple[int, ...]:
        return self.setdefault(name, self._read(self._arrays[name]))
