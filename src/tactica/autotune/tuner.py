"""Has a child process try tactics, and starts another whenever one is lost."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes

from tactica.backends import specs
from tactica.backends.specs import LoopSpec, Slot, Store
from tactica.backends.worker import Worker, WorkerLost
from tactica.errors import DeviceError, log
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F16, F32, DType
from tactica.ir.scalars import Scalar
from tactica.plan.launches import Kernel
from tactica.runtime.device import Device, Unsupported
from tactica.runtime.files import cache_folder

from .timing_cache import locked
from .trials import PARTS, Outcome, Problem, SizedTactic, Trials

_DEFAULT_SECONDS = 20.0
_SETUP_SECONDS = 120.0
LENGTH = "length"


def is_quantized(store: Store) -> bool:
    """Whether it rounds floats to eight bits, where the least difference between two sound kernels can be a step."""
    return store.slot.dtype.bits == 8 and any(node.dtype.is_float for node in scalars.walk(store.value))


def _step(dtype: DType, value: Scalar) -> Scalar:
    """No less than the gap between a value and the next smaller one of its type."""
    if not dtype.is_float:
        return scalars.const(1, F32)
    facts = ml_dtypes.finfo(dtype.numpy)
    return scalars.maximum(abs(value) * float(facts.eps), float(facts.smallest_subnormal))


def comparison(dtype: DType, quantized: bool) -> LoopSpec:
    """A kernel of `Problem.comparisons`, for as many elements as the symbol LENGTH says."""
    length = sizes.symbol(LENGTH, 0, 2**40)
    half, part, turn = sizes.index("x0", 2), sizes.index("x1", PARTS), sizes.index("r0", sizes.ceildiv(length, PARTS))
    at = turn * PARTS + part
    got, wanted = (Slot(index, dtype, length).load(at, sizes.lt(at, length)) for index in (1, 2))
    agree = scalars.equal(got, wanted) | (scalars.is_nan(got) & scalars.is_nan(wanted))
    got, wanted = got.to(F32), wanted.to(F32)
    if quantized:
        agree |= abs(got - wanted) <= _step(dtype, scalars.maximum(abs(got), abs(wanted)))
    difference = got - wanted if dtype.is_float else scalars.const(float("inf"), F32)
    if dtype is F16:  # At the end of its range, one sound kernel rounds up to infinity and another down.
        difference = scalars.clamp(got, -F16.largest, F16.largest) - scalars.clamp(wanted, -F16.largest, F16.largest)
    error = scalars.select(agree, 0, difference)
    term = scalars.select(half, scalars.select(abs(wanted) < 1e15, wanted, 0), error)
    value = scalars.reduce("add", [turn], term * term)
    return LoopSpec((half, part), Store(Slot(0, F32, 2 * PARTS), half * PARTS + part, value))


def tolerance(spec: specs.Spec, tf32: bool) -> float:
    """How far two sound kernels may differ, given the narrowest type in which either may round."""
    names = {slot.dtype.name for slot in specs.slots_of(spec)}
    if "bfloat16" in names:
        return 6e-2
    return 1e-2 if "float16" in names or (tf32 and type(spec) not in (LoopSpec, specs.PrimitiveSpec)) else 5e-4


def _time_limit() -> float:
    with contextlib.suppress(ValueError, KeyError):
        if 0 < (seconds := float(os.environ["TACTICA_TACTIC_TIMEOUT"])) < 1e6:
            return seconds
    return _DEFAULT_SECONDS


@contextlib.contextmanager
def turn_on(device: Device) -> Iterator[None]:
    """Builds that share a cache take turns with a card, so that they do not spoil each other's times."""
    with contextlib.ExitStack() as stack:
        if not device.shares_host_memory:
            with contextlib.suppress(OSError):
                cache_folder().mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(locked(cache_folder() / f"gpu{device.ordinal}"))
        yield


class _InProcess(Trials):
    """Stands in for the child on a card that admits one process. There a tactic that crashes ends the build."""

    def ask(self, request: Any, seconds: float) -> Outcome:
        try:
            return self.answer(request)
        except (DeviceError, Unsupported) as error:
            raise WorkerLost(str(error)) from None

    def close(self) -> None:
        try:
            super().close()
        except DeviceError as error:
            raise DeviceError(
                f"a tactic crashed while it was timed: {error} The card is in exclusive-process mode, so that was in "
                "this process, which can use it no more. Build again with effort 0, or leave the tactic's family out "
                "with TACTICA_DISABLE, or set `nvidia-smi -c DEFAULT`."
            ) from None


class Tuner:
    """Its methods raise WorkerLost only where no tactic is to blame."""

    def __init__(self, device: Device, blobs: Mapping[str, bytes]) -> None:
        self._device, self._blobs = device, blobs
        self._worker: Worker | _InProcess | None = None
        self._sent: set[str] | None = None
        self._problem_set: Problem | None = None
        self._is_shut_out = False

    def start(self) -> None:
        """Let the child get ready while kernels compile."""
        self._worker = self._worker or (_InProcess() if self._is_shut_out else Worker("tactica.autotune.trials"))

    def open(self) -> None:
        self.start()
        if self._sent is None:
            self._sent = set()
            try:
                self._ask("open", (), _SETUP_SECONDS, self._device.name)
            except WorkerLost:
                # The child is tried first even so, since under MPS it does get in.
                if self._is_shut_out or not self._device.is_exclusive:
                    raise
                log.info("The card is in exclusive-process mode, so tactics are timed in this process.")
                self._is_shut_out = True
                self.open()

    def _ask(self, verb: str, tactics: tuple[SizedTactic, ...], seconds: float, *arguments: Any) -> Outcome:
        assert self._worker is not None and self._sent is not None
        needed = {one.code for tactic in tactics for one in tactic.launches if isinstance(one, Kernel)} - self._sent
        self._sent |= needed
        try:
            outcome: Outcome = self._worker.ask((verb, {key: self._blobs[key] for key in needed}, *arguments), seconds)
        except WorkerLost:
            self.close()
            raise
        return outcome

    def measure(self, problem: Problem, tactic: SizedTactic, timed: bool = True) -> Outcome:
        self.open()
        if self._problem_set is not problem:
            self._ask("set_problem", (problem.reference, *problem.comparisons), _SETUP_SECONDS, problem)
            self._problem_set = problem
        try:
            outcome = self._ask("measure", (tactic,), _time_limit(), tactic, timed)
        except WorkerLost as lost:
            return Outcome(fault=str(lost))
        if outcome.fault:
            self._problem_set = None  # It may have spoiled the data.
            if not outcome.is_harmless:
                self.close()
        return outcome

    def race(self, problems: list[Problem], sequences: list[list[SizedTactic]], guess: float) -> tuple[float, ...]:
        self.open()
        self._problem_set = None
        tactics = tuple(tactic for sequence in sequences for tactic in sequence)
        return self._ask("race", tactics, _time_limit(), problems, sequences, guess).times

    def close(self) -> None:
        worker, self._worker, self._sent, self._problem_set = self._worker, None, None, None
        if worker:
            worker.close()
