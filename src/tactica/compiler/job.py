"""From a recipe to an engine, with a plan for each profile and target. Builds, loads and refits share it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tactica.errors import DeviceError, log
from tactica.ir.interface import Profile, TensorSpec
from tactica.ir.state import State
from tactica.plan.plan import Plan
from tactica.report import BuildReport, Progress
from tactica.runtime import cache
from tactica.runtime import targets as stored_targets
from tactica.runtime.context import session_of
from tactica.runtime.device import Device
from tactica.runtime.discovery import open_device
from tactica.runtime.engine_file import Contents
from tactica.runtime.targets import AbsentDevice, Planned

from .options import Options
from .pins import Pins

if TYPE_CHECKING:
    from tactica.engine import Engine
    from tactica.onnx_model.reader import Recipe


def other_devices(targets: Sequence[str], present: Device) -> list[Device]:
    names = [targets] if isinstance(targets, str) else targets or []
    if not isinstance(names, Iterable):
        raise DeviceError(f"`targets` is a list of architectures, such as ['sm_87'], not {targets!r}.")
    found: dict[str, Device] = {}
    for name in names:
        if name in ("cpu", present.architecture):
            device = open_device("cpu") if name == "cpu" else present
        else:
            from tactica.backends.cuda.target import Target

            device = AbsentDevice(Target.named(name).name)
        found[device.architecture] = device
    return [device for architecture, device in found.items() if architecture != present.architecture]


def common_spec(specs: Sequence[TensorSpec]) -> TensorSpec:
    """What all profiles agree on."""
    first, shapes = specs[0], [spec.shape for spec in specs if spec.shape is not None]
    if len(shapes) < len(specs) or len(set(map(len, shapes))) > 1:
        return TensorSpec(first.name, first.dtype, None)
    return TensorSpec(
        first.name, first.dtype, tuple(n[0] if len(set(n)) == 1 else None for n in zip(*shapes, strict=True))
    )


@dataclass
class Job:
    """One build of a recipe."""

    recipe: Recipe
    engine_type: type[Engine]
    """Engines stand above the compiler, so the class is handed in."""
    timing_cache: str | os.PathLike[str] | None = None
    progress: Progress | None = None
    dump: str | os.PathLike[str] | None = None
    report: BuildReport = field(default_factory=BuildReport)

    def engine(self, options: Options, device: Device, others: Sequence[Device] = ()) -> Engine:
        graph = self.recipe.model.SerializeToString(deterministic=True)
        contents = Contents(graph, self.recipe.weights, options.to_json(), sources=self.recipe.sources)
        engine = self.engine_type(contents, self.plans(options, device), device, self.report)
        return self._with_targets(engine, others)

    def _with_targets(self, engine: Engine, others: Sequence[Device]) -> Engine:
        """Their plans are untuned, and only their warnings are added to the report."""
        contents, untuned = engine._contents, replace(engine._options, effort=0)
        for other in others:
            quiet = replace(self, report=BuildReport(logs=False))
            contents.targets.append(stored_targets.encode(quiet.plans(untuned, other), other, contents.blobs))
            self.report.add_target(other.architecture, quiet.report)
        return engine

    def calibrated(self, options: Options, device: Device, others: Sequence[Device], calibration: Any) -> Engine:
        """An engine whose quantization, if it has any, comes from `calibration` and not from the options."""
        from tactica.quantize.calibration import Calibrator

        def in_fp32(probe: Recipe) -> Engine:
            return replace(self, recipe=probe).in_fp32(device)

        if options.state and calibration is not None:  # The samples hold the state too, as the model takes it.
            plain = replace(options, profiles=(Profile(),), effort=0, state=None)
            found = self.calibrated(plain, device, (), calibration)._options.quantization
            return self.engine(options.quantized(found), device, others)
        pinned = Pins(options.pins).of
        calibrator = Calibrator(
            self.recipe, options.precision, calibration, pinned, in_fp32, self.progress, options.profiles[0]
        )
        while True:
            engine = self.engine(options.quantized(calibrator.quantization), device)
            if calibrator.approve(engine, self.report):
                return self._with_targets(engine, others)

    def plans(self, options: Options, device: Device) -> Planned:
        from tactica.compiler.pipeline import Pipeline
        from tactica.importer.symbols import NeedsExample
        from tactica.onnx_model import signature

        pipeline = Pipeline(self.recipe, options, device, self.report, self.timing_cache, self.progress, self.dump)
        plans: list[Plan | None] = []
        for profile in options.profiles:
            try:
                plans.append(pipeline.plan(profile))
            except NeedsExample as reason:
                self.report.fall_back(f"The model will be compiled, untuned, when it first runs: {reason}.")
                plans.append(None)
        cache.trim_if_grown()
        typed, graph = [plan.outputs for plan in plans if plan], self.recipe.model.graph
        outputs = tuple(map(common_spec, zip(*typed, strict=True))) if typed else signature.declared_outputs(graph)
        state = options.state or State(())
        inputs = tuple(spec for spec in signature.input_specs(graph) if spec.name not in state.inputs)
        return Planned((inputs, tuple(spec for spec in outputs if spec.name not in state.outputs)), tuple(plans))

    def in_fp32(self, device: Device, fuse: bool = True) -> Engine:
        """An untuned engine for any shape, with which to look at the model's own values."""
        quiet = replace(self, dump=None, report=BuildReport(logs=False))
        return quiet.engine(Options((Profile(),), "fp32", effort=0, fuse=fuse), device)

    def with_overflows(self, options: Options, sample_inputs: Any, device: Device) -> Options:
        from tactica.compiler import sampling

        samples = sampling.listed(sample_inputs)
        if not options.uses_fp16:
            log.warning(
                "The sample inputs are not used: they guard float16, and the precision is %s.", options.precision
            )
            return options
        found = sampling.find_overflows(session_of(self.in_fp32(device, fuse=False).context()), samples, self.progress)
        self.report.kept_wide = lines = found.lines("on the sample inputs")
        if lines:
            more = f"; and {len(lines) - 5} more, listed in the report" if lines[5:] else ""
            log.warning("Kept in float32, since float16 ends at 65504: %s%s.", "; ".join(lines[:5]), more)
        return found.added_to(options)
