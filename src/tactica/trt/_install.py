"""Makes `import tensorrt` give this package."""

from __future__ import annotations

import sys
from pathlib import Path

from tactica.errors import Error

from ._base import Version8

APIS = (8, 10, 11)
CHILDREN = str(Path(__file__).with_name("_children"))
"""Holds a module and a distribution named tensorrt, for child processes and for `importlib.metadata`."""


def install(api: int | None = None) -> None:
    """Register this package as `tensorrt`, for libraries that import that themselves.

    With `api=10` or 11 the calls that TensorRT 10 removed are hidden, so that libraries which probe for them take
    their newer path.
    """
    if api is not None and api not in APIS:
        raise Error(f"`api` is one of {', '.join(map(str, APIS))}, not {api!r}.")
    own = sys.modules[__name__.rpartition(".")[0]]
    if (sys.modules.get("tensorrt") or own) is not own:
        raise Error("another `tensorrt` has been imported already. Call tactica.trt.install() before that import.")
    sys.modules["tensorrt"] = own
    if CHILDREN not in sys.path:
        sys.path.insert(1, CHILDREN)
    Version8.hidden = api is not None and api > 8
