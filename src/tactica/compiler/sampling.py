"""Runs sample inputs in float32, to find the tensors that float16 could not hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tactica.errors import Error, ShapeError
from tactica.ir.dtypes import F16, F32
from tactica.passes.magnitudes import finite_peak
from tactica.plan.plan import Plan
from tactica.report import Progress, counter
from tactica.runtime.binding import Binding
from tactica.runtime.context import Context, session_of
from tactica.runtime.device import Array
from tactica.runtime.session import Session

HEADROOM = 4
"""Other inputs may go this many times further than the samples did."""


def listed(sample_inputs: Any) -> list[Mapping[str, Any]]:
    samples = [sample_inputs] if isinstance(sample_inputs, Mapping) else sample_inputs
    found = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, (str, bytes)) else []
    if not found or not all(isinstance(sample, Mapping) for sample in found):
        raise Error("`sample_inputs` is a dict from input name to array, or a list of at least one such dict.")
    return found


@dataclass
class Overflows:
    peaks: dict[tuple[str, tuple[str, ...]], float] = field(default_factory=dict)
    """By a tensor's name, which is empty for one inside a node, and the nodes that made it."""

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(sorted({name for name, _ in self.peaks} - {""}))

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(sorted({node for _, nodes in self.peaks for node in nodes}))

    def lines(self) -> list[str]:
        def what(name: str, nodes: tuple[str, ...]) -> str:
            made = f" of node {nodes[0]!r}" if nodes else ""
            return f"tensor {name!r}{made}" if name else f"a tensor{made}"

        return [f"{what(*key)} reaches {peak:.3g} on the sample inputs" for key, peak in self.peaks.items()]


class _Watcher:
    """Takes a segment's steps one at a time, and looks at each float32 tensor before its memory is used again."""

    def __init__(self, session: Session) -> None:
        self._session, self.found = session, Overflows()
        self._makers: dict[Plan, dict[int, tuple[str, ...]]] = {}
        self._constants: set[tuple[Plan, int]] = set()

    def __call__(self, binding: Binding) -> None:
        loaded = self._session.loaded
        assert loaded is not None
        plan, seen = loaded.plan, set[int]()
        if plan not in self._makers:
            steps = (step for segment in plan.segments() for step in (*segment.shape_steps, *segment.steps))
            self._makers[plan] = {step.buffers[0]: step.nodes for step in steps}
        for bound in binding.steps:
            for launch in bound.launches:
                launch.run()
            for slot, number in enumerate(bound.step.buffers):
                buffer = plan.buffers[number]
                if buffer.dtype is F32 and (slot == 0 or not (number in seen or (plan, number) in self._constants)):
                    array = Array(binding.address(bound, slot), binding.values.all(buffer.shape), F32, None)
                    self._note(buffer.name, self._makers[plan].get(number, ()), self._session.executor.to_host(array))
                seen.add(number)
                if number in loaded.constants:
                    self._constants.add((plan, number))

    def _note(self, name: str, nodes: tuple[str, ...], values: np.ndarray[Any, Any]) -> None:
        peak = finite_peak(values)
        if peak > self.found.peaks.get((name, nodes), F16.largest / HEADROOM):
            self.found.peaks[name, nodes] = peak


def find_overflows(context: Context, samples: list[Mapping[str, Any]], progress: Progress | None) -> Overflows:
    """The context's engine must be unfused, so that every tensor is stored."""
    session = session_of(context)
    watcher, advance = _Watcher(session), counter(progress, "Running the sample inputs", len(samples))
    for position, sample in enumerate(samples):
        try:
            session.run_steps(sample, watcher)
        except ShapeError as error:
            raise ShapeError(f"sample {position} of `sample_inputs` cannot be run: {error}") from None
        advance()
    return watcher.found
