"""Walks a model's nodes in dependency order and lowers each."""

from __future__ import annotations

import contextlib
import copy
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from tactica.errors import Error, ModelError
from tactica.ir import dtypes
from tactica.ir.graph import Graph
from tactica.ir.interface import Example, Profile
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape
from tactica.ir.state import State
from tactica.ir.tensors import Tensor, restart_numbering
from tactica.onnx_model import conformance, decoders, graphs, signature, structure
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.stored_tensors import TensorReader
from tactica.onnx_model.wire import MAX_NESTING

from . import branching, differentiated, objects, ops, registry  # noqa: F401  (registers)
from .builder import Builder, Node
from .symbols import NeedsExample, Restart, Symbols

_SHALLOW = 8
_SPARE_DEEP_NODES = 10_000
_PYTHON_COMPLAINT = re.compile(r"values to unpack|^zip\(\)|index out of range|is not in list|arg is an empty")


class _Endless(Exception):
    """Not a ModelError, which an If would take for a fault of one branch."""


@dataclass
class _Budget:
    """A loop's body is lowered again if its carried shapes change, so the work can double with each level."""

    deep_nodes: int


@dataclass(frozen=True)
class Imported:
    graph: Graph
    symbols: Symbols
    blamed: list[str]
    node_count: int
    tensors: Mapping[str, Tensor]
    """The tensors of the main graph, by their names in the model."""
    known: Mapping[Tensor, Sequence[Scalar]]
    """The elements of the small tensors that the host can compute."""


