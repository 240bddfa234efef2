"""From precision flags, layer precisions and calibrators to the keywords of `tactica.build`."""

from __future__ import annotations

import itertools
import os
import traceback
from collections.abc import Iterator
from typing import Any

import onnx

import tactica
from tactica.errors import Error, listed
from tactica.onnx_model import graphs

from . import _native
from ._base import address_of, required
from ._callbacks import IInt8Calibrator
from ._config import IBuilderConfig, IOptimizationProfile
from ._enums import BuilderFlag, CalibrationAlgoType, DataType, NetworkDefinitionCreationFlag, numpy_type
from ._layers.records import ILayer, ITensor
from ._logging import ILogger
from ._network import INetworkDefinition

_CONSTRAINING = (
    BuilderFlag.OBEY_PRECISION_CONSTRAINTS,
    BuilderFlag.PREFER_PRECISION_CONSTRAINTS,
    BuilderFlag.STRICT_TYPES,
)
_METHODS = {CalibrationAlgoType.MINMAX_CALIBRATION: "minmax", CalibrationAlgoType.LEGACY_CALIBRATION: "percentile"}


def _batch_shape(tensor: ITensor, profile: IOptimizationProfile | None) -> tuple[int, ...]:
    if profile is not None and tensor.name in profile._shapes:
        return profile._shapes[tensor.name][1]
    if tensor.shape._extents is None or -1 in tensor.shape:
        raise Error(f"input {tensor.name!r} is dynamic, so the size of its batches is unknown. Add a profile for it.")
    return tuple(tensor.shape)


def _is_own_type(layer: ILayer, dtype: DataType) -> bool:
    return any(tensor.dtype == dtype for tensor in (*layer._reads(), *layer._outputs))


