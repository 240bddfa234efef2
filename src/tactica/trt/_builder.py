"""Turns a network and its settings into a call of `tactica.build`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tactica
from tactica.compiler.options import MAX_EFFORT
from tactica.engine import note_sources
from tactica.errors import Error
from tactica.ir.interface import Range
from tactica.onnx_model import signature

from . import _native, _precision
from ._base import alias, required, version8
from ._callbacks import IProgressMonitor, IStreamWriter
from ._config import IBuilderConfig, IOptimizationProfile, ITimingCache
from ._engine import Factory, ICudaEngine
from ._enums import BuilderFlag, DeviceType, EngineCapability, MemoryPoolType, TensorLocation
from ._logging import ILogger, reported
from ._network import INetworkDefinition
from ._values import IHostMemory

_LEVEL_VARIABLE = "TACTICA_TRT_LEVEL"
_WHOLE_BUILD = "Building the engine"
_WEIGHTS_STAY = "the engine keeps all its weights, on the device"
_WITHOUT_EFFECT = {BuilderFlag.STRIP_PLAN: _WEIGHTS_STAY, BuilderFlag.WEIGHT_STREAMING: _WEIGHTS_STAY}


class _Phases:
    """Tells a progress monitor of a build: one phase for the whole, and one inside it for each stage."""

    def __init__(self, monitor: IProgressMonitor) -> None:
        self._monitor = monitor
        self._stage: str | None = None
        self._done = 0

    def __enter__(self) -> _Phases:
        self._monitor.phase_start(_WHOLE_BUILD, None, 1)
        return self

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or done < self._done:
            self._finish_stage()
            self._stage, self._done = stage, 0
            self._monitor.phase_start(stage, _WHOLE_BUILD, total)
        for step in range(self._done, done):
            self._complete(stage, step)
        self._done = done

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self._finish_stage()
            if failure is None:
                self._complete(_WHOLE_BUILD, 0)
        finally:
            self._monitor.phase_finish(_WHOLE_BUILD)

    def _complete(self, phase: str, step: int) -> None:
        if self._monitor.step_complete(phase, step) is False:
            raise Error("the progress monitor cancelled the build.")

    def _finish_stage(self) -> None:
        if self._stage is not None:
            self._monitor.phase_finish(self._stage)


@contextlib.contextmanager
def _timing_file(config: IBuilderConfig) -> Iterator[Path | None]:
    """None stands for the cache in the user's folder."""
    disabled = config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE)
    cache = ITimingCache() if disabled else config.get_timing_cache()
    if cache is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timings.json")
        path.write_bytes(cache.serialize())
        try:
            yield path
        finally:
            with contextlib.suppress(OSError, ValueError):
                cache.combine(ITimingCache(path.read_bytes()))


def _value_ranges(profiles: list[IOptimizationProfile]) -> dict[str, Range]:
    """One range serves all of an engine's profiles, so it must span theirs."""
    spans: dict[str, Range] = {}
    for profile in profiles:
        for name, (low, best, high) in profile._values.items():
            least, usual, most = spans.setdefault(name, (low, best, high))
            if len(least) != len(low):
                raise Error(f"the profiles give input {name!r} {len(least)} values and {len(low)}. Give one count.")
            spans[name] = tuple(map(min, least, low)), usual, tuple(map(max, most, high))
    return spans


def _effort(config: IBuilderConfig) -> int | None:
    """The variable serves programs that set no level and cannot be edited."""
    if config._effort is not None or not (text := os.environ.get(_LEVEL_VARIABLE, "").strip()):
        return config._effort
    if text not in map(str, range(MAX_EFFORT + 1)):
        raise Error(f"{_LEVEL_VARIABLE} is an optimization level from 0 to {MAX_EFFORT}, not {text!r}.")
    return int(text)


def _refuse_other_hardware(config: IBuilderConfig) -> None:
    devices = (config.default_device_type, *config._device_types.values())
    if DeviceType.DLA in devices or config.engine_capability == EngineCapability.DLA_STANDALONE:
        raise Error("the config asks for the DLA, which tactica cannot use. Build for the GPU.")
    if config.engine_capability == EngineCapability.SAFETY or config.get_flag(BuilderFlag.SAFETY_SCOPE):
        raise Error("the config asks for the safety runtime, and tactica is not certified for safety. Clear it.")


