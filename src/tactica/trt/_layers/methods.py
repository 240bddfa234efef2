"""`network.add_*`, with TensorRT's names for the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tactica.errors import Error

from .._base import required, version8
from .._enums import DataType
from .._logging import all_reported
from .._values import extents
from . import arithmetic, control, movement, plugins, selection, windows
from .records import ILayer, ITensor, Records


@all_reported
class Methods(Records):
    def add_input(self, name: str, dtype: DataType, shape: Any) -> ITensor:
        if any(tensor.name == name for tensor in self._inputs):
            raise Error(f"the network has an input {name!r} already. Give each a name of its own.")
        dtype, shape = required(dtype, DataType, "dtype"), extents(shape)
        tensor = self._new_tensor(required(name, str, "name"))
        self._inputs.append(tensor)
        tensor._is_added_input, tensor.dtype, tensor.shape = True, dtype, shape
        return tensor

    def add_constant(self, shape: Any, weights: Any) -> ILayer:
        return movement.IConstantLayer(self, [], shape=shape, weights=weights)

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Any, kernel: Any, bias: Any = None
    ) -> ILayer:
        return windows.IConvolutionLayer(
            self, [input], num_output_maps=num_output_maps, kernel_size_nd=kernel_shape, kernel=kernel, bias=bias
        )

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Any, kernel: Any, bias: Any = None
    ) -> ILayer:
        return windows.IDeconvolutionLayer(
            self, [input], num_output_maps=num_output_maps, kernel_size_nd=kernel_shape, kernel=kernel, bias=bias
        )

    def add_pooling_nd(self, input: ITensor, type: Any, window_size: Any) -> ILayer:
        return windows.IPoolingLayer(self, [input], type=type, window_size_nd=window_size)

    def add_padding_nd(self, input: ITensor, pre_padding: Any, post_padding: Any) -> ILayer:
        return windows.IPaddingLayer(self, [input], pre_padding_nd=pre_padding, post_padding_nd=post_padding)

    add_convolution = version8("add_convolution_nd")(add_convolution_nd)
    add_deconvolution = version8("add_deconvolution_nd")(add_deconvolution_nd)
    add_pooling = version8("add_pooling_nd")(add_pooling_nd)
    add_padding = version8("add_padding_nd")(add_padding_nd)

    @version8("add_matrix_multiply")
    def add_fully_connected(self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None) -> ILayer:
        return windows.IFullyConnectedLayer(self, [input], num_output_channels=num_outputs, kernel=kernel, bias=bias)

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> ILayer:
        return windows.ILRNLayer(self, [input], window_size=window, alpha=alpha, beta=beta, k=k)

    def add_activation(self, input: ITensor, type: Any) -> ILayer:
        return arithmetic.IActivationLayer(self, [input], type=type)

    def add_unary(self, input: ITensor, op: Any) -> ILayer:
        return arithmetic.IUnaryLayer(self, [input], op=op)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: Any) -> ILayer:
        return arithmetic.IElementWiseLayer(self, [input1, input2], op=op)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> ILayer:
        return arithmetic.IParametricReLULayer(self, [input, slopes])

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> ILayer:
        return arithmetic.ISelectLayer(self, [condition, then_input, else_input])

    def add_scale(self, input: ITensor, mode: Any, shift: Any = None, scale: Any = None, power: Any = None) -> ILayer:
        return arithmetic.IScaleLayer(self, [input], mode=mode, shift=shift, scale=scale, power=power)

    def add_scale_nd(
        self,
        input: ITensor,
        mode: Any,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: Any = None,
    ) -> ILayer:
        return arithmetic.IScaleLayer(
            self, [input], mode=mode, shift=shift, scale=scale, power=power, channel_axis=channel_axis
        )

    def add_softmax(self, input: ITensor) -> ILayer:
        return arithmetic.ISoftMaxLayer(self, [input])

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> ILayer:
        return arithmetic.IRaggedSoftMaxLayer(self, [input, bounds])

    def add_reduce(self, input: ITensor, op: Any, axes: int, keep_dims: bool) -> ILayer:
        return arithmetic.IReduceLayer(self, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_cumulative(self, input: ITensor, axis: ITensor, op: Any, exclusive: bool, reverse: bool) -> ILayer:
        return arithmetic.ICumulativeLayer(self, [input, axis], op=op, exclusive=exclusive, reverse=reverse)

    def add_normalization(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> ILayer:
        return arithmetic.INormalizationLayer(self, [input, scale, bias], axes=axesMask)

    def add_normalization_v2(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> ILayer:
        return arithmetic.INormalizationLayer(self, [input, scale, bias], axes=axesMask, is_v2=True)

    def add_matrix_multiply(self, input0: ITensor, op0: Any, input1: ITensor, op1: Any) -> ILayer:
        return arithmetic.IMatrixMultiplyLayer(self, [input0, input1], op0=op0, op1=op1)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> ILayer:
        return arithmetic.IEinsumLayer(self, _some(inputs), equation=equation)

    def add_identity(self, input: ITensor) -> ILayer:
        return arithmetic.IIdentityLayer(self, [input])

    def add_cast(self, input: ITensor, to_type: DataType) -> ILayer:
        return arithmetic.ICastLayer(self, [input], to_type=to_type)

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: DataType | None = None) -> ILayer:
        return arithmetic.IQuantizeLayer(self, [input, scale], **_given(to_type=output_type))

    def add_dequantize(self, input: ITensor, scale: ITensor, output_type: DataType | None = None) -> ILayer:
        return arithmetic.IDequantizeLayer(self, [input, scale], **_given(to_type=output_type))

    def add_shape(self, input: ITensor) -> ILayer:
        return movement.IShapeLayer(self, [input])

    def add_fill(self, shape: Any, op: Any, output_type: DataType | None = None) -> ILayer:
        return movement.IFillLayer(self, [], shape=shape, operation=op, **_given(to_type=output_type))

    def add_concatenation(self, inputs: Sequence[ITensor]) -> ILayer:
        return movement.IConcatenationLayer(self, _some(inputs))

    def add_shuffle(self, input: ITensor) -> ILayer:
        return movement.IShuffleLayer(self, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> ILayer:
        return movement.ISqueezeLayer(self, [input, axes])

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> ILayer:
        return movement.IUnsqueezeLayer(self, [input, axes])

    def add_slice(self, input: ITensor, start: Any, shape: Any, stride: Any) -> ILayer:
        return movement.ISliceLayer(self, [input], start=start, shape=shape, stride=stride)

    def add_resize(self, input: ITensor) -> ILayer:
        return movement.IResizeLayer(self, [input])

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> ILayer:
        return movement.IGridSampleLayer(self, [input, grid])

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> ILayer:
        return movement.IReverseSequenceLayer(self, [input, sequence_lens])

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> ILayer:
        return selection.IGatherLayer(self, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: Any) -> ILayer:
        return selection.IGatherLayer(self, [input, indices], mode=mode)

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: Any) -> ILayer:
        return selection.IScatterLayer(self, [data, indices, updates], mode=mode)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> ILayer:
        return selection.IOneHotLayer(self, [indices, values, depth], axis=axis)

    def add_non_zero(self, input: ITensor, indices_type: DataType = DataType.INT32) -> ILayer:
        return selection.INonZeroLayer(self, [input], indices_type=indices_type)

    def add_topk(self, input: ITensor, op: Any, k: int, axes: int, indices_type: DataType = DataType.INT32) -> ILayer:
        return selection.ITopKLayer(self, [input], 2, op=op, k=k, axes=axes, indices_type=indices_type)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType = DataType.INT32,
    ) -> ILayer:
        return selection.INMSLayer(self, [boxes, scores, max_output_boxes_per_class], 2, indices_type=indices_type)

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: Any) -> ILayer:
        return plugins.IPluginV2Layer(self, inputs, plugins.built_in(plugin).num_outputs, plugin=plugin)

    def add_plugin_v3(self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any) -> ILayer:
        outputs = plugins.built_in(plugin).num_outputs
        return plugins.IPluginV3Layer(self, [*inputs, *shape_inputs], outputs, plugin=plugin)

    def add_assertion(self, condition: ITensor, message: str) -> ILayer:
        return control.IAssertionLayer(self, [condition], 0, message=message)

    def add_loop(self) -> control.ILoop:
        return control.ILoop(self, "Loop")

    def add_if_conditional(self) -> control.IIfConditional:
        return control.IIfConditional(self, "Conditional")


def _given(**attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _some(inputs: Sequence[ITensor]) -> Sequence[ITensor]:
    if not len(inputs):
        raise Error("the layer needs at least one input.")
    return inputs
