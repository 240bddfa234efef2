"""The names that exporters give to a decoder's inputs and outputs, and what follows from them."""

from __future__ import annotations

import re

import onnx

from tactica.ir.constraints import Origin

from .signature import dynamic_dims

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_MASKS = ("decoder_attention_mask", "attention_mask")
_ONE_FOR_EACH_TOKEN = ("position_ids", "cache_position", "token_type_ids")
SWITCH = "use_cache_branch"
ENCODED = "encoder_hidden_states"
_PAST = re.compile(r"past(_key_values)?(?=[._\d]|$)")
_LENGTH = re.compile("past|seq|len", re.IGNORECASE)
_APPENDING = {"Concat", "Attention", "MultiHeadAttention", "GroupQueryAttention", "If", "Identity", "Cast"}
"""A cache that one of these gives holds every token so far. One that is sliced to a window does not."""


def is_cache(name: str) -> bool:
    return bool(_PAST.match(name))


def is_cross_cache(name: str) -> bool:
    """Whether it holds the encoder's keys or values, which the first call computes."""
    return is_cache(name) and ("encoder" in name or "cross" in name)


def cache_pairs(graph: onnx.GraphProto) -> dict[str, str]:
    """The output that gives each cache input its next value."""
    outputs, pairs = {value.name for value in graph.output}, {}
    for value in graph.input:
        if found := _PAST.match(value.name):
            names = (start + value.name[found.end() :] for start in ("present", "present_key_values"))
            if name := next((name for name in names if name in outputs), None):
                pairs[value.name] = name
    return pairs


def length_axis(cache: onnx.ValueInfoProto) -> int | None:
    """The axis that counts its tokens, unless the file fixes that."""
    dims = {axis: name for axis, name in dynamic_dims(cache).items() if axis and "batch" not in name.lower()}
    return next((axis for axis, name in dims.items() if _LENGTH.search(name)), max(dims, default=None))


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    outputs = {value.name for value in graph.output}
    return {name: node for node in graph.node for name in node.output if name in outputs}


def lengths_alike(graph: onnx.GraphProto) -> list[Origin]:
    """The lengths of the caches that hold every token so far."""
    pairs = cache_pairs(graph)
    made_by = producers(graph) if pairs else {}
    return [
        Origin(value.name, axis)
        for value in graph.input
        if (node := made_by.get(pairs.get(value.name, ""))) and node.op_type in (*_APPENDING, "TensorScatter")
        if not is_cross_cache(value.name) and (axis := length_axis(value)) is not None
    ]


def _ranks(graph: onnx.GraphProto) -> dict[str, int]:
    return {value.name: len(value.type.tensor_type.shape.dim) for value in graph.input}


def token_input(graph: onnx.GraphProto) -> str:
    """The input whose axis 1 counts the new tokens, or "" if there is none."""
    ranks = _ranks(graph)
    return next((name for name in _TOKENS if ranks.get(name, 0) >= 2), "")


def token_counts(graph: onnx.GraphProto) -> list[Origin]:
    """The dims that count the new tokens."""
    ranks, tokens = _ranks(graph), token_input(graph)
    others = [Origin(name, ranks[name] - 1) for name in _ONE_FOR_EACH_TOKEN if ranks.get(name)]
    return [Origin(tokens, 1), *others] if tokens else []


def mask_length(graph: onnx.GraphProto) -> Origin | None:
    """The dim that counts the past tokens and the new ones together."""
    ranks = _ranks(graph)
    masks = _MASKS[:1] if token_input(graph) == _TOKENS[0] else _MASKS
    return next((Origin(name, 1) for name in masks if ranks.get(name) == 2), None)


def tied_dims(graph: onnx.GraphProto) -> dict[Origin, Origin]:
    """For each dim that equals another in any ordinary call, that other. The layers then share their kernels."""
    groups = [lengths, token_counts(graph)] if (lengths := lengths_alike(graph)) else []
    return {dim: group[0] for group in groups for dim in group[1:]}
