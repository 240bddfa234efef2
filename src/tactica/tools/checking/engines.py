"""Holds a built engine against its own model in fp32, or against saved outputs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tactica import api
from tactica.compiler.job import Job
from tactica.compiler.options import Options
from tactica.compiler.pins import with_callers
from tactica.compiler.refit import recipe_of
from tactica.engine import Engine, plans_of, present_options
from tactica.errors import Error, listed
from tactica.ir import dtypes
from tactica.ir.interface import check_names
from tactica.onnx_model import graphs
from tactica.onnx_model.graphs import TensorInfo
from tactica.onnx_model.reader import Recipe
from tactica.plugins import registry
from tactica.report import Progress
from tactica.runtime import engine_file
from tactica.runtime.device import Device
from tactica.runtime.discovery import device_for

from .. import comparing, samples
from . import pinning
from .narrowing import Departure
from .results import SIMULATED_CARD, Check, Run
from .trials import Outcome, quiet

_MOST_KEPT = 4
"""A cure is sought for this many of the calls that depart."""


class _Call(NamedTuple):
    inputs: Mapping[str, Any]
    wanted: Mapping[str, Any]


@dataclass
class _Bench:
    recipe: Recipe
    options: Options
    device: Device
    tolerance: float

    def build(self, **changes: Any) -> Engine:
        with quiet():
            return Job(self.recipe, Engine).engine(replace(self.options, effort=0, **changes), self.device)

    def outcome(self, engine: Engine, call: _Call) -> Outcome:
        try:
            got = engine.run(call.inputs)
        except Error as error:
            return Outcome(failure=str(error))
        wanted = {name: _as_saved(value, got[name]) for name, value in call.wanted.items()}
        return Outcome(tuple(comparing.differences(self.recipe.model, got, wanted, self.tolerance)))

    def pinned(self, nodes: Sequence[str], calls: Sequence[_Call]) -> Outcome:
        """The first call's outcome that departs with these nodes in fp32."""
        engine = self.build(pins={**dict(self.options.pins), **dict.fromkeys(nodes, "fp32")})
        with quiet():
            return next((found for call in calls if (found := self.outcome(engine, call)).kind), Outcome())


def _as_saved(wanted: Any, got: Any) -> Any:
    """Outputs are often saved in a wider type or another byte order, and the type is not what is being tested."""
    if not (isinstance(wanted, np.ndarray) and isinstance(got, np.ndarray)) or wanted.dtype == got.dtype:
        return wanted
    saved, own = dtypes.from_numpy(wanted.dtype), dtypes.from_numpy(got.dtype)
    if saved is None or own is None or not (saved.is_float == own.is_float and saved.is_integer == own.is_integer):
        return wanted
    with np.errstate(over="ignore"):
        converted = wanted.astype(got.dtype)
    return converted if own.is_float or np.array_equal(converted, wanted) else wanted


def _card_for(contents: engine_file.Contents, options: Options) -> str | None:
    """The card to simulate where there is none. An engine for the CPU is run as it is, unless it asks for 16 bits."""
    cards = [target["architecture"] for target in contents.targets if target["architecture"].startswith("sm_")]
    asks = not {"fp16", "bf16"}.isdisjoint({options.precision, *dict(options.pins).values()})
    return cards[0] if cards else SIMULATED_CARD if asks else None


def _pinnable(engine: Engine, recipe: Recipe) -> dict[str, str]:
    """The operator of each node that has a part in some step, in the model's order."""
    steps = (step for loaded in plans_of(engine) for step in loaded.plan.steps())
    working = {scope for step in steps for node in step.nodes for scope in with_callers(node)}
    nodes = (node for node in graphs.walk(graphs.in_order(recipe.model.graph.node)) if not graphs.subgraphs(node))
    return {graphs.label(node): graphs.operator(node) for node in nodes if graphs.label(node) in working}


def _explain(report: Check, bench: _Bench, engine: Engine, calls: Sequence[_Call], progress: Progress | None) -> None:
    operators = _pinnable(engine, bench.recipe)
    nodes, outcomes = list(operators), dict[tuple[str, ...], Outcome]()

    def passes(pinned: Sequence[str]) -> bool:
        if (key := tuple(pinned)) not in outcomes:
            if progress:
                progress("Finding the nodes to pin", len(outcomes), max(len(outcomes) + 1, 2 * len(nodes).bit_length()))
            outcomes[key] = bench.pinned(pinned, calls)
        return outcomes[key].kind is None

    if passes([]):
        report.problems.append("An untuned build of the same model agrees, so the fault is in this engine's kernels.")
    elif not passes(nodes):
        report.problems.append("It departs with every node in fp32 too, so no narrow type is the cause.")
    else:
        first, cure = pinning.find_cure(nodes, passes)
        detail = outcomes[tuple(nodes[nodes.index(first) + 1 :])].detail
        report.departure = Departure(first, operators[first], f"with only the later nodes in fp32, {detail}")
        report.pins = dict.fromkeys(pinning.by_scope(cure, nodes), "fp32")
        if report.pins.keys() != set(cure) and not passes(list(report.pins)):  # A node's own pin outranks its scope's.
            report.pins = dict.fromkeys(cure, "fp32")


