"""Builds the engine that a command line describes."""

from __future__ import annotations

from typing import Any

import tactica
from tactica import trt
from tactica.cli.shapes import Dims
from tactica.errors import UsageError
from tactica.runtime.files import read_if_present, write_file
from tactica.text import format_dims
from tactica.trt import _builder

from . import specs
from .log import Log
from .settings import Settings

_SWITCHES = {
    "noBuilderCache": trt.BuilderFlag.DISABLE_TIMING_CACHE,
    "errorOnTimingCacheMiss": trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS,
}


class _CacheOnly(trt.IInt8EntropyCalibrator2):
    def __init__(self, content: bytes) -> None:
        self._content = content

    def read_calibration_cache(self) -> bytes:
        return self._content


def _set_types(tensors: list[Any], types: list[Any], option: str) -> None:
    if len(types) not in (0, 1, len(tensors)):
        raise UsageError(f"--{option} has {len(types)} entries, but needs one, or one for each of {len(tensors)}.")
    for tensor, dtype in zip(tensors, types * len(tensors), strict=False):
        if dtype is not None:
            tensor.dtype = dtype


def _pin_layers(network: Any, settings: Settings) -> None:
    names = dict.fromkeys(layer.name for layer in network)
    precisions = specs.matched(settings.layer_precisions, names, "layerPrecisions", "layer")
    output_types = specs.matched(settings.layer_output_types, names, "layerOutputTypes", "layer")
    for layer in network:
        if layer.name in precisions:
            layer.precision = precisions[layer.name][0]
        types = output_types.get(layer.name, [])
        if len(types) not in (0, 1, layer.num_outputs):
            raise UsageError(
                f"--layerOutputTypes gives {len(types)} types to the {layer.num_outputs} outputs of {layer.name!r}."
            )
        for index, dtype in zip(range(layer.num_outputs), types * layer.num_outputs, strict=False):
            layer.set_output_type(index, dtype)


def _made_up(tensor: Any, log: Log) -> Dims | None:
    """trtexec's shape for an input that was given none."""
    if tensor.is_shape_tensor:
        log.warn(f"The values of input {tensor.name} decide shapes, and none were given. The engine takes any.")
    shape = tensor.shape._extents
    if shape is None or -1 not in shape or tensor.is_shape_tensor:
        return None
    ones = tuple(1 if extent < 0 else extent for extent in shape)
    log.warn(
        f"Dynamic dimensions required for input: {tensor.name}, but no shapes were provided. "
        f"Automatically overriding shape to: {format_dims(ones)}"
    )
    return ones


def _profile(given: dict[str, dict[str, Dims]], run_at: dict[str, Dims], inputs: dict[str, Any], log: Log) -> Any:
    options = ("minShapes", "optShapes", "maxShapes")
    columns = [specs.matched(given.get(option, {}), inputs, option, "input tensor") for option in options]
    profile = trt.IOptimizationProfile()
    for name, tensor in inputs.items():
        low, best, high = three = [column.get(name) for column in columns]
        usual = next((dims for dims in (best, high, low, run_at.get(name)) if dims is not None), None)
        if 0 < three.count(None) < len(three):
            missing = " and ".join(option for option, dims in zip(options, three, strict=True) if dims is None)
            log.warn(f"Input {name} is missing from {missing}, so {format_dims(usual)} is used there.")
        if usual is not None or (usual := _made_up(tensor, log)) is not None:
            setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            setter(name, *(usual if dims is None else dims for dims in three))
    return profile


def _configure(config: Any, settings: Settings, log: Log) -> None:
    flags = settings.flags
    for name in settings.precisions:
        config.set_flag(trt.BuilderFlag[name.upper()])
    for name, flag in _SWITCHES.items():
        if name in flags:
            config.set_flag(flag)
    if "noTF32" in flags:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.constraints != "none":
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.level >= 0:
        config.builder_optimization_level = settings.level
    config.profiling_verbosity = settings.verbosity
    if "calib" in flags:
        if content := read_if_present(settings.paths["calib"], repr(settings.paths["calib"])):
            config.int8_calibrator = _CacheOnly(content)
        else:
            log.warn(f"The calibration cache {settings.paths['calib']!r} is missing or empty.")


def _timing_cache(path: str) -> Any:
    """None if the file is something else, such as TensorRT's own cache."""
    try:
        return trt.ITimingCache(read_if_present(path, repr(path)))
    except (ValueError, RecursionError):
        return None


def build(settings: Settings, device: str, log: Log) -> tactica.Engine:
    builder = trt.Builder(log)
    typed = "stronglyTyped" in settings.flags
    network = builder.create_network(typed << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    if not trt.OnnxParser(network, log).parse_from_file(settings.paths["onnx"]):
        raise tactica.ModelError("Failed to parse onnx file")
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    _set_types(list(inputs.values()), settings.input_types, "inputIOFormats")
    _set_types(list(map(network.get_output, range(network.num_outputs))), settings.output_types, "outputIOFormats")
    _pin_layers(network, settings)

    config = builder.create_builder_config()
    _configure(config, settings, log)
    run_at = specs.matched(settings.shapes, inputs, "shapes", "input tensor")
    for given in settings.profiles:
        config.add_optimization_profile(_profile(given, run_at, inputs, log))

    path = settings.paths.get("timingCacheFile")
    cache = _timing_cache(path) if path else None
    if cache is not None:
        config.set_timing_cache(cache)
    elif path:
        log.warn(f"{path!r} is not a timing cache of tactica's, so it is neither used nor overwritten.")
    try:
        return _builder.build(network, config, log, device)
    finally:
        if path and cache is not None and (on_disk := _timing_cache(path)) is not None:
            cache.combine(on_disk)  # Another build may have added to it meanwhile.
            write_file(path, cache.serialize())
