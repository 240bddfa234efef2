"""Turns a file, bytes or a ModelProto into a recipe: a graph without weights, and the weights as arrays."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from tactica.errors import ModelError
from tactica.runtime.files import Source, sources_of

from . import file_kinds, graphs, wire
from .stored_tensors import TensorReader

_MAX_INLINE_ELEMENTS = 256
_Raw = Sequence[memoryview | None]


@dataclass(frozen=True)
class Recipe:
    model: onnx.ModelProto
    weights: dict[str, np.ndarray]
    sources: tuple[Source, ...] = ()
    """The files that it was read from."""


def read(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto | Recipe, origin: str | os.PathLike[str] | None = None
) -> Recipe:
    """`origin` is the path that bytes or a ModelProto came from, beside which their external data lies."""
    raw: _Raw
    if isinstance(source, Recipe):
        return source
    if isinstance(source, onnx.ModelProto):
        label, model, raw = "the model", source, [None] * len(source.graph.initializer)
    elif isinstance(source, (bytes, bytearray, memoryview)):
        label = "the model"
        model, raw = _parse(memoryview(bytes(source)), label)
    elif isinstance(source, (str, os.PathLike)):
        label, origin = repr(os.fspath(source)), source
        model, raw = _parse(_mapped(Path(source), label), label)
    else:
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    if not model.graph.output:
        raise ModelError(f"{label} has no graph with outputs, so there is nothing to compute. Export it again.")
    if not model.opset_import and model.ir_version not in (1, 2):
        raise ModelError(f"{label} names no opset. If it is a truncated file, download it again; else export it again.")
    tensors = TensorReader(None if origin is None else Path(origin))
    recipe = _Separator(tensors).recipe(model, raw)
    return replace(recipe, sources=sources_of([] if origin is None else [origin, *tensors.files]))


def from_parts(graph: bytes, weights: dict[str, np.ndarray]) -> Recipe:
    """The recipe that an engine file holds."""
    return Recipe(wire.parse(memoryview(graph))[0], weights)


def skim(path: str | os.PathLike[str]) -> onnx.ModelProto | None:
    """A model without the data of its weights, which is quick at any size. None if the file is something else."""
    try:
        return _parse(_mapped(Path(path), ""), "")[0] if os.path.isfile(path) else None
    except (ModelError, IndexError):
        return None


def _mapped(path: Path, label: str) -> memoryview:
    if os.path.isdir(path):
        inside = ", ".join(repr(file.name) for file in sorted(path.glob("*.onnx"))[:5])
        raise ModelError(f"{label} is a folder. Give the path of a model" + (f": it has {inside}." if inside else "."))
    try:
        with path.open("rb") as file:
            try:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (OSError, ValueError):  # It is empty, or a pipe.
                return memoryview(file.read())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model {label}: {getattr(error, 'strerror', error)}.") from None


def _parse(data: memoryview, label: str) -> tuple[onnx.ModelProto, _Raw]:
    try:
        model, raw = wire.parse(data)
        if model.graph.output:
            return model, raw
        fault = "is truncated, or holds no graph with outputs"
    except wire.TooDeep:
        raise ModelError(f"{label} has subgraphs nested more than {wire.MAX_NESTING} deep. Flatten them.") from None
    except wire.CutShort as cut:
        fault = f"is truncated: it has {len(data):,} bytes of at least {cut.needed:,}"
    except (DecodeError, UnicodeDecodeError):
        unfinished = not any(data[-64:])
        fault = "is truncated, and ends in zeros" if unfinished else "is damaged, as by a copy made in text mode"
    if kind := file_kinds.identify(bytes(data[: file_kinds.SAMPLE_BYTES])):
        raise ModelError(f"{label} is not an ONNX model. It is {kind}")
    if data[0] != 8:  # Every exporter writes the IR version first.
        raise ModelError(f"{label} is not an ONNX model: it begins with {bytes(data[:12])!r}. Give the .onnx file.")
    raise ModelError(f"{label} {fault}. Download or export it again.")


def _text(name: str | bytes) -> str:
    """Protobuf gives a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _decode(items: Iterable[Any], *fields: str) -> None:
    for item in items:
        for field in fields:
            value = getattr(item, field)
            if isinstance(value, bytes):
                setattr(item, field, _text(value))
            elif not isinstance(value, str) and any(isinstance(name, bytes) for name in value):
                value[:] = list(map(_text, value))


def decode_names(model: onnx.ModelProto) -> None:
    """Write every name that is not UTF-8 with escapes."""
    nodes = list(graphs.all_nodes(model))
    blocks = [model.graph, *(block for node in nodes for block in graphs.subgraphs(node))]
    values = [value for block in blocks for value in (*block.input, *block.output, *block.value_info)]
    _decode([model], "producer_name", "producer_version")
    _decode(model.opset_import, "domain")
    _decode(model.functions, "name", "domain", "input", "output")
    _decode(nodes, "name", "op_type", "domain", "input", "output")
    _decode((*values, *(t for b in blocks for t in b.initializer), *(a for n in nodes for a in n.attribute)), "name")
    _decode((dim for value in values for dim in value.type.tensor_type.shape.dim), "dim_param")


