"""Runs real inputs in float32, to find the tensors that float16 could not hold."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tactica.errors import Error, ShapeError
from tactica.passes.magnitudes import NEAR_LIMIT, finite_peak
from tactica.plan.plan import Plan
from tactica.report import Progress, counter
from tactica.runtime.binding import Binding
from tactica.runtime.device import Array
from tactica.runtime.faults import is_faint
from tactica.runtime.session import Session

from .options import Options

_MASK = 1e30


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
    nonfinite_input: bool = False
    nonfinite: bool = False
    """Whether any tensor at all holds an infinity or NaN."""

    def added_to(self, options: Options) -> Options:
        tensors = {*options.large_tensors, *(name for name, _ in self.peaks if name)}
        nodes = {*options.large_nodes, *(node for _, nodes in self.peaks for node in nodes)}
        return replace(options, large_tensors=tuple(sorted(tensors)), large_nodes=tuple(sorted(nodes)))

    def lines(self, where: str, narrow: Container[str] = ()) -> list[str]:
        """The report's lines. The `narrow` tensors come first, and masks last, since they are wide anyway."""

        def what(name: str, nodes: tuple[str, ...]) -> str:
            made = f" of node {nodes[0]!r}" if nodes else ""
            return f"tensor {name!r}{made}" if name else f"a tensor{made}"

        ordered = sorted(self.peaks.items(), key=lambda item: (item[0][0] not in narrow, item[1] > _MASK))
        return [f"{what(*key)} reaches {'only ' * (peak < 1)}{peak:.3g} {where}" for key, peak in ordered]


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
                if buffer.dtype.is_float and (slot == 0 or not (number in seen or (plan, number) in self._constants)):
                    array = Array(binding.address(bound, slot), binding.values.all(buffer.shape), buffer.dtype, None)
                    values = self._session.executor.to_host(array)
                    self.note(buffer.name, self._makers[plan].get(number, ()), values, number in loaded.constants)
                    if not np.isfinite(values).all():
                        self.found.nonfinite = True
                        self.found.nonfinite_input |= number in plan.body.inputs
                seen.add(number)
                if number in loaded.constants:
                    self._constants.add((plan, number))

    def note(self, name: str, nodes: tuple[str, ...], values: np.ndarray, is_constant: bool = False) -> None:
        peak, peaks = finite_peak(values), self.found.peaks
        if peak > max(peaks.get((name, nodes), 0), NEAR_LIMIT):
            peaks[name, nodes] = peak
        elif not is_constant and is_faint(values):  # The passes have already looked at the weights.
            peaks.setdefault((name, nodes), peak)


def find_overflows(session: Session, samples: list[Mapping[str, Any]], progress: Progress | None) -> Overflows:
    """The session's plans must be unfused, so that every tensor is stored."""
    watcher, advance = _Watcher(session), counter(progress, "Running the sample inputs", len(samples))
    for position, sample in enumerate(samples):
        try:
            session.run_steps(sample, watcher)
        except ShapeError as error:
            raise ShapeError(f"sample {position} of `sample_inputs` cannot be run: {error}") from None
        for name, values in sample.items():  # No step of this run may have read it.
            if isinstance(values, np.ndarray) and values.dtype == np.float32:
                watcher.note(name, (), values)
        advance()
    return watcher.found