def _check_locations(network: INetworkDefinition, device: str) -> None:
    for tensor in (*network._inputs, *network._outputs):
        if tensor._location == TensorLocation.HOST and device != "cpu" and not tensor.is_shape_tensor:
            raise Error(f"the location of {tensor.name!r} is HOST, which only a shape tensor's can be. Use DEVICE.")


def _describe(engine: tactica.Engine, logger: ILogger) -> None:
    report = engine.report
    assert report is not None
    steps = f"{sum(report.steps.values())} steps from {report.nodes} nodes"
    where = f"{report.device} in {engine.precision}"
    logger.log(ILogger.INFO, f"tactica {tactica.__version__} built {steps} for {where}, in {report.seconds:.1f} s.")
    logger.log(ILogger.VERBOSE, f"Tactics: {report.tactics}; {report.timed} timed, {report.from_cache} from the cache.")


def build(network: INetworkDefinition, config: IBuilderConfig, logger: ILogger, device: str) -> tactica.Engine:
    _refuse_other_hardware(config)
    model = network._to_onnx()
    for flag, reason in _WITHOUT_EFFECT.items():
        if config.get_flag(flag):
            logger.log(ILogger.WARNING, f"{flag} has no effect: {reason}.")
    _check_locations(network, device)
    precision = _precision.Precision(network, model, config, logger, device)
    monitor = config.progress_monitor
    with _timing_file(config) as timings, _Phases(monitor) if monitor else contextlib.nullcontext() as progress:
        engine = tactica.build(
            model,
            [profile._shapes for profile in config._profiles],
            device,
            workspace=config._limits.get(MemoryPoolType.WORKSPACE),
            effort=_effort(config),
            value_ranges=_value_ranges(config._profiles),
            timing_cache=timings,
            progress=progress,
            **precision.keywords,
        )
    note_sources(engine, network._recipe.sources if network._recipe else ())
    precision.finish(engine)
    if config.get_flag(BuilderFlag.ERROR_ON_TIMING_CACHE_MISS) and engine.report and engine.report.timed:
        raise Error(f"{engine.report.timed} times were not in the timing cache, and ERROR_ON_TIMING_CACHE_MISS is set.")
    _native.notes_of(engine).update(
        name=network.name,
        verbosity=int(config.profiling_verbosity),
        values=[profile._values for profile in config._profiles],
        implicit_batch=network._implicit_batch,
    )
    if network.has_implicit_batch_dimension:
        logger.log(
            ILogger.WARNING, "An implicit batch runs one item at a time. For speed, give the inputs a batch dim."
        )
    _describe(engine, logger)
    return engine


class Builder(Factory):
    platform_has_fast_fp16 = platform_has_fast_int8 = platform_has_tf32 = property(lambda self: True)
    max_DLA_batch_size = property(lambda self: 0)
    _max_batch_size = 1
    max_batch_size = version8("an optimization profile")(alias("_max_batch_size"))

    def _ignore_workspace(self, size: int) -> None:
        self._logger.log(ILogger.WARNING, "Builder.max_workspace_size has no effect. Use config.set_memory_pool_limit.")

    # Scripts from TensorRT 7 set it beside a config. It cannot be read, so that a probe does not take their path.
    max_workspace_size = property(None, _ignore_workspace)

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, self._logger, int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    @reported(False)
    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        _refuse_other_hardware(config)
        specs = signature.input_specs(network._to_onnx().graph)
        for profile in config._profiles:
            signature.checked_profile(specs, profile._shapes, profile._values)
        return True

    def _build(self, network: Any, config: Any) -> tactica.Engine:
        required(network, INetworkDefinition, "network")
        required(config, IBuilderConfig, "config")
        return build(network, config, self._logger, _native.chosen_device())

    @reported(None)
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        return IHostMemory(self._build(network, config).to_bytes())

    @reported(False)
    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        required(writer, IStreamWriter, "writer")
        content = self._build(network, config).to_bytes()
        if (written := writer.write(content)) != len(content):
            raise Error(f"the writer says that it took {written} bytes of the engine's {len(content)}.")
        return True

    @reported(None)
    def build_engine_with_config(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        return ICudaEngine(self._build(network, config), self._logger)

    build_engine = version8("build_serialized_network")(build_engine_with_config)
