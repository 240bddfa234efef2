"""Finds the ranges of an eight-bit build, and holds the engine's outputs to fp32's."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tactica.errors import Error, ShapeError, listed
from tactica.ir.interface import Profile
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.signature import input_specs
from tactica.report import BuildReport, Progress

from . import cache, staleness
from .comparison import Distance, Reference, References, Runner, compared_tensors, largest_error, worst
from .layers import Layer, by_activation, find_layers
from .observer import Observer
from .quantizers import EIGHT_BIT
from .samples import read_samples
from .sensitivity import Search
from .settings import Calibration, CalibrationReport, Quantization

_MARGIN = 0.9
"""The search computes in fp32, so it aims this far below what the real engine may err."""
_MAX_BUILDS = 5
"""The last build keeps every layer in 16 bits."""
_QUANTIZING = ("Quant", "Dequant", "DynamicQuant", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")


class Calibrator:
    """Making one calibrates. Build an engine with its `quantization`, and again until it approves of the engine.

    `in_fp32` builds a recipe, for any shape, on the device of the build.
    """

    def __init__(
        self,
        recipe: Recipe,
        precision: str,
        calibration: Any,
        is_pinned: Callable[[str], object],
        in_fp32: Callable[[Recipe], Runner],
        progress: Progress | None,
        profile: Profile,
    ) -> None:
        self.quantization = Quantization()
        self._recipe, self._precision, self._in_fp32, self._progress = recipe, precision, in_fp32, progress
        self._settings = settings = calibration if isinstance(calibration, Calibration) else Calibration(calibration)
        self._report: CalibrationReport | None = None
        if precision not in EIGHT_BIT:
            if calibration is not None:
                raise Error(f"calibration is for the precisions int8 and fp8, not {precision!r}. Choose one of those.")
            return
        cached = cache.read(settings.cache)
        if settings.data is None and cached is None and not settings.ranges:
            self._refuse_unless_quantized()
            return
        layers = find_layers(recipe)
        self._readers, self._checksum = by_activation(layers), staleness.checksum(recipe, layers)
        self._references: list[Reference] = []
        self._elements: dict[str, int] = {}
        self._reads_cache = settings.data is None and cached is not None
        method, samples, found = settings.method, 0, Quantization()
        if settings.data is not None and layers:
            samples, found = self._measure(layers, profile)
        elif cached:
            method, found = cached.method or method, cached.quantization(self._readers, precision, self._checksum)
        self.quantization = self._with_given_ranges(found)
        ranges = self.quantization.ranges
        if layers and not ranges:
            raise Error(
                f"the given ranges name no tensor that a layer of this model reads, such as {layers[0].activation!r}. "
                "They may be another model's. Calibrate again with data."
            )
        self._report = CalibrationReport(method, ranges, 0 if ranges.keys() <= {*(settings.ranges or ())} else samples)
        self._layers = [layer for layer in layers if ranges.get(layer.activation) and not is_pinned(layer.label)]
        self._search: Search | None = None
        self._aim, self._builds = float(settings.max_error), 0
        self._simulated: dict[str, Distance] = {}
        if self._layers and self._references and self._references[0].expected:
            flops = {name: self._flops(readers) for name, readers in by_activation(self._layers).items()}
            dtype = EIGHT_BIT[precision]
            self._search = Search(recipe, self._layers, self.quantization, dtype, self._references, flops, progress)
            self._choose(_MARGIN)
        self._store()

    def _refuse_unless_quantized(self) -> None:
        model, path = self._recipe.model, self._settings.cache
        if any(node.op_type.startswith(_QUANTIZING) for node in graphs.all_nodes(model)):
            return
        missing = f" There is no cache at {os.fspath(path)!r}." if isinstance(path, (str, os.PathLike)) else ""
        raise Error(
            f"{self._precision} needs the range of each activation, and the model has no Q/DQ nodes.{missing} "
            "Give calibration data (a few batches of real inputs) or a calibration cache, or build in fp16."
        )

    def _with_given_ranges(self, found: Quantization) -> Quantization:
        given = self._settings.ranges or {}
        peaks = {**found.ranges, **given}
        ranges = {name: cache.as_cached(float(peaks[name])) for name in self._readers if name in peaks}
        channels = {
            name: {channel: cache.as_cached(peak) for channel, peak in limits.items()}
            for name, limits in found.channel_ranges.items()
            if name not in given
        }
        zero_points = {name: zero for name, zero in found.zero_points.items() if name not in given}
        return Quantization(ranges, channels, zero_points, found.unquantized)

    def _measure(self, layers: list[Layer], profile: Profile) -> tuple[int, Quantization]:
        """Run the data in fp32. Gives the number of samples, and the ranges."""
        settings, model = self._settings, copy.deepcopy(self._recipe.model)
        compared = compared_tensors(model, layers)
        drawn = [name for node in model.graph.node if graphs.is_random(node) for name in node.output if name]
        del model.graph.output[:]
        watched = dict.fromkeys((*compared, *drawn, *self._readers))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in watched)
        is_int8 = self._precision == "int8"
        observers = {name: Observer(readers, settings, is_int8) for name, readers in self._readers.items()}
        probe, references, count = self._in_fp32(dataclasses.replace(self._recipe, model=model)), References(), 0
        for label, sample in read_samples(settings.data, input_specs(model.graph), self._progress, profile):
            try:
                results = probe.run(sample)
            except ShapeError as error:
                raise ShapeError(f"calibration {label} does not suit the model: {error}") from None
            loudness = 0.0
            for name, observer in observers.items():
                values = np.asarray(results[name], np.float32)
                if not math.isfinite(peak := float(np.abs(values).max(initial=0))):
                    raise Error(f"calibration {label} makes {name!r} NaN or infinite in fp32. Check that sample.")
                observer.add(values)
                loudness += math.log(peak) if peak else 0.0
            references.add(sample, {n: results[n] for n in drawn}, {n: results[n] for n in compared}, loudness)
            count += 1
        if not count:
            raise Error("the calibration data is empty. Give at least one batch of real inputs.")
        self._references = references.kept()
        self._elements = {name: observer.elements for name, observer in observers.items()}
        found = {name: observer.ranges() for name, observer in observers.items()}
        return count, Quantization(
            {name: one.peak for name, one in found.items()},
            {name: one.channels for name, one in found.items() if one.channels},
            {name: one.zero_point for name, one in found.items() if one.zero_point},
        )

    def _flops(self, layers: list[Layer]) -> float:
        return sum(layer.flops_per_element * self._elements.get(layer.activation, 0) for layer in layers)

    def _choose(self, factor: float) -> None:
        """Lower the aim by a factor, and keep enough layers in 16 bits to reach it."""
        assert self._search is not None
        self._aim, self._builds = self._aim * factor, self._builds + 1
        limit = self._aim if self._builds < _MAX_BUILDS else -math.inf
        kept, self._simulated = self._search.choose(limit, self._in_fp32)
        in_order = tuple(name for name in self._readers if name in kept)
        self.quantization = dataclasses.replace(self.quantization, unquantized=in_order)

    def _store(self) -> None:
        report, path = self._report, self._settings.cache
        assert report is not None
        report.cache = cache.encode(report.method, self.quantization, self._precision, self._checksum)
        if report.ranges and not self._reads_cache and isinstance(path, (str, os.PathLike)):
            cache.write(path, report.cache, self._readers)

    def _distances(self, engine: Runner) -> dict[str, Distance]:
        """The engine's own where they can be had, and else the search's."""
        measured, skipped = [], False
        noisy = graphs.downstream(graphs.in_order(self._recipe.model.graph.node), graphs.is_random)
        for reference in self._references:
            try:
                results = engine.run(reference.inputs)
            except ShapeError:  # A calibration batch need not lie within the engine's profiles.
                skipped = True
            else:
                measured.append(reference.distances({name: x for name, x in results.items() if name not in noisy}))
        return worst([*measured, self._simulated]) if skipped else self._simulated | worst(measured)

    def approve(self, engine: Runner, build: BuildReport) -> bool:
        """Whether its outputs hold. If not, `quantization` now has more layers in 16 bits, or this raises."""
        if (report := self._report) is None:
            return True
        distances, most = self._distances(engine), self._settings.max_error
        kept = [layer for layer in self._layers if layer.activation in self.quantization.unquantized]
        if largest_error(distances) > most:
            if self._search is None or len(kept) == len(self._layers):
                name = max(distances, key=lambda name: distances[name].error)
                raise Error(
                    f"even with no layer in {self._precision}, {name!r} has a relative error of "
                    f"{distances[name].error:.2g} (cosine {distances[name].cosine:.4f}) against fp32, and max_error is "
                    f"{most:g}. So fp16 does not suit this model: pin its sensitive nodes to fp32, or build in tf32."
                )
            self._aim = min(self._aim, largest_error(self._simulated))
            self._choose(_MARGIN * most / largest_error(distances))
            self._store()
            return False
        build.calibration = report
        report.compared, report.harm = len(self._references), self._search.harm if self._search else {}
        report.cosine = {name: distance.cosine for name, distance in distances.items()}
        report.relative_error = {name: distance.error for name, distance in distances.items()}
        report.kept_in_16_bits = [layer.label for layer in kept]
        if total := sum(map(self._flops, self._readers.values())):
            report.eight_bit_share = (self._flops(self._layers) - self._flops(kept)) / total
        if not report.ranges:
            build.fall_back(f"No layer of this model suits {self._precision}, so none is quantized.")
        elif not distances:
            reason = "no output can be compared" if self._references else "there is no calibration data"
            build.fall_back(f"The error of {self._precision} against fp32 was not measured, since {reason}.")
        if kept:
            build.fall_back(
                f"16 bits are kept for {len(kept)} of {len(self._layers)} layers, since the outputs would not hold "
                f"in {self._precision}: {listed(report.kept_in_16_bits)}."
            )
        return True
