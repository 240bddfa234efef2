"""Looks in the model for what TensorRT is known to refuse, for a log whose message names no cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from tactica.onnx_model import graphs

from ..sizing import typed

# As onnx-tensorrt's list of operators has it for TensorRT 10.1.
_LACKED = """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow CenterCropPad
    Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear HammingWindow HannWindow ImageDecoder
    MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement
    OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch STFT SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit TfIdfVectorizer Unique"""
_LACKED_TYPES = ("int16", "uint16", "uint32", "uint64", "complex64", "complex128", "string")
_CONSTANT_INPUTS = {"CumSum": 1, "OneHot": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}
_MOST_DIMS, _LARGEST_K = 8, 3840
_FIXES = {
    "unsupported-op": "Export the model again with other operators in its place, or try a newer TensorRT.",
    "unsupported-type": "Cast to int32, int64 or float32 there; or quantize symmetrically, with float biases.",
    "dynamic-shape": "Fold it with `tactica sanitize`, or export it with fixed sizes.",
}


class Suspect(NamedTuple):
    cause: str
    text: str
    fix: str


def _squeezed(branch: onnx.GraphProto) -> tuple[bool, ...]:
    """Whether each output is squeezed, which is how PyTorch writes a squeeze of a dynamic axis."""
    squeezed = {name for node in branch.node if node.op_type == "Squeeze" for name in node.output}
    return tuple(value.name in squeezed for value in branch.output)


class Suspects:
    def __init__(self, model: onnx.ModelProto, shapes: typed.Described) -> None:
        self._shapes, self._outputs = shapes, graphs.output_names(model)
        self._constants = {t.name: t for graph in graphs.nested(model.graph) for t in graph.initializer}
        constants = (node for node in graphs.walk(model.graph.node) if node.op_type == "Constant" and node.attribute)
        self._constants |= {name: node.attribute[0].t for node in constants for name in node.output}
        self._fed = {value.name for value in graphs.real_inputs(model.graph)}
        self._fed |= graphs.downstream(graphs.in_order(model.graph.node), lambda n: not self._fed.isdisjoint(n.input))

    def among(self, nodes: Iterable[onnx.NodeProto]) -> list[Suspect]:
        """An operator that is lacking comes first, and dynamic shapes, which often do no harm, last."""
        found = (
            Suspect(cause, f"Node {graphs.label(node)!r} ({graphs.operator(node)}) {text}.", _FIXES[cause])
            for node in graphs.walk(nodes)
            for cause, text in self._faults(node)
        )
        return sorted(found, key=lambda suspect: list(_FIXES).index(suspect.cause))

    def _values(self, node: onnx.NodeProto, position: int) -> list[float]:
        tensor = self._constants.get(node.input[position]) if position < len(node.input) else None
        return numpy_helper.to_array(tensor).reshape(-1).tolist() if tensor and tensor.data_type else []

    def _faults(self, node: onnx.NodeProto) -> Iterator[tuple[str, str]]:
        op, given = node.op_type, graphs.attributes(node)
        inputs, outputs = self._shapes.infos(node.input), self._shapes.infos(node.output)
        if not (graphs.is_standard(node) and onnx.defs.has(op)):
            yield "unsupported-op", "is no standard operator, so TensorRT needs a plugin for it"
        elif op in _LACKED.split():
            yield "unsupported-op", "is an operator that TensorRT 10.1 lacks"
        elif op.endswith("Pool") and (len(outputs) > 1 or max(given.get("dilations") or [1]) > 1):
            yield "unsupported-op", "gives indices or has dilations, and TensorRT's pooling does neither"
        elif op == "TopK" and max(self._values(node, 1) or [given.get("k", 0)]) > _LARGEST_K:
            yield "unsupported-op", f"has a k above TensorRT's limit of {_LARGEST_K}"
        elif op == "GridSample" and inputs and len(inputs[0].shape or ()) > 4:
            yield "unsupported-op", "samples a volume, and TensorRT samples only images"
        elif (op == "ScatterND" and given.get("reduction", b"none") != b"none") or given.get("antialias"):
            yield "unsupported-op", "has a reduction or antialiasing that TensorRT lacks"
        if op in ("QuantizeLinear", "DequantizeLinear") and any(self._values(node, 2)):
            yield "unsupported-type", "has a zero point other than 0, and TensorRT quantizes only symmetrically"
        elif op == "DequantizeLinear" and inputs and inputs[0].dtype in ("int32", "uint8"):
            yield "unsupported-type", f"reads {inputs[0].dtype}, which TensorRT cannot dequantize"
        for tensor in outputs:
            if tensor.dtype in _LACKED_TYPES or (tensor.dtype == "uint8" and tensor.name not in self._outputs):
                yield "unsupported-type", f"gives {tensor.dtype}, which TensorRT does not allow there"
            if len(tensor.shape or ()) > _MOST_DIMS:
                yield "unsupported-op", f"gives a tensor of more than TensorRT's {_MOST_DIMS} dims"
        if op == "If" and len(set(map(_squeezed, graphs.subgraphs(node)))) > 1:
            yield "dynamic-shape", "has branches that give different ranks, and TensorRT needs one"
        position = 1 if op.startswith("Reduce") else _CONSTANT_INPUTS.get(op, len(node.input))
        if self._fed.intersection(node.input[position : position + 1]):
            yield "dynamic-shape", f"computes its input {node.input[position]!r}, which TensorRT needs as a constant"
        elif (
            op in ("Conv", "ConvTranspose") and inputs and any(isinstance(n, str) for n in (inputs[0].shape or ())[1:2])
        ):
            yield "dynamic-shape", "reads a dynamic number of channels, which TensorRT needs fixed"
        elif op in ("NonZero", "NonMaxSuppression"):
            yield "dynamic-shape", "gives a size that the data decides, which TensorRT allows only in some places"