def _copy(items: Iterable[Any], target: Any) -> None:
    for item in items:
        target.add().CopyFrom(item)  # `extend` goes through the parser, and has its limit on depth.


def _is_weight(tensor: onnx.TensorProto) -> bool:
    return uses_external_data(tensor) or math.prod(tensor.dims) > _MAX_INLINE_ELEMENTS


def _constant_weight(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    if graphs.operator(node) != "Constant" or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    (attribute,) = node.attribute
    return attribute if attribute.HasField("sparse_tensor") or _is_weight(attribute.t) else None


class _Separator:
    """Takes every large tensor out of a copy of the model, and leaves nothing that names another file."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._weights: dict[str, np.ndarray] = {}
        self._taken: set[str] = set()

    def recipe(self, model: onnx.ModelProto, raw: _Raw) -> Recipe:
        graph, weights = model.graph, self._weights
        for tensor, content in zip(graph.initializer, raw, strict=True):
            weights[_text(tensor.name)] = self._tensors.dense(tensor, _text(tensor.name), content)
        for sparse in graph.sparse_initializer:
            weights[_text(sparse.values.name)] = self._tensors.sparse(sparse, _text(sparse.values.name))
        bare = onnx.ModelProto(ir_version=model.ir_version)
        bare.graph.name = _text(graph.name)
        _copy((value for value in graph.input if _text(value.name) not in weights), bare.graph.input)
        _copy(graph.output, bare.graph.output)
        _copy(model.opset_import or [onnx.helper.make_opsetid("", 1)], bare.opset_import)
        _copy(model.functions, bare.functions)
        for node in graph.node:
            if (attribute := _constant_weight(node)) and (name := _text(node.output[0])) not in weights:
                weights[name] = self._array(attribute, name)
            else:
                _copy([node], bare.graph.node)

        decode_names(bare)
        self._taken = {*weights, *(name for block in graphs.nested(bare.graph) for name in graphs.defined(block))}
        for block in graphs.nested(bare.graph)[1:]:
            self._hoist(block)
        # A function cannot see the main graph's weights, so its tensors stay inside it.
        for node in graphs.all_nodes(bare):
            self._embed_attributes(node.attribute, graphs.label(node))
            for tensor in (tensor for block in graphs.subgraphs(node) for tensor in block.initializer):
                self._embed(tensor, tensor.name)
        for function in bare.functions:
            self._embed_attributes(function.attribute_proto, function.name)
        return Recipe(bare, weights)

    def _array(self, attribute: onnx.AttributeProto, name: str) -> np.ndarray:
        if attribute.HasField("sparse_tensor"):
            return self._tensors.sparse(attribute.sparse_tensor, name)
        return self._tensors.dense(attribute.t, name)

    def _outer_name(self, name: str, array: np.ndarray) -> str:
        outer, count = f"{name}@subgraph", len(self._weights)
        while outer in self._taken:
            outer, count = f"{name}@subgraph{count}", count + 1
        self._taken.add(outer)
        self._weights[outer] = array
        return outer

    def _hoist(self, block: onnx.GraphProto) -> None:
        """Make a subgraph's weights the model's own, which it then reads through Identity nodes."""
        for node in block.node:
            if attribute := _constant_weight(node):
                node.input[:] = [self._outer_name(node.output[0], self._array(attribute, node.output[0]))]
                node.op_type = "Identity"
                node.ClearField("attribute")
        moved = {_text(s.values.name): self._tensors.sparse(s, s.values.name) for s in block.sparse_initializer}
        moved |= {t.name: self._tensors.dense(t, t.name) for t in block.initializer if _is_weight(t)}
        block.ClearField("sparse_initializer")
        for listed in (block.initializer, block.input):
            for position in reversed([at for at, item in enumerate(listed) if item.name in moved]):
                del listed[position]
        for name, array in moved.items():
            block.node.insert(0, onnx.helper.make_node("Identity", [self._outer_name(name, array)], [name]))

    def _embed(self, tensor: onnx.TensorProto, name: str) -> None:
        if uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(self._tensors.dense(tensor, name), _text(tensor.name)))

    def _embed_attributes(self, attributes: Iterable[onnx.AttributeProto], owner: str) -> None:
        for attribute in attributes:
            if attribute.HasField("sparse_tensor"):
                dense = numpy_helper.from_array(self._array(attribute, owner))
                attribute.CopyFrom(onnx.helper.make_attribute(_text(attribute.name).removeprefix("sparse_"), dense))
            for tensor in (attribute.t, *attribute.tensors):
                self._embed(tensor, owner)
