"""Steps that run as Python on the host."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

HostFunction: TypeAlias = Callable[..., Sequence[Any]]


def resolve(name: str, payload: Any) -> HostFunction:
    """The payload names a function of `tactica.host.<name>` and its settings, unless that has its own `prepare`."""
    module = importlib.import_module(f"tactica.host.{name}")
    if hasattr(module, "prepare"):
        return module.prepare(payload)
    function = functools.partial(getattr(module, payload["function"]), **payload["settings"])
    return lambda *arguments: result if isinstance(result := function(*arguments), tuple) else (result,)


def ranks_present(container: Any) -> int:
    """The one value that a plan may need of a sequence or an optional: a bit for each rank among its tensors."""
    tensors = container if isinstance(container, (list, tuple)) else () if container is None else [container]
    return sum({1 << np.ndim(tensor) for tensor in tensors})
