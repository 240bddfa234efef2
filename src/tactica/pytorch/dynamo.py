"""The backend of `torch.compile(module, backend="tactica", options={...})`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tactica.errors import ModelError, log

from .modules import CompiledModule
from .tracing import Call


def _is_weight(value: Any) -> bool:
    """Dynamo passes a module's parameters and buffers as inputs, and marks them."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


class _Graph:
    """One graph serves every module of a class, so it has an engine for each set of weights."""

    def __init__(self, graph: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        fakes = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self._weights = [at for at, example in enumerate(examples) if _is_weight(example)]
        tensors = {
            at: fake for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor) and at not in self._weights
        }
        axes = [
            (at, axis, n) for at, x in tensors.items() for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)
        ]
        places = {size.node.expr: (at, axis) for at, axis, size in axes}
        self._sizes = {
            at: places[fake.node.expr]
            for at, fake in enumerate(fakes)
            if isinstance(fake, torch.SymInt) and fake.node.expr in places
        }
        """The inputs that only repeat a tensor's size, each with that tensor and axis."""
        self._rest = [at for at in range(len(fakes)) if at not in self._weights and at not in self._sizes]
        self._dynamic = [{axis: torch.export.Dim.AUTO for own, axis, _ in axes if own == at} for at in tensors]
        self._compiled: dict[tuple[int, ...], tuple[Any, CompiledModule]] = {}
        self._has_failed = False

    def _compile(self, weights: Sequence[torch.Tensor], rest: Sequence[Any]) -> CompiledModule:
        known = {at: weight.detach() for at, weight in zip(self._weights, weights, strict=True)}

        def function(*inputs: Any) -> Any:
            given = known | dict(zip(self._rest, inputs, strict=True))
            given |= {at: given[tensor].shape[axis] for at, (tensor, axis) in self._sizes.items()}
            return self._graph(*(given[at] for at in range(len(given))))

        learned = [torch.zeros((), requires_grad=True)] * any(weight.requires_grad for weight in weights)
        compiled = CompiledModule(function, self._options, learned)
        compiled._compile(Call(compiled._signature, rest, {}), self._dynamic)
        return compiled

    def __call__(self, *inputs: Any) -> Any:
        if self._has_failed:
            return self._graph(*inputs)
        weights, rest = [inputs[at] for at in self._weights], [inputs[at] for at in self._rest]
        key, stamps = tuple(map(id, weights)), _stamps(weights)
        seen, compiled = self._compiled.get(key, (None, None))
        try:
            if compiled is None or seen != stamps:
                if compiled is not None:
                    log.warning("The module is compiled again, since its weights have changed.")
                self._compiled[key] = stamps, (compiled := self._compile(weights, rest))
                for weight in weights if seen is None else ():
                    weakref.finalize(weight, self._compiled.pop, key, None)
            return compiled(*rest)
        except ModelError as error:
            log.warning("A part of the module runs in plain PyTorch, since %s", error)
            self._has_failed = True
            return self._graph(*inputs)


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """`options` are those of `tactica.build`. It builds at the first call, once Dynamo has stopped tracing."""
    return _Graph(graph, example_inputs, options or {})
