"""Holds a node to the standard's description of its operator, as far as that can change the result.

It is lenient where exporters are: a type passes if one of its kind is allowed, and so does what a newer opset allows.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import AttributeProto

from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.tensors import Tensor

from . import graphs

_Option = onnx.defs.OpSchema.FormalParameterOption
_WIDENED = {AttributeProto.INT: AttributeProto.FLOAT, AttributeProto.INTS: AttributeProto.FLOATS}
_NEWEST = 2**31 - 1


@dataclass(frozen=True)
class _Input:
    name: str
    required: bool
    variable: str | None
    """Inputs that share one must have the same type."""
    kinds: frozenset[str]


def _kind_in(type_name: str) -> str:
    if "complex" in type_name:
        return "complex numbers"
    if "float" in type_name or "double" in type_name:
        return "floats"
    return "integers" if "int" in type_name else "bools" if "bool" in type_name else "strings"


@functools.lru_cache(maxsize=4096)
def _formals(domain: str, op_type: str, opset: int) -> tuple[_Input, ...]:
    schema = graphs.schema(domain, op_type, opset)
    newest = {formal.name: formal for formal in graphs.schema(domain, op_type, _NEWEST).inputs}
    return tuple(
        _Input(
            formal.name,
            _Option.Optional not in (formal.option, newest.get(formal.name, formal).option)
            and position < schema.min_input,
            formal.type_str if formal.is_homogeneous and "(" not in formal.type_str else None,
            frozenset(map(_kind_in, (*formal.types, *newest.get(formal.name, formal).types))),
        )
        for position, formal in enumerate(schema.inputs)
    )


def check(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Tensor | None], attributes: Mapping[str, AttributeProto]
) -> None:
    """Raises ValueError."""
    key = graphs.domain_of(node.domain), node.op_type, opset
    if (schema := graphs.schema(*key)) is None:
        return
    formals, declared = _formals(*key), schema.attributes
    if len(inputs) > schema.max_input:
        raise ValueError(f"it has {len(inputs)} inputs, and in opset {opset} it takes at most {schema.max_input}")
    for position, formal in enumerate(formals):
        if formal.required and (position >= len(inputs) or inputs[position] is None):
            raise ValueError(f"it lacks its input {formal.name}, which opset {opset} requires")
    for name, attribute in attributes.items():
        wanted = int(declared[name].type) if name in declared else attribute.type
        if wanted not in (attribute.type, _WIDENED.get(attribute.type)):
            have, want = (AttributeProto.AttributeType.Name(code) for code in (attribute.type, wanted))
            raise ValueError(f"its attribute {name!r} is of type {have}, not {want}")
    first: dict[str, DType] = {}
    for position, tensor in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if tensor is None or tensor.dtype is OBJECT:
            continue
        if _kind_in(tensor.dtype.name) not in formal.kinds:
            raise ValueError(f"its input {formal.name} takes {' or '.join(sorted(formal.kinds))}, not {tensor.dtype}")
        if formal.variable and (other := first.setdefault(formal.variable, tensor.dtype)) is not tensor.dtype:
            raise ValueError(f"its inputs must be of one type, but are {other} and {tensor.dtype}; add a Cast")


def attribute_fault(node: onnx.NodeProto, opset: int, attributes: Mapping[str, AttributeProto]) -> str | None:
    """An attribute too few or too many, as a clause. Asked only once the node's lowering has failed."""
    if (schema := graphs.schema(graphs.domain_of(node.domain), node.op_type, opset)) is None:
        return None
    if missing := [name for name, formal in schema.attributes.items() if formal.required and name not in attributes]:
        return f"it lacks its attribute {missing[0]!r}"
    if unknown := [name for name in attributes if name not in schema.attributes]:
        return f"it has an attribute {unknown[0]!r}, which it does not take in opset {opset}"
    return None
