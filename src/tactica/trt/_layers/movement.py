"""Layers that make, move or resample elements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import numpy_helper

from .._base import version8
from .._enums import (
    DataType,
    FillOperation,
    InterpolationMode,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    numpy_type,
)
from .._values import Dims, Permutation
from .records import ILayer, Setting, flat
from .writer import Value, Writer, channel_axis, type_code

_SLICE_MODES = {"STRICT_BOUNDS": "strict", "WRAP": "wrap", "CLAMP": "edge", "FILL": "constant", "REFLECT": "reflect"}
_GRID_MODES = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
_ROUNDINGS = {"HALF_UP": "round_prefer_ceil", "HALF_DOWN": "round_prefer_floor", "FLOOR": "floor", "CEIL": "ceil"}


class IConstantLayer(ILayer):
    shape, weights = Setting(Dims), Setting(flat)

    def _write(self, w: Writer) -> str:
        if min(self.shape, default=0) < 0:
            raise ValueError(f"its shape {self.shape} has a negative size")
        return self._weight(w, "", self.weights, list(self.shape))


class IShapeLayer(ILayer):
    def _write(self, w: Writer, x: Value) -> str:
        return w.Shape(x)


def _number(value: Any) -> Any:
    """An integer stays one, since a float cannot hold every int64."""
    return int(value) if isinstance(value, (int, np.integer)) else float(value)


class IFillLayer(ILayer):
    _MOST_INPUTS = 3
    _CONVERTS = True
    shape, operation = Setting(Dims, replaces=0), Setting(FillOperation)
    alpha, beta = Setting(_number, 0.0, replaces=1), Setting(_number, 1.0, replaces=2)
    to_type = Setting(DataType, lambda self: self._output_types.get(0, DataType.FLOAT))

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int) and isinstance(self.beta, int)

    def _write(
        self, w: Writer, dims: Value | None = None, alpha: Value | None = None, beta: Value | None = None
    ) -> str:
        shape, dtype = w.reshape(w.integers(dims, self.shape), -1), numpy_type(self.to_type)
        wide = np.dtype(np.float32) if dtype.itemsize < 4 else dtype  # 16 bits cannot count far.
        a, b = (
            w.constant(n, wide) if x is None else w.cast(x, wide) for x, n in [(alpha, self.alpha), (beta, self.beta)]
        )
        if self.operation == FillOperation.LINSPACE:
            if (rank := len(self.shape) if dims is None else (*dims.shape, 1)[0]) is None:
                raise ValueError("the length of its shape input must be fixed")
            y, steps = w.Expand(w.reshape(a), shape), w.Expand(b, w.constant([rank]))
            for axis in range(rank):
                counted = w.Range(w.constant(0), w.Gather(shape, w.constant(axis)), w.constant(1))
                line = w.Mul(w.Cast(counted, to=type_code(wide)), w.Gather(steps, w.constant(axis)))
                y = w.Add(y, w.unsqueeze(line, range(1, rank - axis)))
        else:
            like = w.ConstantOfShape(shape, value=numpy_helper.from_array(np.zeros(1, wide)))
            is_uniform = self.operation == FillOperation.RANDOM_UNIFORM
            drawn, spread = (w.RandomUniformLike(like), w.Sub(b, a)) if is_uniform else (w.RandomNormalLike(like), b)
            y = w.Add(w.Mul(drawn, spread), a)
        return y if wide == dtype else w.Cast(y, to=type_code(dtype))


class IConcatenationLayer(ILayer):
    axis = Setting(int, lambda self: channel_axis(len(self._inputs[0].shape)))

    def _write(self, w: Writer, *inputs: Value) -> str:
        return w.Concat(*w.alike(*inputs), axis=self.axis)


class IShuffleLayer(ILayer):
    _MOST_INPUTS = 2
    first_transpose, second_transpose = Setting(Permutation, ()), Setting(Permutation, ())
    reshape_dims = Setting(Dims, replaces=1)
    zero_is_placeholder = Setting(bool, True)

    def _write(self, w: Writer, x: Value, dims: Value | None = None) -> str:
        y, rank = w.transpose(x, self.first_transpose._order(x.rank)), x.rank
        if dims is not None or "reshape_dims" in self._settings:
            length = len(self.reshape_dims) if dims is None else dims.shape[0] if dims.rank == 1 else None
            if length is None:
                raise ValueError("its shape input must be a list of fixed length")
            y, rank = (
                w.Reshape(y, w.integers(dims, self.reshape_dims), allowzero=int(not self.zero_is_placeholder)),
                length,
            )
        return w.transpose(y, self.second_transpose._order(rank))


class ISqueezeLayer(ILayer):
    def _write(self, w: Writer, x: Value, axes: Value) -> str:
        return x if axes.shape == (0,) else w.Squeeze(x, w.integers(axes))


class IUnsqueezeLayer(ILayer):
    def _write(self, w: Writer, x: Value, axes: Value) -> str:
        return w.Unsqueeze(x, w.integers(axes))


class ISliceLayer(ILayer):
    _MOST_INPUTS = 6
    start, shape, stride = Setting(Dims, replaces=1), Setting(Dims, replaces=2), Setting(Dims, replaces=3)
    axes = Setting(Dims, replaces=5)
    mode = Setting(SampleMode, SampleMode.STRICT_BOUNDS)

    def _write(self, w: Writer, x: Value, *others: Value | None) -> str:
        start, shape, stride, fill, axes = [*others] + [None] * (5 - len(others))
        lists = w.integers(start, self.start), w.integers(shape, self.shape), w.integers(stride, self.stride)
        chosen = w.integers(axes, self.axes) if axes is not None or "axes" in self._settings else None
        return w.sample(x, *lists, fill and w.cast(fill, x.dtype), chosen, mode=_SLICE_MODES[self.mode.name])


def _floats(values: Iterable[float]) -> list[float]:
    return list(map(float, values))


class IResizeLayer(ILayer):
    _MOST_INPUTS = 2
    _shape, _scales = Setting(Dims, replaces=1), Setting(_floats, [])
    resize_mode = Setting(InterpolationMode, InterpolationMode.NEAREST)
    coordinate_transformation = Setting(ResizeCoordinateTransformation, ResizeCoordinateTransformation.ASYMMETRIC)
    selector_for_single_pixel = Setting(ResizeSelector, ResizeSelector.FORMULA)
    nearest_rounding = Setting(ResizeRoundMode, ResizeRoundMode.FLOOR)
    exclude_outside, cubic_coeff = Setting(int, 0), Setting(float, -0.75)
    scales = property(lambda self: list(self._scales), lambda self, scales: setattr(self, "_scales", scales))

    @property
    def shape(self) -> Any:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._shape, self._scales = shape, []

    def _align(self, aligned: bool) -> None:
        self.coordinate_transformation = ResizeCoordinateTransformation["ALIGN_CORNERS" if aligned else "ASYMMETRIC"]

    align_corners = version8("coordinate_transformation")(
        property(lambda self: self.coordinate_transformation.name == "ALIGN_CORNERS", _align)
    )

    def _write(self, w: Writer, x: Value, dims: Value | None = None) -> str:
        coordinates, scales, sizes = self.coordinate_transformation.name.lower(), None, None
        if coordinates == "half_pixel" and self.selector_for_single_pixel == ResizeSelector.UPPER:
            coordinates = "pytorch_half_pixel"
        if dims is not None or not self._scales:
            if dims is None and "_shape" not in self._settings:
                raise ValueError("it has neither a shape nor scales")
            sizes = w.integers(dims, self._shape)
        elif len(self._scales) != x.rank:
            raise ValueError(f"it has {len(self._scales)} scales for {x.rank} axes")
        elif all(map(float.is_integer, self._scales)):
            scales = w.constant(self._scales, np.float32)
        else:  # TensorRT maps coordinates by the two lengths, and ONNX by the scale itself.
            stretched = w.Mul(w.Cast(w.Shape(x), to=type_code(np.float32)), w.constant(self._scales, np.float32))
            sizes = w.Cast(w.Floor(stretched), to=type_code(np.int64))
        return w.Resize(
            *(x, None, scales, sizes),
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=coordinates,
            nearest_mode=_ROUNDINGS[self.nearest_rounding.name],
            cubic_coeff_a=self.cubic_coeff,
            exclude_outside=self.exclude_outside,
        )


class IGridSampleLayer(ILayer):
    interpolation_mode = Setting(InterpolationMode, InterpolationMode.LINEAR)
    align_corners, sample_mode = Setting(bool, False), Setting(SampleMode, SampleMode.FILL)

    def _write(self, w: Writer, x: Value, grid: Value) -> str:
        if (outside := _GRID_MODES.get(self.sample_mode.name)) is None:
            raise ValueError(f"its sample_mode is one of {', '.join(_GRID_MODES)}, not {self.sample_mode.name}")
        mode = self.interpolation_mode.name.lower()
        return w.GridSample(x, grid, mode=mode, padding_mode=outside, align_corners=int(self.align_corners))


class IReverseSequenceLayer(ILayer):
    batch_axis, sequence_axis = Setting(int, 1), Setting(int, 0)

    def _write(self, w: Writer, x: Value, lengths: Value) -> str:
        order = list(dict.fromkeys([self.sequence_axis, self.batch_axis, *range(x.rank)]))
        if len(order) != x.rank or self.batch_axis == self.sequence_axis:
            raise ValueError(f"its axes {self.batch_axis} and {self.sequence_axis} must differ and fit rank {x.rank}")
        return w.untranspose(w.ReverseSequence(w.transpose(x, order), w.integers(lengths)), order)
