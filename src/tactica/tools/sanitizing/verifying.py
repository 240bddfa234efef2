"""Runs a model before and after, to see that it computes the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from tactica import api
from tactica.errors import Error
from tactica.onnx_model import graphs

from .. import comparing, samples
from ..sizing import typed


@dataclass
class Verification:
    runtime: str | None = None
    """What ran both models. None if nothing could run the original."""
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    """Of the inputs of each run."""
    largest_error: float = 0.0
    caveat: str | None = None


class Differs(Error):
    """The result does not compute what the original does."""


def _runner(model: onnx.ModelProto, ends: Mapping[Any, str], runtime: str) -> comparing.Runner:
    model = graphs.part(model, model.graph.node, list(ends.values()))
    if runtime != "tactica":
        return comparing.runner(model, runtime)
    engine = api.build(model, device="cpu", precision="fp32", effort=0)
    return lambda inputs: engine.run({spec.name: inputs[spec.name] for spec in engine.inputs})


def _ends(model: onnx.ModelProto) -> dict[Any, str]:
    """The outputs and the inputs of custom nodes, where no custom node comes before them. The keys outlast renaming."""
    custom, nodes = typed.is_unknown(model), graphs.in_order(model.graph.node, graphs.output_names(model))
    found: dict[Any, str] = {name: name for name in graphs.output_names(model)}
    for node in filter(custom, nodes):
        found.update({(node.name or tuple(node.output), at): name for at, name in enumerate(node.input)})
    lost = graphs.downstream(nodes, custom) | comparing.random_outputs(model) | {""}
    return {key: name for key, name in found.items() if name not in lost}


class Verifier:
    """It runs the original at once, so that it need not be kept."""

    def __init__(self, original: onnx.ModelProto, calls: Sequence[Mapping[str, Any]], has_given: bool) -> None:
        """`has_given` says that the first call holds the user's inputs, which must then be among those compared."""
        self._has_given = has_given
        original = comparing.without_noise(original)
        self._ends, self._report = _ends(original), Verification()
        self._runs: list[tuple[Mapping[str, Any], dict[str, Any]]] = []
        if skipped := [name for name in graphs.output_names(original) if name not in self._ends]:
            self._report.caveat = f"{', '.join(map(repr, skipped))} could not be compared, being custom or random"
        refusal = "no inputs were found that suit it; give some" if self._ends else self._report.caveat
        for runtime in ("onnxruntime", "tactica")[not comparing.has_onnxruntime() :] if self._ends and calls else ():
            try:
                self._runs = list(self._results(_runner(original, self._ends, runtime), calls))
            except Error as error:
                failure = comparing.first_line(error)
                refusal = f"the original does not run, perhaps for want of real inputs: {failure}"
            else:
                self._report.runtime = runtime
                return
        if has_given and self._ends and calls:
            raise Error(f"the result cannot be checked on the given inputs, so nothing is written: {failure}.")
        self._report.caveat = refusal

    def _results(self, run: comparing.Runner, calls: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        """For each call that runs. One must, and so must the user's."""
        errors = []
        for inputs in calls:
            try:
                yield inputs, run(inputs)
            except Error as error:
                if self._has_given and inputs is calls[0]:
                    raise
                errors.append(error)
        if len(errors) == len(calls):
            raise errors[0]

    def verify(self, result: onnx.ModelProto, tolerance: float) -> Verification:
        report = Verification(self._report.runtime, caveat=self._report.caveat)
        result = comparing.without_noise(result)
        ends = {key: name for key, name in _ends(result).items() if key in self._ends}
        if report.runtime is None or not ends:
            return Verification(caveat=report.caveat)
        try:
            run = _runner(result, ends, report.runtime)
            outputs = [run(inputs) for inputs, _ in self._runs]
        except Error as error:
            raise Differs(comparing.first_line(error)) from None
        for got, (inputs, wanted) in zip(outputs, self._runs, strict=True):
            for key, name in ends.items():
                found = comparing.difference(name, got[name], wanted[self._ends[key]], tolerance)
                if not found.agrees:
                    raise Differs(f"for {name!r}, {found.detail}")
                report.largest_error = max(report.largest_error, found.error or 0)
            report.shapes.append(samples.call_of(inputs).shapes)
        return report
