"""`check`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

import tactica
from tactica.compiler.options import Options
from tactica.errors import Error, ModelError, ShapeError
from tactica.importer.symbols import NeedsExample
from tactica.ir.interface import Example, Profile, TensorSpec, check_names
from tactica.ir.tensors import Tensor
from tactica.onnx_model import decoders, graphs, model_files, reader, signature, states
from tactica.onnx_model.graphs import TensorInfo
from tactica.onnx_model.profiles import ranges_of
from tactica.onnx_model.profiles import read as read_profile
from tactica.report import Progress
from tactica.runtime.discovery import device_for
from tactica.runtime.engine_file import is_meant_as_engine
from tactica.runtime.profiles import misfit

from .. import comparing, samples
from ..sizing.relations import Relations
from ..sizing.space import Space, example_of
from ..sizing.typed import is_plain
from . import profiles as profiling
from .engines import check_engine
from .narrowing import Narrowing
from .results import SIMULATED_CARD, Check, Reduced, Run
from .trials import Case, Trials

_RUN_ORDER = (1, 0, 2)
"""A profile's opt, and then its min and max."""


def _objection(model: onnx.ModelProto) -> Iterator[str]:
    try:
        if not model_files.is_too_large(model):
            onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError) as error:
        text = " ".join(str(error).split())[:300].rstrip(".")
        yield f"tactica takes it, but ONNX's checker does not, and other runtimes may not: {text}."


def _misleading(model: onnx.ModelProto, report: Check) -> Iterator[str]:
    declared = {value.name: graphs.declared_shape(value) for value in (*model.graph.input, *model.graph.output)}
    meanings: dict[str, tuple[str, int | str]] = {}
    clashes: dict[str, str] = {}
    for found in report.inputs:
        for name, size in zip(declared[found.name] or (), found.shape or (), strict=False):
            if isinstance(name, str) and name != "?":
                first, meant = meanings.setdefault(name, (found.name, size))
                if meant != size and str(meant) in str(size):
                    clashes.setdefault(name, f"{meant} in {first!r}, but {size} in {found.name!r}")
    for name, clash in clashes.items():
        yield f"The name {name!r} stands for {clash}. TensorRT would take them as equal; `tactica sanitize` renames it."
    for found in report.outputs:
        recorded, shape = declared[found.name], found.shape
        if recorded is None or shape is None:
            continue
        pairs = zip(recorded, shape, strict=False)
        if len(recorded) != len(shape) or any(isinstance(a, int) and b not in (a, "?") for a, b in pairs):
            stale = TensorInfo(found.name, found.dtype, recorded).form
            yield f"The file records output {found.name!r} as {stale}, which is wrong. `tactica sanitize` repairs it."


def _describe(report: Check, model: onnx.ModelProto, space: Space, relations: Relations) -> None:
    def info(value: onnx.ValueInfoProto, tensor: Tensor) -> TensorInfo:
        if not is_plain(tensor):
            return TensorInfo.declared(value)
        return TensorInfo(value.name, tensor.dtype.name, relations.formulas.shape(tensor.shape))

    graph = space.imported.graph
    report.inputs = list(map(info, graphs.real_inputs(model.graph), graph.inputs))
    report.outputs = list(map(info, model.graph.output, graph.outputs))
    report.relations = relations.all()
    report.notes += [*_objection(model), *_misleading(model, report)]
    if decoders.cache_pairs(model.graph):
        report.notes.append("It has a KV cache. Built with --state auto, it keeps that itself, and needs no profile.")
    if space.caveat:
        report.notes.append(f"The shapes shown may hold only for some inputs, because {space.caveat}.")
    if valued := list(dict.fromkeys(origin.input for origin in space.origins.values() if origin.is_value)):
        report.notes.append(f"The values of {', '.join(map(repr, valued))} decide shapes or branches.")


def _test_shapes(report: Check, relations: Relations, listed: Sequence[Profile], given: Example) -> None:
    report.profiles = list(profiling.verdicts(relations, listed))
    if given.shapes:
        report.profiles.append(profiling.verdict(relations, 0, "given", given))
    for found in (found for found in report.profiles if not found.ok):
        which = f" of profile {found.profile}" if len(listed) > 1 and found.point != "given" else ""
        report.problems.append(f"The {found.point} shapes{which} do not suit the model: {found.objection}")
    if not listed or report.problems:
        report.proposed_profile = profiling.proposal(relations.space)
    if not report.profiles and relations.space.near({}) is None:
        report.notes.append("No sizes were found that suit the model. Give some, to see what stands against them.")