@dataclass(frozen=True)
class _Scope:
    tensors: ChainMap[str, Tensor]
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    budget: _Budget
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Inside a function, the attributes of its call."""
    prefix: str = ""
    depth: int = 0
    standard: bool = False
    """Whether the nodes are the standard's definition of an operator."""


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it lowers its nodes where the builder stands, and gives its outputs."""

    proto: onnx.GraphProto
    _builder: Builder
    _scope: _Scope

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        g, proto = self._builder, self.proto
        tensors = {tensor.name: g.constant(_array(tensor)) for tensor in proto.initializer}
        names = [value.name for value in proto.input if value.name not in tensors]
        if len(names) != len(inputs):
            raise ValueError(f"its body takes {len(names)} inputs, but it has {len(inputs)} to give")
        tensors.update(zip(names, inputs, strict=True))
        scope = replace(self._scope, tensors=self._scope.tensors.new_child(tensors))
        return _lower_nodes(g, proto.node, [value.name for value in proto.output], scope)


def convert(
    recipe: Recipe,
    profile: Profile,
    example: Example | None = None,
    is_for_gpu: bool | None = None,
    state: State | None = None,
) -> Imported:
    """Raises `NeedsExample` if the graph cannot be typed without one. With no device in view, `is_for_gpu` is None."""
    symbols = Symbols(profile, example)
    try:
        return _convert(recipe, symbols, is_for_gpu, state)
    except ModelError:
        if symbols.has_trusted_a_guess:  # The model may be valid where that dim is 1.
            with contextlib.suppress(ModelError):
                return _convert(recipe, Symbols(profile, trusts_guesses=False), is_for_gpu, state)
        raise


def _inputs(g: Builder, graph: onnx.GraphProto, state: State | None) -> dict[str, Tensor]:
    """The state's come last in the graph. A merged decoder's switch is a constant of each profile."""
    symbols, specs = g.symbols, {spec.name: spec for spec in signature.input_specs(graph)}
    tensors, shapes, kept = dict[str, Tensor](), dict[str, Shape](), state.inputs if state else frozenset()
    for value in (value for value in graph.input if value.name not in kept):
        if (held := objects.container_input(g, value)) is not None:
            tensors[value.name] = held
            continue
        shapes[value.name], assumed = symbols.input_shape(specs[value.name])
        for constraint in assumed:
            g.constrain(constraint)
        tensors[value.name] = Tensor(specs[value.name].dtype, (), value.name)
        g.graph.inputs.append(tensors[value.name])
    for dim, other in decoders.tied_dims(graph).items():
        for constraint in symbols.tie(dim, other) if dim.input not in kept else ():
            g.constrain(constraint)
    for one in state.tensors if state else ():
        shapes[one.input] = symbols.state_shape(one, shapes)
        tensors[one.input] = Tensor(specs[one.input].dtype, (), one.input)
        g.graph.inputs.append(tensors[one.input])
    for name, shape in shapes.items():
        tensors[name].shape = tuple(map(symbols.resolved, shape))
    if state and state.switch:
        switch, shape = specs[state.switch], (1,) * len(specs[state.switch].shape or ())
        tensors[switch.name] = g.constant(np.full(shape, symbols.profile.values[switch.name][0][0]), switch.dtype)
    return tensors


def _convert(recipe: Recipe, symbols: Symbols, is_for_gpu: bool | None, state: State | None) -> Imported:
    model = recipe.model
    functions, opsets = structure.functions_of(model), graphs.opsets_of(model.opset_import)
    count = structure.check(model, registry.is_known)
    while True:
        restart_numbering()
        g = Builder(symbols, is_for_gpu)
        tensors = {name: weight(name, array) for name, array in recipe.weights.items()}
        tensors |= _inputs(g, model.graph, state)
        scope = _Scope(ChainMap(tensors), opsets, functions, _Budget(_SPARE_DEEP_NODES + 8 * count))
        try:
            results = _lower_nodes(g, model.graph.node, [value.name for value in model.graph.output], scope)
            outputs = []
            for value, result in zip(model.graph.output, results, strict=True):
                g.node = Node(value.name, "output", 0, (True,))
                outputs.append(branching.deliverable(g, result))
            g.graph.outputs = outputs
        except _Endless as limit:
            raise ModelError(str(limit)) from None
        except Restart:
            continue
        except (ModelError, NeedsExample):
            if not g.must_restart:
                raise
        if not g.must_restart:
            return Imported(g.graph, symbols, g.blamed, len(model.graph.node), tensors, g._known)


def weight(name: str, array: Any) -> Tensor:
    """It keeps the very array and looks at no element, since a weight that was looked at cannot be refitted."""
    return Tensor(type_of(f"weight {name!r}", array.dtype), array.shape, name, array)


def type_of(label: str, dtype: np.dtype[Any]) -> dtypes.DType:
    if (found := dtypes.from_numpy(dtype)) is None:
        raise ModelError(f"{label}: the element type {dtype} is not supported.")
    return found


def _array(tensor: onnx.TensorProto) -> Any:
    return TensorReader(None).dense(tensor, tensor.name)


def _lower_nodes(g: Builder, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope) -> list[Tensor]:
    if scope.depth > _SHALLOW and not scope.standard:
        scope.budget.deep_nodes -= len(nodes)
    if scope.budget.deep_nodes < 0:
        raise _Endless(f"{g.node} lies in too many nested loops whose carried shapes change. Flatten some of them.")
    if scope.depth > MAX_NESTING + _SHALLOW:  # A graph that a function takes as an attribute can hide its depth.
        raise _Endless(f"{g.node} is nested more than {MAX_NESTING} deep. Flatten the subgraphs and functions.")
    scope, caller = replace(scope, depth=scope.depth + 1), g.node
    try:
        nodes = differentiated.with_bodies(nodes)
        structure.check_names(nodes, scope.tensors.maps[0])
        for node in graphs.in_order(nodes, outputs):
            _lower_node(g, node, scope)
    finally:
        g.node = caller
    if missing := [name for name in outputs if name not in scope.tensors]:
        raise ModelError(f"the output {missing[0]!r} is produced by no node. Correct its name, or remove it.")
    return [scope.tensors[name] for name in outputs]


def _lower_node(g: Builder, node: onnx.NodeProto, scope: _Scope) -> None:
    domain = graphs.domain_of(node.domain)
    opset = scope.opsets.get(domain, 1)
    g.begin(Node(scope.prefix + graphs.label(node), node.op_type, opset, tuple(map(bool, node.output))))
    if missing := [name for name in node.input if name and name not in scope.tensors]:
        raise ModelError(
            f"{g.node} reads {missing[0]!r}, which is no input, no weight and no node's output. Export the model again."
        )
    inputs = [scope.tensors[name] if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {
        a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
        for a in node.attribute
        if not a.ref_attr_name or a.ref_attr_name in scope.attributes
    }
    try:
        results = _results(g, node, inputs, attributes, scope)
        if any(node.output[len(results) :]):
            raise ValueError(f"it has {len(node.output)} outputs, but gives only {len(results)}")
    except (Error, Restart, NeedsExample, _Endless):
        raise
    except Exception as error:  # A lowering takes its node to be valid, so one that is not can fail in any way.
        fault = conformance.attribute_fault(node, opset, attributes) or _clause(error)
        given = ", ".join(
            f"{name!r} {tensor.dtype}{[g.symbols.hint(n) for n in tensor.shape]}"
            for name, tensor in zip(node.input, inputs, strict=False)
            if tensor is not None
        )
        raise ModelError(f"{g.node} is not valid: {fault}. Its inputs are {given or 'none'}.") from error
    for name, tensor in zip(node.output, results, strict=False):
        if name:
            scope.tensors[name] = tensor = g.shallow(tensor)
            tensor.name = tensor.name or name


def _results(
    g: Builder,
    node: onnx.NodeProto,
    inputs: Sequence[Tensor | None],
    attributes: dict[str, AttributeProto],
    scope: _Scope,
) -> Sequence[Tensor]:
    key, opset = structure.call_key(node), g.node.opset
    if function := scope.functions.get(key):
        return _call(g, function, inputs, attributes, scope)
    if not scope.standard:
        conformance.check(node, opset, inputs, attributes)
    if lower := registry.find(key[0], node.op_type, opset):
        results = lower(g, *inputs, **{name: _attribute(g, a, scope) for name, a in attributes.items()})
        return [results] if isinstance(results, Tensor) else results
    attributes = dict(attributes)
    function = _standard_function(node, opset, inputs, attributes)
    return _call(g, function, inputs, attributes, replace(scope, standard=True))


def _clause(error: Exception) -> str:
    if isinstance(error, (ValueError, IndexError)) and _PYTHON_COMPLAINT.search(str(error)):
        return "the ranks of its inputs and the lengths of its lists do not fit together"
    return str(error) if isinstance(error, (ValueError, TypeError)) else f"{type(error).__name__}: {error}"


def _attribute(g: Builder, attribute: AttributeProto, scope: _Scope) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        case AttributeProto.TENSOR:
            return _array(value)
        case AttributeProto.GRAPH:
            return Subgraph(value, g, scope)
    return value


def _standard_function(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Tensor | None], attributes: dict[str, AttributeProto]
) -> onnx.FunctionProto:
    """The standard's own definition of an operator in terms of others."""
    schema = graphs.schema(graphs.domain_of(node.domain), node.op_type, opset)
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        raise ValueError("tactica does not know this operator")
    for name, declared in schema.attributes.items():
        if declared.default_value.type:
            attributes.setdefault(name, declared.default_value)
    if not schema.has_context_dependent_function:
        version = max((v for v in schema.function_opset_versions if v <= opset), default=schema.since_version)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
    versions = schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    return onnx.FunctionProto.FromString(body)


