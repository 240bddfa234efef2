"""Finds the ranges of an eight-bit build, and measures what the rounding costs."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx

from tactica.errors import Error, ShapeError
from tactica.ir import dtypes
from tactica.ir.interface import Profile
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.signature import input_ports
from tactica.report import BuildReport, Progress
from tactica.runtime.files import replacing

from .histogram import Histogram
from .quantizers import EIGHT_BIT, find_sites
from .samples import read_samples
from .settings import Calibration, CalibrationReport, as_cached, parse_cache

_COMPARED_SAMPLES = 8
_GOOD_COSINE = 0.99
_QUANTIZING = ("Quant", "Dequant", "DynamicQuant", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")
_Arrays: TypeAlias = dict[str, Any]
_log = logging.getLogger("tactica")


class _Runner(Protocol):
    def run(self, inputs: Mapping[str, Any]) -> _Arrays: ...


def _similarity(got: Any, wanted: Any) -> tuple[float, float]:
    """The cosine and the relative error. Infinities and NaNs must agree, and then do not count."""
    a, b = (np.asarray(array).astype(np.float64).reshape(-1) for array in (got, wanted))
    finite = np.isfinite(b)
    if not np.array_equal(np.isfinite(a), finite):
        return 0.0, float("inf")
    a, b = a[finite], b[finite]
    own, length, apart = (float(np.linalg.norm(vector)) for vector in (a, b, a - b))
    if apart == 0:
        return 1.0, 0.0
    return float(a @ b) / (own * length) if own * length else 0.0, apart / length if length else float("inf")


class Calibrator:
    """Making one calibrates. `in_fp32` builds a recipe, for any shape, on the device of the build."""

    def __init__(
        self,
        recipe: Recipe,
        precision: str,
        calibration: Any,
        in_fp32: Callable[[Recipe], _Runner],
        progress: Progress | None = None,
        profile: Profile | None = None,
    ) -> None:
        self._profile = profile
        self.ranges: dict[str, float] = {}
        self._recipe, self._precision, self._progress = recipe, precision, progress
        self._kept: list[tuple[_Arrays, _Arrays]] = []
        self._report: CalibrationReport | None = None
        self._settings = settings = calibration if isinstance(calibration, Calibration) else Calibration(calibration)
        if not isinstance(precision, str) or precision not in EIGHT_BIT:
            if calibration is not None:
                raise Error(f"calibration is for the precisions int8 and fp8, not {precision!r}. Choose one of those.")
            return
        cached = self._read_cache()
        if settings.data is None and cached is None and not settings.ranges:
            self._refuse_unless_quantized()
            return
        method, given = cached or (None, {})
        given = {**given, **(settings.ranges or {})}
        names = list(dict.fromkeys(site.activation for site in find_sites(recipe)))
        unknown = [name for name in names if name not in given]
        if names and settings.data is None and unknown == names:
            raise Error(
                f"the given ranges name no tensor that a product of this model reads, such as {names[0]!r}. "
                "They may be another model's. Calibrate again with data."
            )
        samples, measured = self._measure(unknown, in_fp32) if names and settings.data is not None else (0, {})
        found = {**measured, **given}
        self.ranges = {name: as_cached(float(found[name])) for name in names if name in found}
        self._report = CalibrationReport(method or settings.method, self.ranges, samples if measured else 0)
        if cached is None and self.ranges and isinstance(settings.cache, (str, os.PathLike)):
            self._write_cache(settings.cache, self._report.cache)

    def _refuse_unless_quantized(self) -> None:
        model, cache = self._recipe.model, self._settings.cache
        nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
        for node in nodes:
            nodes.extend(inner for attribute in node.attribute for inner in attribute.g.node)
            if node.op_type.startswith(_QUANTIZING):
                return
        missing = f" There is no cache at {os.fspath(cache)!r}." if isinstance(cache, (str, os.PathLike)) else ""
        raise Error(
            f"{self._precision} needs the range of each activation, and the model has no Q/DQ nodes.{missing} "
            "Give calibration data (a few batches of real inputs) or a calibration cache, or build in fp16."
        )

    def _read_cache(self) -> tuple[str | None, dict[str, float]] | None:
        cache = self._settings.cache
        if not isinstance(cache, (str, os.PathLike)):
            return parse_cache(bytes(cache), "the calibration cache") if cache else None
        try:
            content = Path(cache).expanduser().read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Error(f"cannot read the calibration cache {os.fspath(cache)!r}: {error.strerror}.") from None
        if content and self._settings.data is not None:
            _log.warning("The ranges in %r come before the data. Remove it to calibrate anew.", os.fspath(cache))
        return parse_cache(content, repr(os.fspath(cache))) if content else None

    @staticmethod
    def _write_cache(path: str | os.PathLike[str], content: bytes) -> None:
        try:
            with replacing(Path(path).expanduser()) as file:
                file.write(content)
        except OSError as error:
            raise Error(f"cannot write the calibration cache {os.fspath(path)!r}: {error.strerror}.") from None

    def _measure(self, names: list[str], in_fp32: Callable[[Recipe], _Runner]) -> tuple[int, dict[str, float]]:
        settings, model = self._settings, onnx.ModelProto()
        model.CopyFrom(self._recipe.model)
        outputs = [value.name for value in model.graph.output]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        histograms = {name: Histogram() for name in names}
        probe, count = in_fp32(dataclasses.replace(self._recipe, model=model)), 0
        for label, sample in read_samples(settings.data, input_ports(model.graph), self._progress, self._profile):
            try:
                results = probe.run(sample)
            except ShapeError as error:
                raise ShapeError(f"calibration {label} does not suit the model: {error}") from None
            for name, histogram in histograms.items():
                magnitudes = np.abs(np.asarray(results[name], np.float32))
                if not np.isfinite(magnitudes.max(initial=0)):
                    raise Error(f"calibration {label} makes {name!r} NaN or infinite in fp32. Check that sample.")
                histogram.add(magnitudes, settings.method != "minmax")
            count += 1
            if count <= _COMPARED_SAMPLES:
                self._kept.append((sample, {name: results[name] for name in outputs}))
            elif not names:
                break
        if not count:
            raise Error("the calibration data is empty. Give at least one batch of real inputs.")
        return count, {name: self._limit(histogram) for name, histogram in histograms.items()}

    def _limit(self, histogram: Histogram) -> float:
        if self._settings.method == "percentile":
            return histogram.percentile(self._settings.percentile)
        return histogram.entropy() if self._settings.method == "entropy" else histogram.peak

    def assess(self, engine: _Runner, build: BuildReport) -> None:
        """Compare the engine with fp32 on the first samples, and put the result in its report."""
        if (report := self._report) is None:
            return
        build.calibration = report
        if not self.ranges:
            build.fall_back(f"No product of this model suits {self._precision}, so none is quantized.")
        for sample, expected in self._kept:
            try:
                results = engine.run(sample)
            except ShapeError as error:  # Calibration batches need not lie within the engine's profiles.
                build.fall_back(f"The error against fp32 was not measured on every sample: {error}")
                continue
            report.compared += 1
            for name, wanted in expected.items():
                dtype = dtypes.from_numpy(wanted.dtype) if isinstance(wanted, np.ndarray) else None
                if dtype is None or not dtype.is_float:
                    continue
                if results[name].shape != wanted.shape:
                    build.fall_back(f"Output {name!r} has another shape in {self._precision} than in fp32.")
                    continue
                cosine, distance = _similarity(results[name], wanted)
                report.cosine[name] = min(cosine, report.cosine.get(name, 1.0))
                report.relative_error[name] = max(distance, report.relative_error.get(name, 0.0))
        self._kept.clear()
        for name, cosine in report.cosine.items():
            if cosine < _GOOD_COSINE:
                build.fall_back(
                    f"In {self._precision}, output {name!r} has a cosine similarity of only {cosine:.3f} to fp32. "
                    "Try another calibration method or more data, pin the sensitive nodes to fp16, or build in fp16."
                )
