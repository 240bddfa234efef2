"""What an engine file holds. It is read without a device, and run only to time its steps."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tactica import api
from tactica.compiler.refit import recipe_of
from tactica.engine import Engine
from tactica.errors import Error
from tactica.importer.symbols import NeedsExample
from tactica.ir import sizes
from tactica.ir.interface import Example, Profile, TensorSpec
from tactica.ir.state import State
from tactica.ir.values import Values
from tactica.onnx_model import graphs, reader, signature
from tactica.onnx_model.graphs import TensorInfo
from tactica.plan import codec, plan
from tactica.plan.plan import PLAN_FORMAT, Plan, Tactic
from tactica.runtime import engine_file
from tactica.runtime.binding import Layout, Unmet
from tactica.runtime.discovery import driver_version, open_device

from .. import samples
from ..checking.profiles import at_point, completed, dims_at
from ..sizing.space import Space, point_of

_CONTRACTIONS = ("matmul", "conv", "attention")
_SHORT_TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}


@dataclass(frozen=True)
class Timed:
    tactic: str
    ms: float | None


@dataclass
class Step:
    name: str
    kind: str
    nodes: tuple[str, ...]
    """The model's nodes that are fused into it, the main one first."""
    when: str
    """"every run" or "once for each shape", and the branch or loop that it is in."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    after: list[int]
    """The steps whose results it reads, by position."""
    tactic: str = ""
    tuned_ms: float | None = None
    beaten: list[Timed] = field(default_factory=list)
    other_tactics: list[str] = field(default_factory=list)
    """The tactics that take over at other shapes."""
    precision: str = ""
    ms: float | None = None
    flops: int | None = None
    moved_bytes: int | None = None
    output_bytes: int | None = None
    scratch_bytes: int | None = None


@dataclass
class PlanView:
    profile: int
    shapes: dict[str, tuple[int, ...]]
    """The inputs' shapes that the figures are for: the profile's opt."""
    times_from: str | None
    ms: float | None
    """The sum over the steps, each timed alone."""
    weight_bytes: int
    arena_bytes: int
    steps_at_load: int
    steps: list[Step]
    results: dict[str, list[int]]
    """The steps that write each output, by position."""


@dataclass
class Target:
    architecture: str
    tuned_on: str | None
    libraries: list[str]
    plans: list[PlanView]


@dataclass
class EngineView:
    kind: str = field(default="engine", init=False)
    file_bytes: int
    precision: str
    tf32: bool
    workspace: int | None
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    profiles: list[Profile]
    state: dict[str, str]
    capacity: int | None
    targets: list[Target]
    operators: dict[str, str]
    """The operator of each of the model's nodes."""
    notes: list[str]