def _calls(
    space: Space | None, specs: Sequence[TensorSpec], given: Example, listed: Sequence[Profile]
) -> Iterator[Any]:
    """Each call to try, with the profile to build for."""
    for profile in listed or [Profile()]:
        points = [given] if given.shapes else [profiling.at_point(profile, at) for at in _RUN_ORDER]
        if space is None:
            whole = (example_of(specs, point.shapes) for point in points)
            yield from ((Example(call.shapes, {}), profile) for call in whole)
            continue
        dims = [{}] if given.shapes else [profiling.dims_at(profile, at) for at in _RUN_ORDER]
        yield from ((profiling.completed(space, *point)[1], profile) for point in zip(points, dims, strict=True))
        ragged = None if given.shapes or profile.shapes else space.scaled(2, 0.3, 5)
        if ragged and samples.holds(profile, (call := space.call_at(ragged)).shapes):
            yield call, profile


def _holding(listed: Sequence[Profile], given: Example) -> Sequence[Profile]:
    """The one profile that given inputs would run under."""
    if found := [profile for profile in listed if samples.holds(profile, given.shapes)]:
        return found[:1]
    raise ShapeError("the inputs' shapes lie outside the profile. Widen it, or give other inputs.")


def _run(report: Check, trials: Trials, cases: Iterator[Case], reduce: bool, progress: Progress | None) -> None:
    for case in cases:
        try:
            outcome = trials.whole(case)
        except comparing.Refused as refusal:
            advice = "If random inputs do not suit the model, give real ones."
            report.problems = report.problems or [f"Nothing could be compared, since {refusal}. {advice}"]
            break
        report.runs.append(Run(samples.call_of(case.inputs).shapes, not outcome.kind, outcome.outputs, outcome.failure))
        if outcome.kind is None:
            continue
        report.problems.append(f"tactica {'fails' if outcome.failure else 'disagrees'}: {outcome.detail}")
        narrowing = Narrowing(trials, case, outcome, progress)
        report.departure = narrowing.first_departure()
        if reduce:
            narrowing.reduce()
            least = narrowing.case
            nodes = tuple(map(graphs.label, least.model.graph.node))
            report.reduced = Reduced(nodes, narrowing.outcome.detail, least.profile, least.model, least.inputs)
        break
    report.reference, report.tolerance = trials.references[0], trials.tolerance
    report.notes += trials.notes


def _references(name: str) -> list[str]:
    installed = list(comparing.REFERENCES if comparing.has_onnxruntime() else comparing.REFERENCES[1:])
    if name not in ("auto", *comparing.REFERENCES):
        raise Error(f"unknown reference {name!r}. Use auto, onnxruntime or onnx.")
    if name not in ("auto", *installed):
        raise Error("onnxruntime is not installed. Run `pip install onnxruntime`, or use the reference 'onnx'.")
    return installed if name == "auto" else [name]


