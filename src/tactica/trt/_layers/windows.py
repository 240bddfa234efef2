"""Layers that slide a window or hold a matrix: convolutions, pools, padding and their like."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .._base import alias, version8
from .._enums import PaddingMode, PoolingType
from .._values import Dims
from .records import ILayer, Setting, flat
from .writer import Value, Writer, widest


def _batched(w: Writer, x: Value, name: str, spatial: int, apply: Callable[[str], str]) -> str:
    """ONNX has one batch dim before the channels, and TensorRT any number."""
    leading = x.rank - spatial - 1
    if leading < 0:
        raise ValueError(f"its input needs channels and {spatial} spatial dims")
    if leading == 1:
        return apply(name)
    if leading == 0:
        return w.Squeeze(apply(w.unsqueeze(name, [0])), w.constant([0]))
    y = apply(w.reshape(name, -1, w.dims(x, leading)))
    return w.reshape(y, w.dims(x, 0, leading), w.dims(y, 1))


def _old(name: str) -> Any:
    return version8(name)(alias(name))


class _Window(ILayer):
    stride_nd = Setting(Dims, lambda self: [1] * len(self._taps))
    pre_padding = Setting(Dims, lambda self: [0] * len(self._taps))
    post_padding = Setting(Dims, lambda self: [0] * len(self._taps))
    padding_mode = Setting(PaddingMode, PaddingMode.EXPLICIT_ROUND_DOWN)
    stride, padding = _old("stride_nd"), _old("padding_nd")

    @property
    def _taps(self) -> list[int]:
        return list(self._settings.get("kernel_size_nd") or self._settings["window_size_nd"])

    @property
    def padding_nd(self) -> Dims:
        return self.pre_padding  # type: ignore[no-any-return]

    @padding_nd.setter
    def padding_nd(self, padding: Any) -> None:
        self.pre_padding = self.post_padding = padding

    def _geometry(self) -> dict[str, Any]:
        for name in ("stride_nd", "pre_padding", "post_padding"):
            if len(given := getattr(self, name)) != len(self._taps):
                raise ValueError(f"its {name} is {given}, but its window is {tuple(self._taps)}")
        shared = {"kernel_shape": self._taps, "strides": list(self.stride_nd)}
        if self.padding_mode.name.startswith("SAME"):
            return shared | {"auto_pad": self.padding_mode.name}
        return shared | {"pads": [*self.pre_padding, *self.post_padding]}


class _Filters(_Window):
    kernel_size_nd = Setting(Dims)
    num_output_maps = Setting(int)
    kernel = Setting(flat)
    bias = Setting(flat)
    num_groups = Setting(int, 1)
    dilation_nd = Setting(Dims, lambda self: [1] * len(self._taps))
    kernel_size, dilation = _old("kernel_size_nd"), _old("dilation_nd")
    _MOST_INPUTS = 3

    def _form(self, channels: int, geometry: dict[str, Any]) -> tuple[str, list[int]]:
        """The operator and the first two dims of its weights. It may amend the geometry."""
        raise NotImplementedError

    def _write(self, w: Writer, x: Value, kernel: Value | None = None, bias: Value | None = None) -> str:
        if self.num_groups < 1 or self.num_output_maps % self.num_groups:
            raise ValueError(f"its {self.num_output_maps} output maps do not divide into {self.num_groups} groups")
        geometry: dict[str, Any] = self._geometry() | {"dilations": list(self.dilation_nd), "group": self.num_groups}
        channels = x.shape[-len(self._taps) - 1] if x.rank > len(self._taps) else None
        operator, leading = self._form(channels or 0, geometry)
        shape = [*(extent or -1 for extent in leading), *self._taps]
        dtype = widest([x.dtype, (self.kernel if kernel is None else kernel).dtype])
        if kernel is None:
            inputs = [self._weight(w, "KERNEL", self.kernel, shape, dtype)]
        else:
            inputs = [w.cast(kernel, dtype) if kernel.rank == len(shape) else w.reshape(w.cast(kernel, dtype), *shape)]
        if bias is not None:
            inputs.append(w.reshape(w.cast(bias, dtype), -1))
        elif self.bias.size:
            inputs.append(self._weight(w, "BIAS", self.bias, [self.num_output_maps], dtype))
        return _batched(
            w, x, w.cast(x, dtype), len(self._taps), lambda x: w.node(operator, [x, *inputs], **geometry)[0]
        )


class IConvolutionLayer(_Filters):
    def _form(self, channels: int, geometry: dict[str, Any]) -> tuple[str, list[int]]:
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            ends = (after + stride - 1 for after, stride in zip(self.post_padding, self.stride_nd, strict=True))
            geometry["pads"] = [*self.pre_padding, *ends]
        return "Conv", [self.num_output_maps, channels // self.num_groups]


class IDeconvolutionLayer(_Filters):
    def _form(self, channels: int, geometry: dict[str, Any]) -> tuple[str, list[int]]:
        if mode := geometry.pop("auto_pad", None):  # ONNX would lengthen the result where the stride exceeds the reach.
            axes = zip(self._taps, self.dilation_nd, self.stride_nd, strict=True)
            cuts = [max((taps - 1) * gap + 1 - stride, 0) for taps, gap, stride in axes]
            less, more = [cut // 2 for cut in cuts], [cut - cut // 2 for cut in cuts]
            geometry["pads"] = less + more if mode == "SAME_UPPER" else more + less
        return "ConvTranspose", [channels, self.num_output_maps // self.num_groups]


class IPoolingLayer(_Window):
    type = Setting(PoolingType)
    window_size_nd = Setting(Dims)
    blend_factor = Setting(float, 0.0)
    average_count_excludes_padding = Setting(bool, True)
    window_size = _old("window_size_nd")

    def _write(self, w: Writer, x: Value) -> str:
        geometry = self._geometry() | {"ceil_mode": int(self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP)}

        def pool(name: str) -> str:
            if self.type == PoolingType.MAX:
                return w.MaxPool(name, **geometry)
            mean = w.AveragePool(name, count_include_pad=int(not self.average_count_excludes_padding), **geometry)
            if self.type == PoolingType.AVERAGE:
                return mean
            peak = w.Mul(w.MaxPool(name, **geometry), w.constant(1 - self.blend_factor, x.dtype))
            return w.Add(peak, w.Mul(mean, w.constant(self.blend_factor, x.dtype)))

        return _batched(w, x, x, len(self._taps), pool)


class ILRNLayer(ILayer):
    window_size = Setting(int)
    alpha, beta, k = Setting(float), Setting(float), Setting(float)

    def _write(self, w: Writer, x: Value) -> str:
        settings = {"size": self.window_size, "alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return _batched(w, x, x, 2, lambda name: w.LRN(name, **settings))


class IPaddingLayer(ILayer):
    pre_padding_nd, post_padding_nd = Setting(Dims), Setting(Dims)
    pre_padding, post_padding = _old("pre_padding_nd"), _old("post_padding_nd")

    def _write(self, w: Writer, x: Value) -> str:
        pads = w.constant([*self.pre_padding_nd, *self.post_padding_nd])
        return w.Pad(x, pads, None, w.constant(range(-len(self.pre_padding_nd), 0)))


class IFullyConnectedLayer(ILayer):
    num_output_channels = Setting(int)
    kernel, bias = Setting(flat), Setting(flat)
    _MOST_INPUTS = 2

    def _write(self, w: Writer, x: Value, kernel: Value | None = None) -> str:
        if x.rank < 3 or None in x.shape[-3:]:
            raise ValueError("its input must end in three dims of fixed size")
        count, width = self.num_output_channels, math.prod(extent or 0 for extent in x.shape[-3:])
        dtype = widest([x.dtype, (self.kernel if kernel is None else kernel).dtype])
        if kernel is None:
            matrix = self._weight(w, "KERNEL", self.kernel, [count, width], dtype)
        else:
            matrix = w.reshape(w.cast(kernel, dtype), count, width)
        bias = [self._weight(w, "BIAS", self.bias, [count], dtype)] if self.bias.size else []
        y = w.Gemm(w.reshape(w.cast(x, dtype), -1, width), matrix, *bias, transB=1)
        return w.reshape(y, w.dims(x, 0, x.rank - 3), count, 1, 1)
