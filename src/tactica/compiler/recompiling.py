"""What an engine compiles while it runs: general plans, and wider ones after a float16 overflow."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tactica.errors import log
from tactica.ir.dtypes import F16
from tactica.ir.interface import Example, Profile
from tactica.plan.plan import Plan
from tactica.plugins import registry
from tactica.report import BuildReport
from tactica.runtime.device import Device
from tactica.runtime.engine_file import Contents
from tactica.runtime.plans import PlanSet
from tactica.runtime.session import Session
from tactica.runtime.targets import Planned

from .options import Options


def plan_set(contents: Contents, planned: Planned, device: Device, report: BuildReport | None) -> PlanSet:
    """Plans that compile what their calls turn out to need. The report gains what they come to keep wide."""
    options = Options.from_json(contents.options)
    general, widen = functools.partial(_general, device), functools.partial(_widen, report or BuildReport())
    return PlanSet(contents, planned, options.profiles, device, general, widen, options.state)


def _plan(contents: Contents, options: Options, device: Device, profile: Profile, call: Example | None) -> Plan:
    from .pipeline import Pipeline
    from .refit import recipe_of

    registry.require(options.plugins, "to compile a plan for these inputs")
    return Pipeline(recipe_of(contents), options, device, BuildReport(logs=False)).plan(profile, call)


def _general(device: Device, contents: Contents, profile: Profile, call: Example, reason: str | None) -> Plan:
    log.warning("Compiling an untuned plan for these inputs.%s", f" In the tuned one, {reason}" if reason else "")
    return _plan(contents, Options.from_json(contents.options), device, profile, call)


def _in_fp32(plans: PlanSet, options: Options) -> PlanSet:
    """The same model with nothing narrow and nothing fused, so that each tensor can be looked at."""
    from tactica.onnx_model import signature

    from .refit import recipe_of

    unfused = Options((Profile(),), "fp32", effort=0, plugins=options.plugins, fuse=False)

    def general(contents: Contents, profile: Profile, call: Example, reason: str | None) -> Plan:
        return _plan(contents, unfused, plans.device, profile, call)

    specs = plans.planned.signature
    if options.state:  # These plans take the state as inputs.
        graph = recipe_of(plans.contents).model.graph
        specs = signature.input_specs(graph), signature.declared_outputs(graph)
    return PlanSet(plans.contents, Planned(specs, (None,)), unfused.profiles, plans.device, general)


def _widen(report: BuildReport, plans: PlanSet, inputs: Mapping[str, Any]) -> PlanSet:
    """Keep in float32 all that gets large or faint on these inputs, so one rebuild is enough. See `plans.Widen`."""
    from .sampling import find_overflows

    options = Options.from_json(plans.contents.options)
    exact = _in_fp32(plans, options)
    found = find_overflows(Session(exact, pooled=True), [inputs], None)
    wider, lines = found.added_to(options) if options.uses_fp16 else options, []
    if wider != options:
        narrow = {buffer.name for one in plans for buffer in one.plan.buffers if buffer.dtype is F16 and buffer.name}
        lines = found.lines("in a run", narrow)
        more = f"; and {len(lines) - 3} more" * (len(lines) > 3)
        what = "overflowed" if max(found.peaks.values()) > 1 else "underflowed"
        why = f"Float16 {what}, so the engine is being rebuilt with more in float32: {'; '.join(lines[:3])}{more}"
    elif found.nonfinite and not options.nonfinite and any(one.plan.assumes_finite for one in plans):
        wider = replace(options, nonfinite=True)
        why = "A run met an infinity or NaN, so the engine is being rebuilt without the fast paths that spread those"
    elif found.nonfinite_input or options.all_large or (found.nonfinite and options.ranges):  # int8 has no NaN.
        log.warning("This call is repeated in float32, which is slow, since it holds an infinity or NaN.")
        return exact
    else:
        wider, lines = replace(options, all_large=True), ["every tensor, since an overflow could not be traced"]
        why = "Float16 overflowed at no tensor that could be found, so the engine is being rebuilt in float32"
    log.warning("%s. Save it to keep that.", why)
    contents = replace(plans.contents, options=wider.to_json())
    built = wider if plans.planned.tuned_on else replace(wider, effort=0)
    pairs = zip(plans.planned.plans, options.profiles, strict=True)
    again = tuple(old and _plan(contents, built, plans.device, profile, None) for old, profile in pairs)
    plans.replace(contents, plans.planned._replace(plans=again))
    report.keep_wide(*lines)
    return plans
