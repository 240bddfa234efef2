"""What a build is asked for: profiles, the timing cache and the builder's settings."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from typing import Any

from tactica.autotune import timing_cache
from tactica.compiler.options import MAX_EFFORT
from tactica.errors import Error
from tactica.ir.interface import Range

from ._base import Flags, Sealed, alias, required, version8
from ._callbacks import IProgressMonitor
from ._enums import (
    BuilderFlag,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    RuntimePlatform,
    TacticSource,
    TilingOptimizationLevel,
)
from ._logging import ILogger
from ._values import Dims, IHostMemory, extents

_NO_LIMIT = 1 << 40
_DEFAULT_LIMITS = {MemoryPoolType.TACTIC_SHARED_MEMORY: 1 << 30}
_DEFAULT_LEVEL = 3


class InvalidCall(Error, RuntimeError):
    """For the few calls that TensorRT answers with a RuntimeError."""


def _range(name: str, what: str, *three: Iterable[int]) -> Range:
    low, best, high = map(extents, three)
    told = f"the {what} of input {name!r} are min {low}, opt {best} and max {high}"
    if not len(low) == len(best) == len(high):
        raise InvalidCall(f"{told}. They must be of one length.")
    if not all(a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
        raise InvalidCall(f"{told}. On every axis they must be in that order, from least to greatest.")
    if what == "shapes" and min(low, default=0) < 0:
        raise InvalidCall(f"{told}. Put a real size in place of each -1.")
    return low, best, high


class IOptimizationProfile(Sealed):
    extra_memory_target = 1.0

    def __init__(self) -> None:
        self._shapes: dict[str, Range] = {}
        self._values: dict[str, Range] = {}

    def set_shape(self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> None:
        self._shapes[required(input, str, "the input's name")] = _range(input, "shapes", min, opt, max)

    def get_shape(self, input: str) -> list[Dims]:
        return [Dims(shape) for shape in self._shapes.get(input, ())]

    def set_shape_input(self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> None:
        self._values[required(input, str, "the input's name")] = _range(input, "values", min, opt, max)

    def get_shape_input(self, input: str) -> list[list[int]]:
        return [list(values) for values in self._values.get(input, ())]


class ITimingCache(Sealed):
    """The content of a tactica timing cache. Its entries name their device, so caches never mismatch."""

    def __init__(self, content: bytes = b"") -> None:
        """Raises ValueError if the content is something else."""
        self._times = timing_cache.parse(content)

    def serialize(self) -> IHostMemory:
        return IHostMemory(json.dumps({"version": 1, "times": self._times}, sort_keys=True).encode())

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        for problem, times in required(input_cache, ITimingCache, "input_cache")._times.items():
            self._times[problem] = times | self._times.get(problem, {})
        return True

    def reset(self) -> bool:
        self._times = {}
        return True


class IBuilderConfig(Sealed, Flags):
    flags = 1 << BuilderFlag.TF32
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    int8_calibrator: Any = None
    progress_monitor: IProgressMonitor | None = None
    engine_capability = EngineCapability.STANDARD
    default_device_type = DeviceType.GPU
    DLA_core = -1
    num_optimization_profiles = property(lambda self: len(self._profiles))

    # These only tune TensorRT. They are stored, and have no effect.
    avg_timing_iterations = 1
    max_aux_streams = -1
    max_num_tactics = -1
    profile_stream = 0
    l2_limit_for_tiling = -1
    quantization_flags = 0
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE
    runtime_platform = RuntimePlatform.SAME_AS_BUILD
    tiling_optimization_level = TilingOptimizationLevel.NONE

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self.reset()

    def reset(self) -> None:
        for name in [name for name in vars(self) if name[0] != "_"]:
            delattr(self, name)
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._limits: dict[Any, int] = {}
        self._effort: int | None = None
        self._timing_cache: ITimingCache | None = None
        self._tactic_sources = 1 << TacticSource.EDGE_MASK_CONVOLUTIONS | 1 << TacticSource.JIT_CONVOLUTIONS
        self._previews: set[Any] = {PreviewFeature.PROFILE_SHARING_0806}
        self._min_timing_iterations = 1
        self._device_types: dict[Any, Any] = {}

    def set_device_type(self, layer: Any, device_type: Any) -> None:
        self._device_types[layer._real] = required(device_type, DeviceType, "device_type")

    def get_device_type(self, layer: Any) -> Any:
        return self._device_types.get(layer._real, self.default_device_type)

    def is_device_type_set(self, layer: Any) -> bool:
        return layer._real in self._device_types

    def reset_device_type(self, layer: Any) -> None:
        self._device_types.pop(layer._real, None)

    def can_run_on_DLA(self, layer: Any) -> bool:
        return False

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(required(profile, IOptimizationProfile, "profile"))
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = copy.deepcopy(required(profile, IOptimizationProfile, "profile"))
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def set_memory_pool_limit(self, pool: Any, pool_size: int) -> None:
        if not hasattr(pool_size, "__index__") or pool_size < 0:
            raise TypeError(f"pool_size is a whole number of bytes, at least 0, not {pool_size!r}.")
        self._limits[required(pool, MemoryPoolType, "pool")] = int(pool_size)

    def get_memory_pool_limit(self, pool: Any) -> int:
        default = 0 if pool.name.startswith("DLA") else _DEFAULT_LIMITS.get(pool, _NO_LIMIT)
        return self._limits.get(pool, default)

    max_workspace_size = version8("set_memory_pool_limit")(
        property(
            lambda self: self.get_memory_pool_limit(MemoryPoolType.WORKSPACE),
            lambda self, size: self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size),
        )
    )
    min_timing_iterations = version8("avg_timing_iterations")(alias("_min_timing_iterations"))

    @property
    def builder_optimization_level(self) -> int:
        return _DEFAULT_LEVEL if self._effort is None else self._effort

    @builder_optimization_level.setter
    def builder_optimization_level(self, level: int) -> None:
        if required(level, int, "builder_optimization_level") < 0:
            raise Error(f"builder_optimization_level is from 0 to {MAX_EFFORT}, not {level}.")
        self._effort = min(level, MAX_EFFORT)

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        try:
            return ITimingCache(bytes(memoryview(serialized_timing_cache)))
        except (ValueError, RecursionError):
            self._logger.log(ILogger.WARNING, "The timing cache is not one of tactica's, so it is taken as empty.")
            return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timing_cache = required(cache, ITimingCache, "cache")
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_preview_feature(self, feature: Any, enable: bool) -> None:
        self._previews = self._previews | {feature} if enable else self._previews - {feature}

    def get_preview_feature(self, feature: Any) -> bool:
        return feature in self._previews

    def set_quantization_flag(self, flag: Any) -> None:
        self.quantization_flags |= 1 << flag

    def clear_quantization_flag(self, flag: Any) -> None:
        self.quantization_flags &= ~(1 << flag)

    def get_quantization_flag(self, flag: Any) -> bool:
        return bool(self.quantization_flags >> flag & 1)