def check(
    model: graphs.Source,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    *,
    value_ranges: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    expected: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    run: bool = False,
    reduce: bool = False,
    device: str = "auto",
    precision: str = "fp32",
    reference: str = "auto",
    tolerance: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    **options: Any,
) -> Check:
    """Validate a model, and say what it needs of its inputs. Only a file that cannot be read raises.

    Given an engine file, compare it on `inputs` with its own model in fp32, or with the `expected` outputs of each.
    If a narrow type makes it depart, the result has the `pins` that cure it.

    profiles, value_ranges  as for `tactica.build`. Each min, opt and max is tested; without any, one is proposed.
    shapes, inputs          one call to test, and to run: shapes for random inputs, and arrays, by name.
                            `inputs` may also be an iterable of such dicts, of which `run` tries each.
    run                     compare tactica's results with those of `reference`: "onnxruntime", "onnx" or "auto"
    reduce                  also give the smallest model that still shows a fault
    tolerance               the greatest relative L2 error of an output; by default it follows the precision
    options                 more keywords for `tactica.build`
    """
    tactica.load_plugins()
    if isinstance(model, (str, os.PathLike)) and is_meant_as_engine(model):
        simulate = options.pop("simulate", None)
        if profiles or value_ranges or reduce or options or (precision, reference) != ("fp32", "auto"):
            raise Error("an engine is checked as it was built. For other settings, give the model.")
        sets = [inputs or {}] if inputs is None or isinstance(inputs, Mapping) else inputs
        sized = {name: tuple(shape) for name, shape in (shapes or {}).items()}
        saved = [expected] if isinstance(expected, Mapping) else expected
        return check_engine(model, sets, saved, sized, device, simulate, tolerance, seed, progress)
    if expected is not None:
        raise Error("expected outputs are for checking an engine. Build one from the model first.")
    whole = model_files.load(model).model
    recipe, references = reader.read(whole), _references(reference)
    later = iter([inputs] if isinstance(inputs, Mapping) else inputs or ())
    inputs = dict(next(later, {}))
    Options((), precision, options.get("workspace"), options.get("effort"))  # It refuses bad ones.
    report = Check(
        inputs=list(map(TensorInfo.declared, graphs.real_inputs(whole.graph))),
        outputs=list(map(TensorInfo.declared, whole.graph.output)),
    )
    given = samples.call_of(inputs)
    given.shapes.update({name: tuple(shape) for name, shape in (shapes or {}).items() if name not in inputs})
    try:
        specs = signature.input_specs(recipe.model.graph)
        asked = [profiles] if isinstance(profiles, Mapping) else profiles or ([{}] if value_ranges else [])
        listed = [read_profile(recipe.model.graph, shapes, value_ranges) for shapes in asked]
        state, capacity = options.pop("state", None), options.pop("capacity", None)
        if state is not None:
            states.find(recipe.model.graph, state, capacity, ranges_of(listed[0]) if listed else {})
            report.notes.append("The state is tested as inputs and outputs, as the model has it.")
        check_names([*given.shapes, *inputs], specs, "the call")
        if reason := misfit([spec for spec in specs if spec.name in given.shapes], given):
            raise ShapeError(reason)
        first = given if given.shapes or not listed else profiling.at_point(listed[0], 1)
        example_of(specs, first.shapes)
        graphs.in_order(whole.graph.node, graphs.output_names(whole))
    except (ModelError, ShapeError) as error:
        report.problems.append(str(error))
        return report
    except NeedsExample as reason:
        report.problems += [f"It cannot be checked, since {reason}. Give that input's shape."]
        return report

    space = None
    try:
        space = Space(recipe, first.shapes, first.values)
    except ModelError as error:  # If a reference runs it all the same, the fault is tactica's, and can be reduced.
        report.problems.append(str(error))
    else:
        relations = Relations(space)
        _describe(report, whole, space, relations)
        _test_shapes(report, relations, listed, given)

    if (run or reduce) and all(found.ok for found in report.profiles):
        report.device = device_for(device, options.get("simulate")).name
        is_narrow = {precision, *dict(options.get("pins") or {}).values()} != {"fp32"}
        if report.device == "cpu" and is_narrow:  # The CPU alone would run float32, and say nothing of this precision.
            options.setdefault("simulate", SIMULATED_CARD)
        report.simulated = options.get("simulate")
        tolerance = comparing.default_tolerance(whole, precision) if tolerance is None else tolerance
        trials = Trials(references, tolerance, {"device": report.device, "precision": precision, **options})
        steady = comparing.comparable(whole, report.notes)

        def cases(arrays: Mapping[str, Any]) -> Iterator[Case]:
            own = samples.call_of(arrays)
            asked = Example(given.shapes | own.shapes, own.values)
            calls = list(_calls(space, specs, asked, _holding(listed, asked) if listed and asked.shapes else listed))
            for at, (call, profile) in enumerate(calls):
                if (call, profile) not in calls[:at]:
                    yield Case(steady, {**samples.inputs_for(recipe.model.graph, call, seed), **arrays}, profile)

        every = (case for arrays in itertools.chain([inputs], later) for case in cases(arrays))
        _run(report, trials, every, reduce, progress)
    report.ok = not report.problems
    return report
