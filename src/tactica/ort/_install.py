"""Makes `import onnxruntime` give this package's names."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys

from tactica.errors import Error

_NAME = "onnxruntime"


def install() -> None:
    """Stand in for `onnxruntime`, for libraries that import that themselves.

    Where it is installed, its subpackages stay importable, since Optimum and others take helpers from them.
    """
    own = sys.modules[__name__.rpartition(".")[0]]
    if imported := sys.modules.get(_NAME):
        if getattr(imported, "InferenceSession", None) is not own.InferenceSession:
            raise Error("`onnxruntime` has been imported already. Call tactica.ort.install() before that import.")
        return
    spec = importlib.util.find_spec(_NAME) or importlib.machinery.ModuleSpec(_NAME, None, is_package=True)
    sys.modules[_NAME] = stand_in = importlib.util.module_from_spec(spec)
    vars(stand_in).update({name: getattr(own, name) for name in (*own.__all__, "__version__")})
