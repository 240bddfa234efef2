"""`build` and `load`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tactica.compiler.job import Job, other_devices
from tactica.compiler.options import Options
from tactica.compiler.pins import checked_pins
from tactica.engine import Engine
from tactica.errors import EngineFileError, Error, ShapeError, log
from tactica.ir.interface import Profile
from tactica.plugins import registry
from tactica.report import Progress
from tactica.runtime import cache, engine_file
from tactica.runtime import targets as stored_targets
from tactica.runtime.device import Device
from tactica.runtime.discovery import device_for, open_device
from tactica.runtime.engine_file import Contents
from tactica.runtime.targets import Planned, Unusable

if TYPE_CHECKING:
    import onnx

    from tactica.onnx_model.reader import Recipe


def build(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | Recipe,
    profiles: Sequence[Mapping[str, Any] | Profile] | None = None,
    device: str = "auto",
    precision: str = "tf32",
    workspace: int | None = None,
    *,
    effort: int | None = None,
    value_ranges: Mapping[str, Any] | None = None,
    pins: Mapping[str, str] | None = None,
    tf32: bool = True,
    sample_inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    calibration: Any = None,
    targets: Sequence[str] = (),
    state: str | Mapping[str, str] | None = None,
    capacity: int | None = None,
    simulate: str | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Engine:
    """Compile an ONNX model for a device.

    profiles       each gives (min, opt, max) shapes by input name or pattern, or sizes by the model's name for a dim.
                   What none names takes any size, and so does an input with (None, opt, None).
    device         "auto", "cpu", "cuda" or "cuda:N"
    precision      what it may use inside: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8". Inputs and outputs keep
                   their types.
    workspace      the bytes of scratch memory that one tactic may use; no limit by default
    effort         from 0, which times nothing, to 5. The default is 3 on a GPU and 0 on the CPU.
    value_ranges   (min, opt, max) values by name, for inputs whose values decide shapes
    pins           the precision of nodes, by name or by a pattern such as "/head/*"
    tf32           whether what stays in float32 may use TF32
    sample_inputs  real inputs, on which the tensors that would overflow float16 are found and then kept wide
    calibration    for "int8" and "fp8": an iterable of inputs, a folder of them, or a `tactica.Calibration`
    targets        more to hold untuned plans for: cards that need not be here, such as "sm_87", or "cpu"
    state          the inputs that a context keeps, each with the output that updates it. "auto" finds a KV cache.
    capacity       the most tokens, or the greatest length, of state that grows; 2048 by default
    simulate       a card, such as "sm_90". The engine runs on the CPU, with that card's types and rounding.
    timing_cache   the file that keeps times between builds; one in the user's cache by default
    progress       called with the stage, how much of it is done, and how much there is
    dump           a folder for the graph after each pass, the kernels' source and the plan, all as text
    """
    from tactica.onnx_model import profiles as profiling
    from tactica.onnx_model import reader, states
    from tactica.plugins.usage import used_by

    began, opened = time.perf_counter(), device_for(device, simulate)
    others = other_devices(targets, opened)
    recipe = reader.read(model)
    listed = [profiles] if isinstance(profiles, Mapping) else profiles or [{}]
    if not isinstance(listed, Sequence) or isinstance(listed, str):
        raise ShapeError(f"`profiles` is a list of dicts from input name to (min, opt, max), not {profiles!r}.")
    if state is None and capacity is not None:
        raise Error('a capacity is for an engine with state. Add state="auto", or leave it out.')
    graph = recipe.model.graph
    given = [profiling.read(graph, shapes, value_ranges) for shapes in listed]
    kept = None if state is None else states.find(graph, state, capacity, profiling.ranges_of(given[0]))
    made = (profiling.for_state(graph, one, kept) if kept else profiling.for_decoder(graph, one) for one in given)
    checked = tuple(profile for own in made for profile in own)
    precision = "fp32" if precision == "tf32" and not tf32 else precision
    options = Options(checked, precision, workspace, effort, checked_pins(pins), plugins=used_by(recipe.model))
    options = replace(options, simulate=simulate, state=kept, tf32=bool(tf32))
    job = Job(recipe, Engine, timing_cache, progress, dump)
    if sample_inputs is not None:
        options = job.with_overflows(options, sample_inputs, opened)
    engine = job.calibrated(options, opened, others, calibration)
    job.report.weight_bytes, job.report.seconds = engine.memory, time.perf_counter() - began
    return engine


def options_of(contents: Contents) -> Options:
    try:
        return Options.from_json(contents.options)
    except Error as error:
        raise EngineFileError(
            f"the engine has a setting that this tactica lacks: {error} Or upgrade tactica."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise EngineFileError("the engine is damaged: its settings cannot be read. Copy or build it again.") from None


def _usable(holder: Contents, options: Options, device: Device, tuned: bool) -> Planned:
    planned = stored_targets.find(holder.targets, holder.blobs, device, len(options.profiles))
    if tuned and planned.tuned_on != device.description:
        raise Unusable(f"it was tuned on {planned.tuned_on}" if planned.tuned_on else "its plan is untuned")
    return planned


def load(
    path: str | os.PathLike[str] | bytes,
    device: str = "auto",
    *,
    rebuild: bool = True,
    tune: bool = False,
    timing_cache: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Open an engine file, or its bytes. It holds native code, so load only those that you trust.

    If it has no plan for this device, one is built from the model inside it and kept in the user's cache.
    With `rebuild=False` that is an error instead. With `tune=True`, only a plan that was tuned on this kind of
    device will do. `timing_cache` and `progress` are as for `build`.
    """
    began, opened = time.perf_counter(), open_device(device)
    contents = engine_file.read(path)
    options = options_of(contents)
    try:
        planned = _usable(contents, options, opened, tune)
    except Unusable as reason:
        lacks = f"has no {'tuned ' * tune}plan for this device ({reason})"
    else:
        if planned.tuned_on != opened.description and options.effort != 0 and not opened.shares_host_memory:
            log.warning("The engine was not tuned on this kind of card. `tactica tune` or `tune=True` may speed it up.")
        registry.require_hosted(planned.plans)
        return Engine(contents, planned, opened, None)
    if not rebuild:
        raise EngineFileError(f"the engine {lacks}. Allow a rebuild, or build it here.")
    # A plugin may have changed since the last load, so plans that hold one are not cached.
    kept = None if options.plugins else cache.entry_path("plans", contents.fingerprint, opened.description)
    if kept and (found := cache.read_plans(kept)):
        try:
            planned = _usable(found, options, opened, tune)
        except Unusable as reason:
            log.debug("The cached plan will not do: %s.", reason)
        else:
            log.warning("The engine %s, so one from the cache is used.", lacks)
            return Engine(contents, planned, opened, None)
    from tactica.backends.tactics import DEFAULT_GPU_EFFORT
    from tactica.compiler.refit import recipe_of

    registry.require(options.plugins, "to build a plan for this device")
    log.warning("The engine %s, so one is being built.", lacks)
    job = Job(recipe_of(contents), Engine, timing_cache, progress)
    planned = job.plans(replace(options, effort=options.effort or DEFAULT_GPU_EFFORT) if tune else options, opened)
    engine = Engine(contents, planned, opened, job.report)
    job.report.weight_bytes, job.report.seconds = engine.memory, time.perf_counter() - began
    if kept:
        blobs: dict[str, bytes] = {}
        cache.keep_plans(kept, Contents(b"", {}, {}, [stored_targets.encode(planned, opened, blobs)], blobs))
    return engine
