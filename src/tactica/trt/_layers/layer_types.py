"""The kind of layer that stands for each ONNX operator."""

from __future__ import annotations

from typing import Any

from .._enums import LayerType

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


def layer_type(operator: str) -> Any:
    return _TYPES.get(operator, LayerType.OTHER)