def _open(path: str | os.PathLike[str], device: str, simulate: str | None, report: Check) -> tuple[_Bench, Engine]:
    contents = engine_file.read(path)
    options, recipe, opened = api.options_of(contents), recipe_of(contents), device_for(device, simulate)
    registry.require(options.plugins, "to check the engine")
    if options.state:
        raise Error("an engine with state cannot be checked call by call. Check its model, with the same precision.")
    card = (simulate or options.simulate or _card_for(contents, options)) if opened.name == "cpu" else None
    steady = replace(recipe, model=comparing.comparable(recipe.model, report.notes))
    precisions = {options.precision, *dict(options.pins).values()}
    tolerance = max(comparing.default_tolerance(recipe.model, precision) for precision in precisions)
    bench = _Bench(steady, replace(options, simulate=card), opened, tolerance)
    report.device, report.simulated = opened.name, card
    if steady.model is recipe.model and (opened.name != "cpu" or card == options.simulate):
        return bench, api.load(path, opened.name)
    report.notes.append("The engine's model and settings were compiled again for this, so its own kernels did not run.")
    return bench, bench.build()


def _checked_outputs(saved: Mapping[str, Any], engine: Engine, made_up: set[str]) -> Mapping[str, Any]:
    names = [spec.name for spec in engine.outputs]
    if made_up:
        raise Error(f"expected outputs need the inputs that gave them. Input {min(made_up)!r} is missing.")
    if not saved or not saved.keys() <= set(names):
        given = listed(list(saved)) or "empty"
        raise Error(f"expected outputs need names among {listed(names)}. They are {given}.")
    return saved


def check_engine(
    path: str | os.PathLike[str],
    inputs: Iterable[Mapping[str, Any]],
    expected: Iterable[Mapping[str, Any]] | None,
    shapes: Mapping[str, tuple[int, ...]],
    device: str,
    simulate: str | None,
    tolerance: float | None,
    seed: int,
    progress: Progress | None,
) -> Check:
    report = Check()
    bench, engine = _open(path, device, simulate, report)
    report.tolerance = bench.tolerance = bench.tolerance if tolerance is None else tolerance
    report.reference = "its model in fp32" if expected is None else "the saved outputs"
    report.inputs = list(map(TensorInfo.of, engine.inputs))
    report.outputs = list(map(TensorInfo.of, engine.outputs))
    version = plans_of(engine).version
    exact = bench.build(precision="fp32", pins=(), ranges={}, simulate=None) if expected is None else None
    departing, made_up = list[_Call](), set[str]()
    for given, saved in itertools.zip_longest(inputs, expected or ()):
        if given is None or (saved is None and expected is not None):
            raise Error("there must be one set of expected outputs for each set of inputs.")
        check_names(given, engine.inputs, "a set of inputs")
        arrays = samples.complete_inputs(engine.inputs, engine.profiles, shapes, given, seed)
        made_up |= arrays.keys() - given.keys()
        with quiet():
            call = _Call(arrays, exact.run(arrays) if exact else _checked_outputs(saved or {}, engine, made_up))
        outcome = bench.outcome(engine, call)
        report.runs.append(Run(samples.call_of(arrays).shapes, not outcome.kind, outcome.outputs, outcome.failure))
        if outcome.kind and not departing:
            report.problems.append(f"The engine {'fails' if outcome.failure else 'departs'}: {outcome.detail}")
        if outcome.kind and len(departing) < _MOST_KEPT:
            departing.append(call)
    if made_up:
        report.notes.append(f"The values of {listed(sorted(made_up))} are random, and real ones may fare worse.")
    if plans_of(engine).version != version:
        report.notes.append(
            "Float16 overflowed, and the engine rebuilt itself wider. A call that does not wait would raise instead. "
            "To ship it wide enough, build it with these inputs as sample inputs."
        )
    if departing:
        bench.options = replace(present_options(engine), simulate=bench.options.simulate)
        _explain(report, bench, engine, departing, progress)
    elif not any(run.outputs for run in report.runs):
        report.problems.append("Nothing could be compared.")
    report.ok = not report.problems
    return report
