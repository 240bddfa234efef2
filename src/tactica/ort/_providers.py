"""Reads execution providers and their options as the settings of a build."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tactica.errors import Error, ShapeError, log
from tactica.quantize.settings import Calibration
from tactica.runtime.discovery import open_device

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
_PROFILE_KEYS = [f"trt_profile_{which}_shapes" for which in ("min", "opt", "max")]
_SHAPE = re.compile(r"\s*(.+?):([0-9]+(?:x[0-9]+)*)\s*(?:,|$)")


def get_all_providers() -> list[str]:
    return [TENSORRT, CUDA, CPU]


@functools.cache
def get_device() -> str:
    return "CPU" if open_device("auto").shares_host_memory else "GPU"


def get_available_providers() -> list[str]:
    return [CPU] if get_device() == "CPU" else get_all_providers()


class Providers:
    """The first that is available picks the device."""

    def __init__(self, listed: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None) -> None:
        listed = listed or get_available_providers()
        if isinstance(listed, str) or (options and len(options) != len(listed)):
            raise Error("`providers` is a list of names or of (name, options), and `provider_options` is as long.")
        pairs = zip(listed, options, strict=True) if options else ((p, {}) if isinstance(p, str) else p for p in listed)
        asked = {name: {key: str(value) for key, value in (own or {}).items()} for name, own in pairs}
        available = [CPU] if list(asked) == [CPU] else get_available_providers()
        self.options = {name: own for name, own in asked.items() if name in available}
        self.options.setdefault(CPU, {})
        first = next(iter(self.options))
        if (wanted := next(iter(asked))) != first:
            log.warning("%s is not available here, so %s is used.", wanted, first)
        if first != CPU:
            self.options[first].setdefault("device_id", "0")
        self._given = asked.get(TENSORRT, {}) | self.options[first]
        self._may_narrow = first == TENSORRT
        self.device = "cpu" if first == CPU else f"cuda:{self._number('device_id')}"
        self.stream = self._number("user_compute_stream") if first != CPU else None
        self.cache_folder = self._given.get("trt_engine_cache_path") if self._is_on("trt_engine_cache_enable") else None

    def _is_on(self, key: str, default: str = "0") -> bool:
        value = self._given.get(key, default)
        if value.lower() not in ("0", "1", "false", "true"):
            raise Error(f"the provider option {key} is True or False, not {value!r}.")
        return value.lower() in ("1", "true")

    def _number(self, key: str) -> int | None:
        if (value := self._given.get(key)) is not None and not (value.isascii() and value.isdigit()):
            raise Error(f"the provider option {key} is a whole number, not {value!r}.")
        return None if value is None else int(value)

    def _shapes(self, key: str) -> dict[str, list[tuple[int, ...]]]:
        """An input that is named again starts another profile."""
        text, found = self._given.get(key, ""), dict[str, list[tuple[int, ...]]]()
        if _SHAPE.sub("", text).strip():
            raise ShapeError(f"{key} is {text!r}. Write NAME:1x3x224x224, with commas between inputs.")
        for name, dims in _SHAPE.findall(text):
            found.setdefault(name, []).append(tuple(map(int, dims.split("x"))))
        return found

    def profiles(self) -> list[dict[str, Any]]:
        three = list(map(self._shapes, _PROFILE_KEYS))
        counts = {len(shapes) for by_name in three for shapes in by_name.values()}
        if len(counts) > 1 or not three[0].keys() == three[1].keys() == three[2].keys():
            raise ShapeError(f"{', '.join(_PROFILE_KEYS)} must name the same inputs, each as many times.")
        return [{name: tuple(one[name][at] for one in three) for name in three[0]} for at in range(sum(counts))]

    def _calibration(self) -> Calibration | None:
        if not (table := self._given.get("trt_int8_calibration_table_name")):
            return None
        if not self._is_on("trt_int8_use_native_calibration_table"):
            raise Error(
                f"{table!r} is given as a table in onnxruntime's own format, which tactica does not read. Name the "
                "calibration.cache that was written beside it, and set trt_int8_use_native_calibration_table."
            )
        return Calibration(cache=os.path.join(self._given.get("trt_engine_cache_path", ""), table))

    def build_options(self) -> dict[str, Any]:
        """With no table, int8 is left to the model's own QuantizeLinear nodes."""
        narrow = [name for name in ("fp16", "bf16") if self._is_on(f"trt_{name}_enable") and self._may_narrow]
        precision = narrow[0] if narrow else "tf32" if self._is_on("use_tf32", "1") else "fp32"
        calibration = self._calibration() if self._is_on("trt_int8_enable") and self._may_narrow else None
        return {
            "device": self.device,
            "precision": "int8" if calibration else precision,
            "tf32": self._is_on("use_tf32", "1"),
            "calibration": calibration,
            "workspace": self._number("trt_max_workspace_size") or None,
            "effort": self._number("trt_builder_optimization_level") if self._may_narrow else None,
        }
