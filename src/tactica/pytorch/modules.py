"""`tactica.compile`: a callable that stands for a module."""

from __future__ import annotations

import inspect
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tactica.api import build
from tactica.engine import Engine
from tactica.errors import Error, ShapeError, log
from tactica.ir import dtypes
from tactica.ir.interface import UNLIMITED

from .tracing import Call, Output, Traced, trace

_MAX_REMEMBERED_SHAPES = 4096


def _for_engine(tensor: torch.Tensor, on_gpu: bool) -> Any:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_cuda and on_gpu:
        return tensor
    # NumPy takes bfloat16 and float8 from PyTorch only as bytes.
    dtype = dtypes.named(str(tensor.dtype).removeprefix("torch.")).numpy
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _from_engine(result: Any, device: torch.device | None) -> Any:
    if isinstance(result, np.ndarray):
        dtype = getattr(torch, result.dtype.name)
        flat = (
            torch.from_numpy(result.reshape(-1).view(np.uint8)).view(dtype)
            if result.size
            else torch.empty(0, dtype=dtype)
        )
        tensor = flat.reshape(result.shape)
    else:
        tensor = torch.from_dlpack(result)
    return tensor.item() if device is None else tensor.to(device)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Without it, a backward pass through a larger model would leave out this part and say nothing."""

    @staticmethod
    def forward(_: Any, run: Callable[[], list[Any]], *sources: torch.Tensor) -> tuple[Any, ...]:
        return tuple(run())

    @staticmethod
    def backward(*_: Any) -> None:
        raise Error("tactica's engines compute no gradients. Train the module itself, and compile it afterwards.")


@dataclass(frozen=True)
class _Variant:
    form: Any
    shapes: list[torch.Size]
    traced: Traced
    engine: Engine

    def run(self, tensors: Sequence[torch.Tensor], learned: Sequence[torch.Tensor]) -> Any:
        def leaves() -> list[Any]:
            on_gpu, traced = self.engine.device != "cpu", self.traced
            results = self.engine.run(
                {name: _for_engine(x, on_gpu) for name, x in zip(traced.inputs, tensors, strict=True)}
            )
            return [_from_engine(results[x.name], x.device) if isinstance(x, Output) else x for x in traced.outputs]

        sources = [x for x in (*tensors, *learned) if x.requires_grad] if torch.is_grad_enabled() else []
        return pytree.tree_unflatten(
            _NoGradient.apply(leaves, *sources) if sources else leaves(), self.traced.structure
        )


def _profile(traced: Traced, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    profile = {}
    for name, ranges, tensor in zip(traced.inputs, traced.ranges, tensors, strict=True):
        if any(ranges):
            low, high = zip(*(own or (n, n) for own, n in zip(ranges, tensor.shape, strict=True)), strict=True)
            profile[name] = (None, tensor.shape, None) if UNLIMITED in high else (low, tensor.shape, high)
    return profile


class CompiledModule:
    """Made by `tactica.compile`. It takes the module's arguments, and gives its results."""

    def __init__(self, module: Callable[..., Any], options: Mapping[str, Any], learned: Sequence[torch.Tensor]) -> None:
        """`learned` are the weights of which a caller might ask the gradient."""
        self._module, self._options = module, options
        self._learned = [weight for weight in learned if weight.requires_grad][:1]
        self._signature = inspect.signature(module.forward if isinstance(module, torch.nn.Module) else module)
        self._variants: list[_Variant] = []
        self._by_shapes: dict[tuple[torch.Size, ...], _Variant] = {}
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        """The latest that it built."""
        return self._variants[-1].engine

    def save(self, path: Any) -> None:
        """Save `engine`. It needs no PyTorch to load, and takes the tensors by their arguments' names."""
        self.engine.save(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._signature, args, kwargs)
        shapes = tuple(tensor.shape for tensor in call.tensors)
        if (variant := self._by_shapes.get(shapes)) is None or variant.form != call.form:
            with self._lock:
                if len(self._by_shapes) >= _MAX_REMEMBERED_SHAPES:
                    self._by_shapes.clear()
                variant = self._by_shapes[shapes] = self._variant_for(call)
        return variant.run(call.tensors, self._learned)

    def _variant_for(self, call: Call) -> _Variant:
        alike = [variant for variant in self._variants if variant.form == call.form]
        if found := next((variant for variant in alike if variant.traced.holds(call.tensors)), None):
            return found
        log.warning(
            "The module is compiled again, since this call's %s differ from those so far.",
            "shapes" if alike else "arguments, types or devices",
        )
        dynamic = [
            {
                axis: torch.export.Dim.AUTO
                for axis, n in enumerate(x.shape)
                if any(v.shapes[at][axis] != n for v in alike)
            }
            for at, x in enumerate(call.tensors)
        ]
        return self._compile(call, dynamic)

    def _compile(self, call: Call, dynamic: Sequence[Any]) -> _Variant:
        devices = [*call.tensors, *(self._module.parameters() if isinstance(self._module, torch.nn.Module) else ())]
        options = {"device": next((str(x.device) for x in devices if x.is_cuda), "auto"), **self._options}
        with tempfile.TemporaryDirectory(prefix="tactica-", ignore_cleanup_errors=True) as folder:
            traced = trace(self._module, call, dynamic, path := Path(folder, "module.onnx"))
            engine = build(path, **{"profiles": [_profile(traced, call.tensors)], **options})
        self._variants.append(_Variant(call.form, [tensor.shape for tensor in call.tensors], traced, engine))
        return self._variants[-1]


