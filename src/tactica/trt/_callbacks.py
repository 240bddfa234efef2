"""The interfaces that a script implements: calibrators, monitors, profilers, allocators and streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ._base import Callback
from ._enums import CalibrationAlgoType
from ._values import Dims

_READ_BYTES = 16 << 20


class IInt8Calibrator(Callback):
    def get_algorithm(self) -> Any:
        raise self._missing("get_algorithm")

    def get_batch_size(self) -> int:
        """Asked only for an implicit batch. Any other has the opt shapes of the calibration profile."""
        return 1

    def get_batch(self, names: list[str]) -> Sequence[Any] | None:
        """The address of each named input's next batch, or None after the last."""
        raise self._missing("get_batch")

    def read_calibration_cache(self) -> Any:
        return None

    def write_calibration_cache(self, cache: Any) -> None:
        pass


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.LEGACY_CALIBRATION

    def get_quantile(self) -> float:
        return 0.9999


class IProgressMonitor(Callback):
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        raise self._missing("phase_start")

    def step_complete(self, phase_name: str, step: int) -> bool:
        """Return False to cancel the build."""
        raise self._missing("step_complete")

    def phase_finish(self, phase_name: str) -> None:
        raise self._missing("phase_finish")


class IOutputAllocator(Callback):
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> Any:
        raise self._missing("reallocate_output")

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> Any:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        raise self._missing("notify_shape")


class IProfiler(Callback):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise self._missing("report_layer_time")


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name!r}: {ms:.6g}ms")


class IStreamReader(Callback):
    def read(self, size: int) -> bytes:
        raise self._missing("read")


class IStreamReaderV2(Callback):
    def read(self, size: int, stream: int) -> bytes:
        raise self._missing("read")


def content_of(source: Any) -> bytes:
    read: Callable[[], bytes]
    if isinstance(source, IStreamReader):
        read = functools.partial(source.read, _READ_BYTES)
    elif isinstance(source, IStreamReaderV2):
        read = functools.partial(source.read, _READ_BYTES, 0)
    else:
        return source if type(source) is bytes else bytes(memoryview(source))
    return b"".join(iter(lambda: read() or b"", b""))


class IStreamWriter(Callback):
    def write(self, data: bytes) -> int:
        """Gives the number of bytes that it took."""
        raise self._missing("write")


class IGpuAllocator(Callback):
    """It is never called."""


class IGpuAsyncAllocator(IGpuAllocator):
    pass
