"""The table of operator lowerings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import onnx

from tactica.ir.dtypes import OBJECT
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Tensor
from tactica.onnx_model import graphs

from . import branching, objects
from .builder import Builder, Undecided

_Function = TypeVar("_Function", bound=Callable[..., Any])
LOWERINGS: dict[tuple[str, str], dict[int, Callable[..., Any]]] = {}
"""By domain and operator, and then by the first opset that each form serves."""
HOSTED: dict[tuple[str, str], str] = {}
"""When each operator that may run on the host does so."""
ANY_DOMAIN = "*"
"""The domain of an operator that is known by its name alone, as TensorRT's plugins are."""
_TAKES: dict[tuple[str, Callable[..., Any]], str] = {}
"""By operator too, since one function may lower several that take different values."""


def lowering(
    *op_types: str,
    since: int = 1,
    domain: str = "",
    takes: Literal["numbers", "strings", "containers"] = "numbers",
    host: str = "",
) -> Callable[[_Function], _Function]:
    """Register `function(builder, *inputs, **attributes)`, which gives a tensor or a sequence of them.

    An input that is left out is None. Text attributes are `str`, tensors are arrays, and graphs are `Subgraph`.
    `takes` is the most that it handles itself, and `host` says, for the docs, when it runs on the host.
    """

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            _TAKES[op_type, function] = takes
            LOWERINGS.setdefault((domain, op_type), {})[since] = function
            if host:
                HOSTED[domain, op_type] = host
        return function

    return register


def pointwise(
    *op_types: str, since: int = 1, domain: str = ""
) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Register `function(*elements, **attributes)` for an operator whose inputs broadcast together."""

    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @lowering(*op_types, since=since, domain=domain)
        def lower(g: Builder, *inputs: Tensor, **attributes: Any) -> Tensor:
            return g.map(lambda *elements: function(*elements, **attributes), *inputs)

        return function

    return register


def find(domain: str, op_type: str, opset: int) -> Callable[..., Any] | None:
    """The lowering, made to take strings, containers and values of undecided rank as well."""
    forms = LOWERINGS.get((domain, op_type), {})
    if not forms and not onnx.defs.has(op_type, domain):
        forms = LOWERINGS.get((ANY_DOMAIN, op_type), {})
    since = max((version for version in forms if version <= opset), default=None)
    if since is None:
        return None
    function = forms[since]

    @functools.wraps(function)
    def lower(g: Builder, /, *inputs: Tensor | None, **attributes: Any) -> Any:
        try:
            return typed(g, *inputs, **attributes)
        except Undecided as undecided:
            results = branching.for_each_value(g, undecided, lambda: _asked(g, lower(g, *inputs, **attributes)))
            return _in_place(g, results)

    def typed(g: Builder, /, *inputs: Tensor | None, **attributes: Any) -> Any:
        is_cast = not domain and op_type in ("Cast", "CastLike")
        makes_text = is_cast and attributes.get("to") == onnx.TensorProto.STRING
        if not makes_text and all(x is None or (type(x) is Tensor and x.dtype is not OBJECT) for x in inputs):
            return function(g, *inputs, **attributes)
        takes = _TAKES.get((op_type, function), "numbers")

        def call(*values: Any) -> Any:
            return function(g, *values, **attributes)

        def decided(*values: Any) -> list[Tensor]:
            if takes != "containers" and any(isinstance(x, objects.Container) for x in values):
                return branching.for_each_side(g, [x and branching.unboxed(g, x) for x in values], decided)
            results: Tensor | Sequence[Tensor]
            if is_cast and (makes_text or any(map(objects.is_text, values))):
                results = objects.cast_text(g, *values, **attributes)
            elif takes == "numbers" and any(map(objects.is_text, values)):
                results = objects.through_codes(g, values, call, _text_outputs(g, domain, values))
            else:
                results = call(*values)
            return _asked(g, results)

        return _in_place(g, branching.for_each_side(g, inputs, decided))

    return lower


def is_known(domain: str, op_type: str, opset: int) -> bool:
    """Whether the operator has a lowering, or a function body in the standard."""
    if find(domain, op_type, opset) is not None:
        return True
    schema = graphs.schema(domain, op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _asked(g: Builder, results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """The results that the node has names for."""
    given = [results] if isinstance(results, Tensor) else results
    return [given[at] for at, wanted in enumerate(g.node.outputs) if wanted]


def _in_place(g: Builder, asked: Sequence[Tensor]) -> list[Tensor | None]:
    rest = iter(asked)
    return [next(rest) if wanted else None for wanted in g.node.outputs]


def _text_outputs(g: Builder, domain: str, inputs: Sequence[Tensor | None]) -> Callable[[int], bool]:
    """Tells which outputs have the type of the inputs that are strings."""
    if (schema := graphs.schema(domain, g.node.op_type, g.node.opset)) is None:
        raise ValueError("it does not take strings")
    formals = [schema.inputs[min(at, len(schema.inputs) - 1)] for at, x in enumerate(inputs) if objects.is_text(x)]
    if not all("tensor(string)" in formal.types for formal in formals):
        raise ValueError("it does not take strings")
    kinds = {formal.type_str for formal in formals}
    if any(x and not objects.is_text(x) and f.type_str in kinds for x, f in zip(inputs, schema.inputs, strict=False)):
        raise ValueError("it mixes strings with numbers")
    return lambda at: g.node.outputs[at] and schema.outputs[min(at, len(schema.outputs) - 1)].type_str in kinds