def _dynamic_axes(call: Call, dynamic_shapes: Any, profiles: Any) -> list[Any]:
    """For each tensor, from `torch.export`'s form or else from the profiles."""
    if dynamic_shapes is None:
        listed = [profiles] if isinstance(profiles, Mapping) else profiles or []
        shapes = ([x for one in listed for x in one.get(name, ())] for name in call.names())
        return [
            {
                axis: torch.export.Dim.AUTO
                for axis, n in enumerate(tensor.shape)
                if any(x is None or x[axis : axis + 1] != (n,) for x in own)
            }
            for tensor, own in zip(call.tensors, ([x and tuple(x) for x in own] for own in shapes), strict=True)
        ]
    by_name = (
        dynamic_shapes
        if isinstance(dynamic_shapes, Mapping)
        else dict(zip(call.arguments, dynamic_shapes, strict=False))
    )
    if unknown := [name for name in by_name if name not in call.arguments]:
        raise ShapeError(
            f"dynamic_shapes names {unknown[0]!r}, but the example has {', '.join(map(repr, call.arguments))}."
        )
    found = []
    for name, value in call.arguments.items():
        leaves, structure = pytree.tree_flatten(value)
        own = [None] * len(leaves) if by_name.get(name) is None else structure.flatten_up_to(by_name[name])
        found += [axes for axes, leaf in zip(own, leaves, strict=True) if isinstance(leaf, torch.Tensor)]
    return found


def compile(
    module: Callable[..., Any], example_inputs: Any, *, dynamic_shapes: Any = None, **options: Any
) -> CompiledModule:
    """Compile a PyTorch module, or a function of tensors, with the weights that it has now.

    example_inputs  a tensor, a tuple of arguments, or a dict of keyword arguments
    dynamic_shapes  as for `torch.export`, such as {"x": {0: Dim("batch", max=32)}}. The example is tuned for.
    options         as for `tactica.build`. `profiles` can say what `dynamic_shapes` would.

    A call that the engine does not cover compiles another, in which the axes that have varied are dynamic.
    """
    if not callable(module):
        raise Error(f"`compile` takes a PyTorch module, not a {type(module).__name__}. For ONNX, use `tactica.build`.")
    learned = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
    compiled = CompiledModule(module, options, learned)
    is_named, is_listed = isinstance(example_inputs, Mapping), isinstance(example_inputs, (tuple, list))
    args = () if is_named else example_inputs if is_listed else (example_inputs,)
    try:
        call = Call(compiled._signature, args, example_inputs if is_named else {})
    except TypeError as error:
        raise ShapeError(f"the example does not suit the module's arguments {compiled._signature}: {error}.") from None
    compiled._compile(call, _dynamic_axes(call, dynamic_shapes, options.get("profiles")))
    compiled._options = {name: value for name, value in options.items() if name != "profiles"}
    return compiled
