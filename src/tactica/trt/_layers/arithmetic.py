"""Layers that compute: element by element, along axes, and as matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._enums import (
    ActivationType,
    CumulativeOperation,
    DataType,
    ElementWiseOperation,
    MatrixOperation,
    ReduceOperation,
    ScaleMode,
    UnaryOperation,
    numpy_type,
)
from .records import ILayer, Setting, flat
from .writer import Value, Writer, axes_of, axis_of, channel_axis, is_float, type_code, widest

# TensorRT's headers give no defaults. Its parser leaves SOFTPLUS's unset, so those are 1, and the rest are ONNX's.
_ALPHA_AND_BETA = {
    "LEAKY_RELU": (0.01, 0.0),
    "ELU": (1.0, 0.0),
    "SELU": (1.6732632423543772, 1.0507009873554805),
    "SOFTPLUS": (1.0, 1.0),
    "CLIP": (-math.inf, math.inf),
    "HARD_SIGMOID": (0.2, 0.5),
    "SCALED_TANH": (1.0, 1.0),
    "THRESHOLDED_RELU": (1.0, 0.0),
}
_OPERATORS = {"SUM": "Add", "PROD": "Mul", "RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}


def _operator(member: Any) -> str:
    return _OPERATORS.get(member.name) or member.name.title().replace("_", "")


class IActivationLayer(ILayer):
    type = Setting(ActivationType)
    alpha = Setting(float, lambda self: _ALPHA_AND_BETA.get(self.type.name, (0.0, 0.0))[0])
    beta = Setting(float, lambda self: _ALPHA_AND_BETA.get(self.type.name, (0.0, 0.0))[1])

    def _write(self, w: Writer, x: Value) -> str:
        alpha, beta = self.alpha, self.beta

        def times(name: str, factor: float) -> str:
            return name if factor == 1 else w.Mul(name, w.constant(factor, x.dtype))

        match self.type.name:
            case "LEAKY_RELU" | "ELU" | "THRESHOLDED_RELU":
                return w.node(_operator(self.type), [x], alpha=alpha)[0]
            case "SELU":
                return w.Selu(x, alpha=alpha, gamma=beta)
            case "HARD_SIGMOID":
                return w.HardSigmoid(x, alpha=alpha, beta=beta)
            case "SOFTPLUS":
                return times(w.Softplus(times(x, beta)), alpha)
            case "SCALED_TANH":
                return times(w.Tanh(times(x, beta)), alpha)
            case "CLIP":
                return w.Clip(x, *(None if math.isinf(end) else w.constant(end, x.dtype) for end in (alpha, beta)))
            case "GELU_ERF" | "GELU_TANH":
                return w.Gelu(x, approximate="tanh" if self.type == ActivationType.GELU_TANH else "none")
        return w.node(_operator(self.type), [x])[0]


class IUnaryLayer(ILayer):
    op = Setting(UnaryOperation)

    def _write(self, w: Writer, x: Value) -> str:
        return w.node(_operator(self.op), [x])[0]


class IElementWiseLayer(ILayer):
    op = Setting(ElementWiseOperation)

    def _write(self, w: Writer, first: Value, second: Value) -> str:
        a, b = w.alike(first, second)
        if self.op != ElementWiseOperation.FLOOR_DIV:
            return w.node(_operator(self.op), [a, b])[0]
        return w.Floor(w.Div(a, b)) if is_float(first.dtype) else w.Div(w.Sub(a, w.Mod(a, b)), b)


class IParametricReLULayer(ILayer):
    def _write(self, w: Writer, x: Value, slopes: Value) -> str:
        return w.PRelu(*w.alike(x, slopes))


class ISelectLayer(ILayer):
    def _write(self, w: Writer, condition: Value, then: Value, otherwise: Value) -> str:
        return w.Where(condition, *w.alike(then, otherwise))


class IScaleLayer(ILayer):
    mode = Setting(ScaleMode)
    shift, scale, power = Setting(flat), Setting(flat), Setting(flat)
    channel_axis = Setting(int, lambda self: channel_axis(len(self._inputs[0].shape)))

    def _write(self, w: Writer, x: Value) -> str:
        shape: list[int] = []
        if self.mode != ScaleMode.UNIFORM:
            if not 0 <= self.channel_axis < x.rank:
                raise ValueError(f"its channel_axis {self.channel_axis} is out of range for rank {x.rank}")
            shape = [extent or -1 for extent in x.shape[self.channel_axis :]]
            shape[1:] = shape[1:] if self.mode == ScaleMode.ELEMENTWISE else [1] * len(shape[1:])
        steps = [("Mul", "SCALE", self.scale), ("Add", "SHIFT", self.shift), ("Pow", "POWER", self.power)]
        dtype = widest([x.dtype, *(array.dtype for _, _, array in steps if array.size)])
        y = w.cast(x, dtype)
        for operator, role, array in steps:
            # Builders pass ones for a power that they do not want.
            if array.size and not (role == "POWER" and np.all(array == 1)):
                y = w.node(operator, [y, self._weight(w, role, array, shape, dtype)])[0]
        return y


class ISoftMaxLayer(ILayer):
    axes = Setting(int, lambda self: 1 << channel_axis(len(self._inputs[0].shape)))

    def _write(self, w: Writer, x: Value) -> str:
        return w.Softmax(x, axis=axis_of(self.axes, x.rank))


class IRaggedSoftMaxLayer(ILayer):
    def _write(self, w: Writer, x: Value, bounds: Value) -> str:
        positions = w.Range(w.constant(0), w.reshape(w.dims(x, -1)), w.constant(1))
        inside = w.Less(positions, w.integers(bounds))
        shares = w.Softmax(w.Where(inside, x, w.constant(-math.inf, x.dtype)), axis=-1)
        return w.Where(inside, shares, w.constant(0, x.dtype))


class IReduceLayer(ILayer):
    op, axes, keep_dims = Setting(ReduceOperation), Setting(int), Setting(bool)

    def _write(self, w: Writer, x: Value) -> str:
        operator = "ReduceMean" if self.op == ReduceOperation.AVG else f"Reduce{self.op.name.title()}"
        axes = axes_of(self.axes, x.rank)
        return w.node(operator, [x, w.constant(axes)], keepdims=int(self.keep_dims))[0] if axes else x


class ICumulativeLayer(ILayer):
    op, exclusive, reverse = Setting(CumulativeOperation), Setting(bool), Setting(bool)

    def _write(self, w: Writer, x: Value, axis: Value) -> str:
        return w.CumSum(x, axis, exclusive=int(self.exclusive), reverse=int(self.reverse))


class INormalizationLayer(ILayer):
    axes, is_v2 = Setting(int), Setting(bool, False)
    epsilon, num_groups = Setting(float, 1e-5), Setting(int, 1)
    compute_precision = Setting(DataType, DataType.FLOAT)

    def _write(self, w: Writer, x: Value, scale: Value, bias: Value) -> str:
        data, *affine = w.alike(x, scale, bias)
        if self.num_groups != 1:
            if not self.is_v2:  # The first version has a scale and a bias for each group.
                shape = w.Concat(w.constant([1]), w.Div(w.dims(x, 1, 2), w.constant([self.num_groups])), axis=0)
                affine = [w.Expand(w.reshape(name, -1, 1), shape) for name in affine]
            affine = [w.reshape(name, -1) for name in affine]
            return w.GroupNormalization(data, *affine, num_groups=self.num_groups, epsilon=self.epsilon)
        if not (axes := axes_of(self.axes, x.rank)):
            raise ValueError("its axes are an empty mask")
        order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
        aligned = (w.unsqueeze(name, range(x.rank - v.rank)) for name, v in zip(affine, (scale, bias), strict=True))
        inputs = [w.transpose(name, order) for name in (data, *aligned)]
        return w.untranspose(w.LayerNormalization(*inputs, axis=-len(axes), epsilon=self.epsilon), order)


class IMatrixMultiplyLayer(ILayer):
    op0, op1 = Setting(MatrixOperation), Setting(MatrixOperation)

    def _write(self, w: Writer, first: Value, second: Value) -> str:
        operands, added = w.alike(first, second), []
        for at, (x, op, axis) in enumerate([(first, self.op0, -2), (second, self.op1, -1)]):
            if op == MatrixOperation.VECTOR:
                operands[at] = w.unsqueeze(operands[at], [axis])
                added.append(axis)
            elif x.rank < 2:
                raise ValueError(f"its input {at} is no matrix; use MatrixOperation.VECTOR")
            elif op == MatrixOperation.TRANSPOSE:
                operands[at] = w.transpose(operands[at], [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        y = w.MatMul(*operands)
        return w.Squeeze(y, w.constant(added)) if added else y


class IEinsumLayer(ILayer):
    equation = Setting(str)

    def _write(self, w: Writer, *inputs: Value) -> str:
        return w.Einsum(*w.alike(*inputs), equation=self.equation)


class IIdentityLayer(ILayer):
    _CONVERTS = True

    def _write(self, w: Writer, x: Value) -> str:
        dtype = self._output_types.get(0) or self._outputs[0]._dtype
        # An int8 output of a float layer asks for quantization, which is the builder's to decide.
        if dtype is None or (dtype == DataType.INT8 and is_float(x.dtype)):
            return x
        return w.cast(x, numpy_type(dtype))


class ICastLayer(ILayer):
    to_type = Setting(DataType)

    def _write(self, w: Writer, x: Value) -> str:
        return w.cast(x, numpy_type(self.to_type))


class _Quantizer(ILayer):
    axis = Setting(int, -1)
    _MOST_INPUTS = 3

    def _operands(self, w: Writer, x: Value, scale: Value, zero: Value | None, levels: Any) -> tuple[list[str], Any]:
        """The scale and the zero point, and the attributes that spread them over the input."""
        operands: list[str] = [scale]
        source = self._inputs[2]._layer if zero is not None and self._inputs[2] is not None else None
        if zero is not None and (source is None or np.any(source._settings.get("weights", 1))):
            operands.append(w.cast(zero, levels))
        if all(extent == 1 for extent in scale.shape):
            return [w.reshape(name) if scale.rank else name for name in operands], {}
        if scale.rank == 1:
            if self.axis < 0:
                raise ValueError("it has a scale for each channel, so its axis must be set")
            return operands, {"axis": self.axis}
        blocks = [(at, n, k) for at, (n, k) in enumerate(zip(x.shape, scale.shape, strict=False)) if n and k and n != k]
        if scale.rank != x.rank or len(blocks) != 1:
            raise ValueError("its scale must be one number, one for each channel, or one for each block of one axis")
        ((axis, extent, count),) = blocks
        return operands, {"axis": axis, "block_size": -(-extent // count)}


class IQuantizeLayer(_Quantizer):
    _CONVERTS = True
    to_type = Setting(DataType, lambda self: self._output_types.get(0, DataType.INT8))

    def _write(self, w: Writer, x: Value, scale: Value, zero: Value | None = None) -> str:
        levels = numpy_type(self.to_type)
        operands, spread = self._operands(w, x, scale, zero, levels)
        return w.QuantizeLinear(x, *operands, output_dtype=type_code(levels), **spread)


class IDequantizeLayer(_Quantizer):
    to_type = Setting(DataType, DataType.FLOAT)

    def _write(self, w: Writer, x: Value, scale: Value, zero: Value | None = None) -> str:
        operands, spread = self._operands(w, x, scale, zero, x.dtype)
        return w.DequantizeLinear(x, *operands, output_dtype=type_code(numpy_type(self.to_type)), **spread)
