"""The plans that an export holds, and what it refuses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tactica.backends.cpu import c_kernels
from tactica.backends.cpu.backend import CpuBackend
from tactica.backends.cpu.simulation import SimulatedBackend
from tactica.backends.cuda.target import Target
from tactica.backends.tactics import Compiled, Source
from tactica.compiler.options import Options
from tactica.compiler.pipeline import Pipeline
from tactica.compiler.refit import recipe_of
from tactica.errors import ModelError, ShapeError, log
from tactica.importer.symbols import NeedsExample
from tactica.ir.dtypes import OBJECT
from tactica.ir.interface import UNLIMITED, Example, Profile
from tactica.ir.values import Values
from tactica.plan import codec
from tactica.plan.launches import LibraryCall
from tactica.plan.plan import PLAN_FORMAT, HostStep, Plan, Segment, Step, Tactic, nested
from tactica.plugins import registry
from tactica.report import BuildReport
from tactica.runtime.binding import Layout, Unmet
from tactica.runtime.cpu import CpuDevice
from tactica.runtime.engine_file import Contents
from tactica.runtime.plans import symbols_of
from tactica.runtime.targets import AbsentDevice, Planned


class _SourceBackend(CpuBackend):
    """Leaves each kernel's source where its code would be, since the project compiles it for its own machine."""

    def __init__(self, *target: Target) -> None:
        super().__init__(*target)
        self._kernels, self.notes = c_kernels, []
        self._panel = 0  # The tiled GEMM is for x86-64 alone, and needs a large stack.

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        return [Compiled(source.text.encode()) for source in sources]


class _SimulatedSourceBackend(_SourceBackend, SimulatedBackend):
    pass


def target_of(contents: Contents, asked: str | None) -> str:
    """Either "cpu" or a card's architecture. By default, what the engine was built on."""
    if asked is not None:
        return asked if asked == "cpu" else Target.named(asked).name
    first = contents.targets[0]["architecture"] if contents.targets else ""
    return Target.named(first).name if first.startswith("sm_") else "cpu"


def without_libraries(step: Step) -> list[Tactic]:
    """A tactic that needs no library always follows one that does."""
    return [one for one in step.tactics if not any(isinstance(launch, LibraryCall) for launch in one.launches)]


def _stored(contents: Contents, target: str) -> tuple[Plan | None, ...]:
    for entry in contents.targets:
        if (entry["architecture"], entry["format"]) == (target, PLAN_FORMAT):
            return Planned(*codec.decode(entry["plans"], contents.blobs)).plans
    return ()


def _compile(contents: Contents, options: Options, target: str, profile: Profile, call: Example | None) -> Plan:
    registry.require(options.plugins, "to compile the engine for its export")
    pipeline = Pipeline(
        recipe_of(contents), replace(options, effort=0), AbsentDevice(target), BuildReport(logs=not call)
    )
    if target == "cpu":
        simulated = options.simulate and _SimulatedSourceBackend(Target.named(options.simulate))
        pipeline.device, pipeline.backend = CpuDevice(), simulated or _SourceBackend()
    try:
        return pipeline.plan(profile, call)
    except NeedsExample as reason:
        raise ModelError(
            f"the engine cannot be exported, since it is compiled only when it runs: {reason}. "
            "Build it with a profile for that input."
        ) from None


def _ends(profile: Profile, plan: Plan) -> Iterator[Example]:
    """The least and the greatest call of a profile. A dim with no range is 1, and other values are as at its opt."""
    at_opt: dict[str, tuple[int, ...]] = {}
    for symbol, origin in sorted(plan.origins.items(), key=lambda pair: pair[1].position):
        if origin.is_value:
            at_opt[origin.input] = (*at_opt.get(origin.input, ()), plan.tuned_for[0].get(symbol, 1))
    for end in (0, 2):
        shapes = {spec.name: tuple(1 if n is None else n for n in spec.shape or ()) for spec in plan.inputs}
        for name, ranges in profile.by_axis().items():
            pairs = zip(ranges, shapes[name], strict=True)
            shapes[name] = tuple(three[end] if three and three[end] != UNLIMITED else n for three, n in pairs)
        yield Example(shapes, at_opt | {name: three[end] for name, three in profile.values.items()})


def _assumes_away(plan: Plan, call: Example) -> bool:
    """Whether the first need that the call breaks is one that only this plan has."""
    symbols = symbols_of(plan, call)
    try:
        for item in plan.body.items:
            if isinstance(item, Segment) and symbols.keys() >= set(item.symbols):
                Layout(plan, item, Values(symbols))
    except Unmet as unmet:
        return unmet.constraint.assumed
    return False


def _with_general_plans(plan: Plan, profile: Profile, compile: Callable[[Profile, Example], Plan]) -> list[Plan]:
    """Python compiles a plan when a call needs one. An export does so beforehand, for the ends of the profile."""
    plans = [plan]
    for call in () if plan.state else _ends(profile, plan):  # A second attempt could find the state overwritten.
        if all(_assumes_away(one, call) for one in plans):
            try:
                plans.append(compile(profile, call))
            except (ModelError, ShapeError) as error:
                log.warning("The export will refuse inputs of the shapes %s: %s", call.shapes, error)
    return plans


def _refuse_host_work(plan: Plan) -> None:
    hosted = [item for item in nested(plan.body.items) if isinstance(item, HostStep)]
    if nodes := list(dict.fromkeys(item.nodes[-1] for item in hosted if item.nodes)):
        more = f", as do {len(nodes) - 1} more" * (len(nodes) > 1)
        raise ModelError(
            f"the engine cannot be exported: node {nodes[0]!r} runs as Python on the host{more}. "
            "Cut the model before or after such nodes."
        )
    if (held := next((buffer for buffer in plan.buffers if buffer.dtype is OBJECT), None)) or hosted:
        what = f"{held.name!r} holds strings, a sequence or a map" if held else "a step runs as Python on the host"
        raise ModelError(f"the engine cannot be exported: {what}, and C takes only tensors of numbers.")


def _warn_of_speed(plans: Sequence[Plan], target: str) -> None:
    if not all(plan.tuned_on for plan in plans):
        log.warning("The plan for %s is untuned. To tune it, run `tactica tune` on such a card.", target)
    if slowed := [step for plan in plans for step in plan.steps() if len(without_libraries(step)) < len(step.tactics)]:
        first = slowed[0].name
        log.warning(
            "%d steps, such as %r, were fastest in cuBLASLt or cuDNN, and take their next tactic.", len(slowed), first
        )


def plans_for(contents: Contents, options: Options, target: str) -> list[list[Plan]]:
    """For each profile, its plan and then the general ones. The CPU's hold their kernels as source."""
    compile = functools.partial(_compile, contents, options, target)
    first = [plan for plan in _stored(contents, target) if plan]
    if len(first) != len(options.profiles):
        first = [compile(profile, None) for profile in options.profiles]
    for plan in first:
        _refuse_host_work(plan)
    if target != "cpu":
        _warn_of_speed(first, target)
    plans = [_with_general_plans(*pair, compile) for pair in zip(first, options.profiles, strict=True)]
    for plan in (plan for own in plans for plan in own[1:]):
        _refuse_host_work(plan)
    return plans
