"""Runs an engine on the caller's tensors."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tactica.ir.dtypes import OBJECT, from_numpy

from .binding import Binding
from .dlpack import uploaded
from .generation import Choosers, Generator, Sampling
from .session import Session

_PROFILE_REPEATS = 10


@dataclass(frozen=True)
class StepTime:
    name: str
    """The model's own name for its main node."""
    tactic: str
    milliseconds: float
    kind: str
    nodes: tuple[str, ...]
    flops: int
    traffic: int
    """The bytes that it must move at the least."""


class Context:
    """The memory, CUDA graphs and state for running an engine. Use one for each thread, stream or sequence."""

    def __init__(self, session: Session, choosers: Choosers) -> None:
        self._choosers = choosers
        self._session, self._device, self._queue = session, session.plans.device, session.executor.queue

    @property
    def memory(self) -> int:
        """The bytes of device memory that it holds, without the engine's weights."""
        return self._session.executor.nbytes + (self._session.state.nbytes if self._session.state else 0)

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> dict[str, Any]:
        """Enqueue one run and give its outputs by name. It waits only for results that go to the host.

        Outputs are NumPy arrays if every input is on the host, and stay on the device otherwise. `outputs` may
        give the buffer for any of them, which may be an input's own memory.

        `stream` is the handle of a CUDA stream. Without it, PyTorch's tensors run on its current stream, and any
        others on the default one.
        """
        return self._session.run(inputs, outputs, stream)

    def reset(self) -> None:
        """Empty the state, so that the next call starts a new sequence, at any batch size."""
        self._session.reset()

    def generate(
        self,
        ids: Any,
        max_new_tokens: int,
        *,
        attention_mask: Any = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Iterator[Any]:
        """Reset the state, and give the tokens that follow a prompt as they come.

        ids             a list of token ids, for which it gives ints. For a batch, a list of such lists, which may
                        differ in length. It then gives an array at each step, in which a row that has stopped repeats.
        attention_mask  0 where `ids` holds padding
        temperature     0 takes the likeliest token. Above 0 it samples, among the `top_k` likeliest, and of those
                        among the fewest that together reach the probability `top_p`.
        stop            the tokens that end a row. They are given too.
        inputs          the model's other inputs, such as an encoder's result
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        return self._generator.generate(
            ids, max_new_tokens, attention_mask, sampling, () if stop is None else stop, inputs or {}
        )

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._session, self._choosers)

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met a bad index or count, or overflowed float16."""
        self._session.synchronize()

    def elapsed(self, work: Callable[[], object]) -> float:
        """The milliseconds that the device takes for the runs that `work` makes on the stream of the last run."""
        return self._queue.elapsed(work)

    def to_device(self, array: np.ndarray) -> Any:
        """A copy of an array in the device's memory."""
        dtype = from_numpy(array.dtype)
        if self._device.shares_host_memory or dtype is None or dtype is OBJECT:
            return array.copy()
        return uploaded(array, dtype, self._device)

    def profile(self, inputs: Mapping[str, Any]) -> list[StepTime]:
        """Time each step on its own, in the order in which they run. The state is left as it was."""
        times: list[StepTime] = []
        queue = self._queue

        def step_by_step(binding: Binding) -> None:
            for bound in binding.steps:
                step, repeats = bound.step, 1 if bound.step.kind in ("scatter", "plugin") else _PROFILE_REPEATS
                program = queue.program(bound.launches * (1 if self._device.shares_host_memory else repeats))
                samples = [queue.elapsed(program.run) for _ in range(1 if repeats == 1 else 5)]
                each = statistics.median(samples[-3:]) * len(bound.launches) / max(len(program.launches), 1)
                work = binding.values.all((step.flops, step.traffic))
                times.append(StepTime(step.name, bound.tactic.name, each, step.kind, step.nodes, *work))

        preserved = self._session.state.preserved if self._session.state else contextlib.nullcontext
        with preserved():
            self.run(inputs)
        with preserved():
            self._session.run_steps(inputs, step_by_step)
        return times


def session_of(context: Context) -> Session:
    """The inner interface of a context, for the package's other layers."""
    return context._session
