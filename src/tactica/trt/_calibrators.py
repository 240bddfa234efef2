"""The bases of a script's INT8 calibrator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._base import Callback
from ._enums import CalibrationAlgoType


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
