"""Traces one call of a module to an ONNX file, and keeps the conditions under which that file is the module."""

from __future__ import annotations

import contextlib
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx.experimental import _config as symbolic_shapes
from torch.utils import _pytree as pytree

from tactica.errors import ModelError
from tactica.ir.interface import UNLIMITED

from .translations import translations

_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def _named_leaves(tree: Any, default: str) -> tuple[list[str], list[Any], Any]:
    """A leaf is named by its path, such as `past.0.key`."""
    found, structure = pytree.tree_flatten_with_path(tree)
    paths = ([str(astuple(key)[0]) for key in path] for path, _ in found)
    names = [".".join(path if path and not path[0].isdigit() else [default, *path]) for path in paths]
    return names, [leaf for _, leaf in found], structure


class Call:
    """A call's arguments by name, so that it does not matter which were given by keyword."""

    def __init__(self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        bound = signature.bind(*args, **kwargs)
        self._signature, self._own_names = signature, list(bound.arguments)
        self.arguments = dict(bound.arguments)
        self._rest = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), None)
        if self._rest in self.arguments:
            self.arguments.update(sorted(self.arguments.pop(self._rest).items()))
        self._leaves, self._structure = pytree.tree_flatten(self.arguments)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        described = (
            (x.dtype, x.dim(), x.device) if isinstance(x, torch.Tensor) else (type(x), x) for x in self._leaves
        )
        self.form = self._structure, tuple(described)
        """All but its tensors' sizes and values."""

    def names(self) -> list[str]:
        """Those of its tensors."""
        names, leaves, _ = _named_leaves(self.arguments, "input")
        for name, leaf in zip(names, leaves, strict=True):
            if not isinstance(leaf, (torch.Tensor, *_CONSTANTS)):
                raise ModelError(
                    f"the argument {name!r} is a {type(leaf).__name__}. Arguments can be tensors, numbers, strings "
                    "and None, and tuples, lists and dicts of those."
                )
        return [name for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)]

    def repeat(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Make the same call with other tensors."""
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        rest = pytree.tree_unflatten(leaves, self._structure)
        bound = self._signature.bind_partial()
        bound.arguments.update({name: rest.pop(name) for name in self._own_names if name != self._rest})
        return function(*bound.args, **bound.kwargs, **rest)


@dataclass(frozen=True)
class Output:
    name: str
    device: torch.device | None
    """None for a number, which the engine gives as a tensor."""


@dataclass(frozen=True)
class Traced:
    inputs: list[str]
    outputs: list[Any]
    """An `Output` or a constant for each leaf of the result."""
    structure: Any
    ranges: list[list[tuple[int, int] | None]]
    """For each input, the least and the greatest size of each dynamic axis."""
    holds: Callable[[Sequence[torch.Tensor]], bool]
    """Whether the module's Python would take the same way for tensors of these shapes."""


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives tensors alone, as an engine does."""

    def __init__(self, module: Callable[..., Any], call: Call, note: Callable[[list[Any], Any], None]) -> None:
        super().__init__()
        self.module, self._repeat, self._note = module, call.repeat, note
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names, leaves, structure = _named_leaves(self._repeat(self.module, tensors), "output")
        outputs, results = list[Any](), []
        for name, leaf in zip(names, leaves, strict=True):
            if isinstance(leaf, _CONSTANTS):
                outputs.append(leaf)
            elif isinstance(leaf, torch.Tensor):
                outputs.append(Output(name, leaf.device))
                results.append(leaf.clone())  # Each output needs a node of its own, to carry its name.
            elif type(leaf) in _NUMBERS:
                outputs.append(Output(name, None))
                results.append(torch.scalar_tensor(leaf, dtype=_NUMBERS[type(leaf)]))
            else:
                raise ModelError(
                    f"the module's result holds a {type(leaf).__name__} as {name!r}, which is neither a tensor nor a "
                    "container that PyTorch can flatten. For a cache of transformers, pass use_cache=False."
                )
        self._note(outputs, structure)
        return tuple(results)


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """PyTorch's exporters warn of their own insides, and their errors are pages long."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        # Without this setting a trace assumes, unrecorded, that no dynamic size is 1.
        with warnings.catch_warnings(), torch.no_grad(), symbolic_shapes.patch(backed_size_oblivious=True):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except ModelError:
        raise
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n\n")[0][:1000]
        raise ModelError(f"PyTorch cannot export the module: {type(cause).__name__}: {reason}") from error
    finally:
        log.setLevel(level)


def _refuse_mutation(program: Any, names: Sequence[str]) -> None:
    given = dict(zip(program.graph_signature.user_inputs, names, strict=True))
    for spec in program.graph_signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            what = f"its argument {given[spec.target]!r}" if spec.target in given else repr(spec.target)
            raise ModelError(
                f"the module changes {what} in place, which an engine cannot do. "
                "If it is in training mode, call eval(). Otherwise have it work on a copy."
            )


def _conditions(fakes: Sequence[Any]) -> tuple[list[list[tuple[int, int] | None]], Callable[..., bool]]:
    """The ONNX file leaves out what the trace assumed of the sizes."""
    sizes = [size for fake in fakes for size in fake.shape]
    symbolic = {
        at: size for at, size in enumerate(sizes) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }
    fixed = {at: int(size) for at, size in enumerate(sizes) if at not in symbolic}
    environment = next((size.node.shape_env for size in symbolic.values()), None)
    guards = environment and environment.produce_guards_expression(list(symbolic.values()))

    def limits(size: Any) -> tuple[int, int] | None:
        if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
            return None
        bounds = size.node.shape_env.bound_sympy(size.node.expr)
        return int(max(bounds.lower, 0)), int(min(bounds.upper, UNLIMITED))

    def holds(tensors: Sequence[torch.Tensor]) -> bool:
        given = [size for tensor in tensors for size in tensor.shape]
        if any(given[at] != size for at, size in fixed.items()):
            return False
        return not (environment and guards) or environment.evaluate_guards_expression(
            guards, [given[at] for at in symbolic]
        )

    return [list(map(limits, fake.shape)) for fake in fakes], holds


def trace(module: Callable[..., Any], call: Call, dynamic: Sequence[Any], path: Path) -> Traced:
    """`dynamic` has, for each tensor, its dynamic axes as `torch.export` takes them."""
    names, found = call.names(), list[Any]()
    flat = _Flat(module, call, lambda *noted: found.extend(noted))
    # A tensor that is given twice would be traced as one input.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in call.tensors)
    with _exporting():
        shapes = (tuple(dynamic),) if any(dynamic) else None
        program = torch.export.export(flat, examples, dynamic_shapes=shapes, strict=False).run_decompositions({})
        _refuse_mutation(program, names)
        outputs, structure = found[-2:]
        outputs = [
            replace(x, name=f"{x.name}.new") if isinstance(x, Output) and x.name in names else x for x in outputs
        ]
        results = [output.name for output in outputs if isinstance(output, Output)]
        if not results:
            raise ModelError("the module returns no tensor, so there is nothing to compute.")
        exported = torch.onnx.export(
            program,
            input_names=names,
            output_names=results,
            custom_translation_table=translations(program),
            optimize=False,
            verbose=False,
        )
        exported.save(path, external_data=True)
    placeholders = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    return Traced(
        names, outputs, structure, *_conditions([placeholders[x] for x in program.graph_signature.user_inputs])
    )
