"""The layer that stands for one node of a parsed model."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from tactica.onnx_model import graphs

from .._enums import LayerType
from .records import ILayer, ITensor, Records
from .writer import Writer

_OPERATORS = {
    "CONVOLUTION": "Conv",
    "DECONVOLUTION": "ConvTranspose",
    "CAST": "Cast CastLike",
    "ACTIVATION": """Relu Sigmoid Tanh LeakyRelu Elu Selu Celu Softsign Softplus Clip HardSigmoid HardSwish
        ThresholdedRelu Gelu Mish""",
    "POOLING": "MaxPool AveragePool LpPool",
    "LRN": "LRN",
    "SCALE": "BatchNormalization",
    "SOFTMAX": "Softmax LogSoftmax",
    "CONCATENATION": "Concat",
    "ELEMENTWISE": """Add Sub Mul Div Pow Mod Min Max Sum Mean And Or Xor Equal Greater GreaterOrEqual Less
        LessOrEqual""",
    "UNARY": """Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Ceil Floor Erf
        Not Sign Round IsInf IsNaN""",
    "SHUFFLE": "Reshape Transpose Flatten DepthToSpace SpaceToDepth",
    "SQUEEZE": "Squeeze",
    "UNSQUEEZE": "Unsqueeze",
    "REDUCE": """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum
        ReduceLogSumExp GlobalAveragePool GlobalMaxPool GlobalLpPool""",
    "TOPK": "TopK ArgMax ArgMin",
    "GATHER": "Gather GatherElements GatherND",
    "SCATTER": "Scatter ScatterElements ScatterND",
    "MATRIX_MULTIPLY": "MatMul Gemm",
    "CONSTANT": "Constant",
    "IDENTITY": "Identity Dropout",
    "SLICE": "Slice Split Expand Tile Pad ConstantOfShape",
    "SHAPE": "Shape Size",
    "PARAMETRIC_RELU": "PRelu",
    "RESIZE": "Resize Upsample",
    "SELECT": "Where",
    "FILL": "Range RandomUniform RandomUniformLike RandomNormal RandomNormalLike",
    "QUANTIZE": "QuantizeLinear",
    "DEQUANTIZE": "DequantizeLinear",
    "CONDITIONAL_OUTPUT": "If",
    "LOOP_OUTPUT": "Loop Scan LSTM GRU RNN",
    "EINSUM": "Einsum",
    "ONE_HOT": "OneHot",
    "NON_ZERO": "NonZero",
    "GRID_SAMPLE": "GridSample",
    "NMS": "NonMaxSuppression",
    "REVERSE_SEQUENCE": "ReverseSequence",
    "NORMALIZATION": "LayerNormalization InstanceNormalization GroupNormalization",
    "CUMULATIVE": "CumSum",
}
_TYPES = {operator: LayerType[kind] for kind, operators in _OPERATORS.items() for operator in operators.split()}
"""The kind of layer that stands for each ONNX operator."""


class ParsedLayer(ILayer):
    """Its tensors keep their names in the model as their keys, since its subgraphs read them by those."""

    def __init__(self, network: Records, node: onnx.NodeProto, tensor: Callable[[str], ITensor]) -> None:
        self._start(network, _TYPES.get(node.op_type, LayerType.OTHER))
        # A nameless node takes the layer's name, so that pins and the inspector know it as the script does.
        self.name = node.name = node.name or f"node_of_{next(iter(node.output), len(network._layers))}"
        self._source = self._node = node
        self._inputs = [tensor(name) if name else None for name in node.input]
        self._captured = [tensor(name) for name in graphs.reads(node) if name not in node.input]
        self._outputs = [tensor(name) for name in node.output if name]
        for output in self._outputs:
            output._layer = self
        self._join()

    def _reads(self) -> list[ITensor]:
        return [*super()._reads(), *self._captured]

    def _written(self, w: Writer, name_of: Callable[[ITensor], str]) -> list[str]:
        node = onnx.NodeProto()
        node.CopyFrom(self._node)
        node.input[:] = ["" if tensor is None else name_of(tensor) for tensor in self._inputs]
        w.nodes.append(node)
        return [tensor._key for tensor in self._outputs]