class _Walk:
    """Lists a plan's steps, with their sizes at one call."""

    def __init__(self, compiled: Plan, call: Example, tf32: bool) -> None:
        self._plan, self._call, self._tf32 = compiled, call, tf32
        self._values = Values(point_of(compiled.origins, call))
        self._writers: defaultdict[int, list[int]] = defaultdict(list)
        self._steps: list[Step] = []
        self._block(compiled.body, "")

    def view(self, profile: int) -> PlanView:
        compiled, steps = self._plan, self._steps
        times = [step.ms for step in steps if step.ms is not None and step.when.startswith("every run")]
        source, total = ("the tuner", sum(times)) if times else (None, None)
        memory = self._nbytes(compiled.setup.results) or 0, self._arena_bytes()
        results = {p.name: self._writers[b] for p, b in zip(compiled.outputs, compiled.body.outputs, strict=True)}
        return PlanView(profile, self._call.shapes, source, total, *memory, len(compiled.setup.steps), steps, results)

    def _nbytes(self, buffers: Sequence[int]) -> int | None:
        described = (self._plan.buffers[buffer] for buffer in buffers)
        return self._values.known(sizes.total(sizes.product(one.shape) * one.dtype.itemsize for one in described))

    def _arena_bytes(self) -> int:
        found = [0]
        for segment in self._plan.segments()[1:]:
            with contextlib.suppress(Unmet, KeyError):  # Its sizes are found at run time.
                found.append(Layout(self._plan, segment, self._values).arena_bytes)
        return max(found)

    def _info(self, number: int) -> TensorInfo:
        buffer = self._plan.buffers[number]
        shape = tuple("?" if (found := self._values.known(extent)) is None else found for extent in buffer.shape)
        return TensorInfo(buffer.name or buffer.weight or "", buffer.dtype.name, shape)

    def _add(self, kind: str, nodes: tuple[str, ...], when: str, read: Sequence[int], written: Sequence[int]) -> Step:
        after = sorted({writer for buffer in read for writer in self._writers[buffer]})
        for buffer in written:
            self._writers[buffer].append(len(self._steps))
        inputs, outputs = (list(map(self._info, buffers)) for buffers in (read, written))
        self._steps.append(Step(next(iter(nodes), kind), kind, nodes, when, inputs, outputs, after))
        self._steps[-1].output_bytes = self._nbytes(written)
        return self._steps[-1]

    def _precision(self, step: plan.Step) -> str:
        types = [self._plan.buffers[buffer].dtype for buffer in step.buffers]
        contracts = step.kind in _CONTRACTIONS
        numbers = (
            [t for t in types if t.is_float or (contracts and t.name == "int8")]
            if contracts or types[0].is_float
            else []
        )
        name = min(numbers or types[:1], key=lambda dtype: dtype.bits).name
        return "tf32" if contracts and self._tf32 and name == "float32" else _SHORT_TYPES.get(name, name)

    def _kernel(self, step: plan.Step, when: str) -> None:
        made = self._add(step.kind, step.nodes, when, step.buffers[step.written :], step.buffers[: step.written])
        taken: Tactic = next((c for c in step.tactics if 0 not in map(self._values.known, c.guard)), step.tactics[-1])
        times = [Timed(tactic, seconds and seconds * 1e3) for tactic, seconds in taken.timings]
        made.tactic, made.precision = taken.name, self._precision(step)
        made.ms = made.tuned_ms = next((one.ms for one in times if one.tactic == taken.name), None)
        made.beaten = [one for one in times if one.tactic != taken.name]
        made.other_tactics = list(dict.fromkeys(c.name for c in step.tactics if c.name != taken.name))
        made.flops, made.moved_bytes = self._values.known(step.flops), self._values.known(step.traffic)
        made.scratch_bytes = self._values.known(sizes.total(taken.scratch))

    def _pass_on(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._writers[target] += self._writers[source]

    def _block(self, block: plan.Block, where: str) -> None:
        for item in block.items:
            if isinstance(item, plan.Segment):
                for when, steps in (("once for each shape", item.shape_steps), ("every run", item.steps)):
                    for step in steps:
                        self._kernel(step, when + where)
            elif isinstance(item, plan.HostStep):
                made = self._add("host", item.nodes, "every run" + where, item.arguments, item.outputs)
                made.tactic = "Python on the host"
            elif isinstance(item, plan.ReadSizes):
                self._add("read", (), "every run" + where, [item.source], []).tactic = "the host waits for a size"
            elif isinstance(item, plan.ReadCounts):
                self._add("read", (), "every run" + where, [item.source], []).tactic = "the host waits for the counts"
                self._pass_on(item.padded, item.trimmed)
            elif isinstance(item, plan.Branch):
                for side, inner in (("then", item.then), ("else", item.otherwise)):
                    self._block(inner, f"{where}, in an If's {side} branch")
                    self._pass_on(inner.outputs, item.outputs)
            else:
                self._pass_on(item.initial, item.body.inputs)
                self._block(item.body, f"{where}, in a loop")
                self._pass_on(item.body.outputs, item.outputs)


def _calls(recipe: reader.Recipe, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Example]:
    """At each profile's opt, with what it leaves open chosen to suit the model."""
    for profile in profiles:
        given = at_point(profile, 1)
        fixed = {p.name: tuple(filter(None, p.shape)) for p in specs if p.shape is not None and None not in p.shape}
        call = Example({**fixed, **given.shapes}, given.values)
        few = any(spec.dtype.is_integer and math.prod(call.shapes.get(spec.name, ())) <= 8 for spec in specs)
        if len(call.shapes) < len(specs) or few:
            with contextlib.suppress(Error, NeedsExample):
                call = completed(Space(recipe, given.shapes, given.values), given, dims_at(profile, 1))[1]
        yield call


def _measure(engine: Engine, target: Target, inputs_for: Callable[[int], Mapping[str, Any]]) -> None:
    for view in target.plans:
        taken: defaultdict[Any, list[float]] = defaultdict(list)
        for timed in engine.context().profile(inputs_for(view.profile)):
            taken[timed.kind, timed.nodes].append(timed.milliseconds)
        steps = [step for step in view.steps if step.when.startswith("every run") and step.kind not in ("host", "read")]
        alike = Counter((step.kind, step.nodes) for step in steps)
        seen: Counter[Any] = Counter()
        for step in steps:
            key = step.kind, step.nodes
            own = taken[key][seen[key] :: alike[key]]  # In a loop, like steps take turns.
            step.ms = sum(own) if own else None
            seen[key] += 1
        view.times_from, view.ms = f"a run on {engine.device}", sum(step.ms or 0 for step in steps)


def _device_for(architecture: str, device: str) -> str | None:
    """The device to try a target on, if there is one of its kind."""
    if not architecture.startswith("sm_"):
        return "cpu" if device in ("auto", "cpu") else None
    return None if device == "cpu" or driver_version() is None else "cuda" if device == "auto" else device


def view(source: str | os.PathLike[str] | bytes, measure: bool, inputs: Mapping[str, Any], device: str) -> EngineView:
    contents = engine_file.read(source)
    options, recipe = api.options_of(contents), recipe_of(contents)
    graph, state = recipe.model.graph, options.state or State(())
    specs = signature.input_specs(graph), signature.declared_outputs(graph)
    calls = list(_calls(recipe, specs[0], options.profiles))
    given = samples.call_of(inputs)
    calls = [Example(call.shapes | given.shapes, call.values | given.values) for call in calls]

    def inputs_for(profile: int) -> dict[str, Any]:
        return {**samples.inputs_for(graph, calls[profile]), **inputs}

    targets, notes = [], []
    for entry in contents.targets:
        name = entry["architecture"]
        libraries = sorted(kind for kind in entry["needs"] if kind in ("blas", "cublaslt", "cudnn"))
        targets.append(target := Target(name, entry.get("tuned_on"), libraries, []))
        if entry["format"] != PLAN_FORMAT:
            notes.append(f"The plan for {name} is of another version of tactica. Loading the engine builds a new one.")
            continue
        try:
            specs, plans = codec.decode(entry["plans"], contents.blobs)
        except Exception:  # A plan is only a cache of the recipe.
            notes.append(f"The plan for {name} cannot be read. Loading the engine builds a new one.")
            continue
        tf32 = options.uses_tf32 and name.startswith("sm_") and name != "sm_75"
        target.plans = [_Walk(one, calls[at], tf32).view(at) for at, one in enumerate(plans) if one]
        if len(target.plans) < len(plans):
            notes.append(f"For {name}, a profile has no plan: the model is compiled when it first runs.")
        if measure and state.tensors:
            notes.append("An engine with state is not run here. `tactica bench --profile` times its steps.")
        elif measure and target.plans and (where := _device_for(name, device)):
            try:
                if open_device(where).architecture == name:
                    _measure(api.load(source, where, rebuild=False), target, inputs_for)
            except Error as error:
                notes.append(f"The steps for {name} could not be timed here: {str(error).rstrip('.')}.")
    return EngineView(
        len(source) if isinstance(source, bytes) else os.path.getsize(source),
        options.precision,
        options.uses_tf32,
        options.workspace,
        list(map(TensorInfo.of, specs[0])),
        list(map(TensorInfo.of, specs[1])),
        list(options.profiles),
        {spec.input: spec.output for spec in state.tensors},
        state.capacity,
        targets,
        {graphs.label(node): graphs.operator(node) for node in graphs.walk(graph.node)},
        notes,
    )
