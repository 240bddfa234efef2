"""Calls the NumPy form of a plugin."""

from __future__ import annotations

from typing import Any

import numpy as np

from tactica.ir import dtypes
from tactica.plugins import registry
from tactica.runtime.loading import HostFunction


def _attribute(stored: Any) -> Any:
    if isinstance(stored, dict):
        return np.array(stored["values"], dtypes.named(stored["type"]).numpy).reshape(stored["shape"])
    return list(map(_attribute, stored)) if isinstance(stored, (list, tuple)) else stored


def prepare(payload: dict[str, Any]) -> HostFunction:
    registry.require({payload["name"]: payload["module"]}, "to run", "numpy")
    function = registry.PLUGINS[payload["name"]].forms["numpy"]
    attributes = {name: _attribute(stored) for name, stored in payload["attributes"].items()}
    types = [dtypes.named(name).numpy for name in payload["types"]]

    def run(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        results = function(*(next(remaining) if given else None for given in payload["given"]), **attributes)
        results = results if isinstance(results, (tuple, list)) else [results]
        if len(results) != len(types):
            raise ValueError(f"its plugin gave {len(results)} results, where {len(types)} were described")
        # Always a copy, since the function may keep its result and change it.
        return [np.asarray(r).astype(dtype, casting="same_kind") for r, dtype in zip(results, types, strict=True)]

    return run