class Precision:
    """Flags permit precisions, and the narrowest that can be used is taken."""

    def __init__(
        self, network: INetworkDefinition, model: onnx.ModelProto, config: IBuilderConfig, logger: ILogger, device: str
    ) -> None:
        self._network, self._config, self._logger, self._device = network, config, logger, device
        self._awaits_cache: IInt8Calibrator | None = None
        self._data: Iterator[dict[str, Any]] = iter(())
        permitted = [name for name in ("int8", "fp8", "fp16", "bf16") if config.get_flag(BuilderFlag[name.upper()])]
        if permitted and network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
            self._warn(f"The network is strongly typed, so its own types hold, and not {' or '.join(permitted)}.")
            permitted = []
        has_tf32 = config.get_flag(BuilderFlag.TF32) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        wide = "tf32" if has_tf32 else "fp32"
        floating = next((name for name in permitted if name.endswith("16")), wide)
        self.keywords: dict[str, Any] = {"precision": floating, "pins": self._pins(model, wide), "tf32": has_tf32}
        # A model with Q/DQ nodes says itself what runs in eight bits.
        if network._is_quantized():
            if config.int8_calibrator is not None:
                self._warn("The calibrator has no effect: the network's Q/DQ nodes give the scales.")
        elif permitted and permitted[0].endswith("8"):
            if calibration := self._calibration(model):
                self.keywords.update(precision=permitted[0], calibration=calibration)
                if floating != "fp16":
                    self._warn(
                        f"What does not run in {permitted[0]} runs in fp16 where that is safe, not in {floating}."
                    )
            else:
                self._warn(
                    f"There are no scales for {permitted[0]} (no Q/DQ nodes, calibration or dynamic ranges), "
                    f"so the engine is built in {floating}."
                )

    def _warn(self, message: str) -> None:
        self._logger.log(ILogger.WARNING, message)

    def _pins(self, model: onnx.ModelProto, wide: str) -> dict[str, str]:
        names = {DataType.FLOAT: wide, DataType.HALF: "fp16", DataType.BF16: "bf16"}
        pins, unpinned, written = {}, [], {node.name for node in graphs.all_nodes(model)}
        for layer in self._network._layers:
            # A node is held to one precision, so a float32 result takes float32 arithmetic too.
            types = [layer._precision, *(() if layer._CONVERTS else layer._output_types.values())]
            chosen = DataType.FLOAT if DataType.FLOAT in types else next((t for t in types if t in names), None)
            node = layer.name if layer._source is None else layer._source.name
            if chosen is not None and node in written:
                pins[node] = names[chosen]
            elif node in written and (asked := next(filter(None, types), None)) and not _is_own_type(layer, asked):
                unpinned.append(layer.name)
        if unpinned:
            self._warn(
                f"A layer can be held only to float32, float16 or bfloat16, so the types set for "
                f"{listed(unpinned)} have no effect. Q/DQ nodes or calibration decide what has 8 bits."
            )
        if pins and not any(map(self._config.get_flag, _CONSTRAINING)):
            self._warn("Layer precisions have no effect unless precision constraints are obeyed or preferred.")
            return {}
        return pins

    def _calibration(self, model: onnx.ModelProto) -> tactica.Calibration | None:
        written = graphs.defined(model.graph)
        tensors = [tensor for tensor in self._network._tensors.values() if tensor.name in written]
        ranges = {tensor.name: max(map(abs, tensor.dynamic_range)) for tensor in tensors if tensor.dynamic_range}
        if self._config.int8_calibrator is None:
            return tactica.Calibration(ranges=ranges) if ranges else None
        calibrator = required(self._config.int8_calibrator, IInt8Calibrator, "int8_calibrator")
        cache = calibrator.read_calibration_cache()
        if cache is not None and len(cache):
            return tactica.Calibration(cache=cache.encode() if isinstance(cache, str) else bytes(cache), ranges=ranges)
        self._awaits_cache, algorithm = calibrator, calibrator.get_algorithm()
        settings: dict[str, Any] = {"method": _METHODS.get(algorithm, "entropy")}
        if algorithm == CalibrationAlgoType.LEGACY_CALIBRATION and hasattr(calibrator, "get_quantile"):
            settings["percentile"] = 100 * calibrator.get_quantile()
        self._data = self._batches(calibrator)
        return tactica.Calibration(self._data, ranges=ranges, **settings)

    def _batches(self, calibrator: IInt8Calibrator) -> Iterator[dict[str, Any]]:
        inputs, space = self._network._inputs, _native.Space(self._device)
        profile = self._config._calibration_profile or next(iter(self._config._profiles), None)
        shapes = [_batch_shape(tensor, profile) for tensor in inputs]
        count = calibrator.get_batch_size() if self._network.has_implicit_batch_dimension else 1
        for number in itertools.count():
            try:
                given = calibrator.get_batch([tensor.name for tensor in inputs])
            except Exception:
                self._logger.log(ILogger.ERROR, f"get_batch failed, which ends the data.\n{traceback.format_exc()}")
                given = None
            if given is None or not len(given):
                if number == 0:
                    raise Error("the calibrator has no cache, and get_batch gave no batch. Give at least one.")
                return
            addresses = list(map(address_of, given))
            if len(addresses) != len(inputs) or not all(addresses):
                raise Error(f"get_batch gave {addresses}, but must give an address for each of {len(inputs)} inputs.")
            batches = {
                tensor.name: space.read(address, (count, *shape), numpy_type(tensor.dtype), 0)
                for tensor, address, shape in zip(inputs, addresses, shapes, strict=True)
            }
            yield from ({name: batch[at, ...] for name, batch in batches.items()} for at in range(count))

    def finish(self, engine: tactica.Engine) -> None:
        # A model with nothing to quantize reads no data, but scripts rely on their calibrator running to its end.
        for _ in self._data:
            pass
        if engine.report and (found := engine.report.calibration):
            self._logger.log(ILogger.INFO, f"{found}.")
            if self._awaits_cache is not None:
                self._awaits_cache.write_calibration_cache(memoryview(found.cache))