def _type_proto(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    dims = [extent if isinstance(extent, int) else None for extent in tensor.shape]
    return graphs.value_info("", tensor.dtype.numpy, dims).type


def _call(
    g: Builder,
    function: onnx.FunctionProto,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, AttributeProto],
    scope: _Scope,
) -> list[Tensor]:
    given = {name: tensor for name, tensor in zip(function.input, inputs, strict=False) if tensor is not None}
    absent = set(function.input) - set(given)
    if len(inputs) > len(function.input):
        raise ValueError(f"it has {len(inputs)} inputs, and its function takes {len(function.input)}")
    nodes = function.node
    if absent:
        nodes = copy.deepcopy(function).node
        for node in graphs.walk(nodes):
            node.input[:] = ["" if name in absent else name for name in node.input]
    inner = replace(
        scope,
        tensors=ChainMap(given),
        opsets={**scope.opsets, **graphs.opsets_of(function.opset_import)},
        attributes={**{a.name: a for a in function.attribute_proto}, **attributes},
        prefix=g.node.name + "/",
    )
    wanted = [name for name, asked in zip(function.output, g.node.outputs, strict=False) if asked]
    results = dict(zip(wanted, _lower_nodes(g, nodes, wanted, inner), strict=True))
    return [results.get(name, results[wanted[0]]) for name in function.output]


def lower_more(
    g: Builder, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The outputs of nodes that read `tensors`, under the opsets and the functions of `model`."""
    opsets, outputs = graphs.opsets_of(model.opset_import), [name for node in nodes for name in node.output if name]
    scope = _Scope(ChainMap({}, tensors), opsets, structure.functions_of(model), _Budget(_SPARE_DEEP_NODES))
    try:
        return dict(zip(outputs, _lower_nodes(g, nodes, outputs, scope), strict=True))
    except _Endless as limit:
        raise ModelError(str(limit)) from None
