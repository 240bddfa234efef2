"""The plugins of this process, and how more are loaded."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tactica.errors import PluginError, log
from tactica.plan.plan import HostStep, Plan, nested
from tactica.text import shell_words

from .definition import Plugin

ENTRY_POINT_GROUP = "tactica.plugins"
FORMS = ("ops", "kernel", "numpy")

_Function = TypeVar("_Function", bound=Callable[..., Any])


PLUGINS: dict[str, Plugin] = {}


def _home(function: Callable[..., Any]) -> str:
    """No folder, since it goes into engine files."""
    name = getattr(function, "__module__", None) or "__main__"
    is_script = name == "__main__" or name.startswith("_tactica_plugin_")
    return os.path.basename(getattr(sys.modules.get(name), "__file__", None) or name) if is_script else name


def plugin(
    domain: str, op_type: str, *, form: str = "ops", outputs: Callable[..., Any] | None = None
) -> Callable[[_Function], _Function]:
    """Define an operator by a function of its inputs, with its attributes as keywords.

    form     "ops": the function composes `tactica.ops`, so that it fuses and runs on every device.
             "kernel": the same, but it may also call `tactica.ops.launch`, so it serves only GPUs.
             "numpy": it is called on arrays at each run.
             An operator may have several. A build takes the first of "kernel", "ops" and "numpy" that suits.
    outputs  for "numpy", a function like that of "ops" that gives `tactica.ops.empty` tensors like the results.
             By default there is one result, like the first input.
    """
    if not isinstance(domain, str) or not isinstance(op_type, str) or not op_type:
        raise PluginError('a plugin needs a domain and an operator, as in @tactica.plugin("com.example", "MyOp").')
    if form not in FORMS:
        raise PluginError(f"the plugin {op_type!r} has the unknown form {form!r}. Use one of {', '.join(FORMS)}.")
    if outputs is not None and form != "numpy":
        raise PluginError(f"the plugin {op_type!r} has `outputs`, which only form='numpy' takes.")

    def register(function: _Function) -> _Function:
        from .lowering import install

        fresh = Plugin("" if domain == "ai.onnx" else domain, op_type)
        found, home = PLUGINS.setdefault(fresh.name, fresh), _home(function)
        if form in found.forms and found.module != home:
            log.warning("The plugin %s of %r replaces that of %r.", found.name, home, found.module)
        found.module, found.forms[form] = home, function
        found.outputs = outputs if form == "numpy" else found.outputs
        install(found)
        return function

    return register


@functools.cache
def load_entry_points() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:  # A broken package must not stop models that do not need it.
            log.warning("The plugins of %r cannot be loaded: %s: %s", entry.value, type(error).__name__, error)


def _import_file(path: Path) -> None:
    name = "_tactica_plugin_" + hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise


def _import_named(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as missing:
        # A console script does not look in the current folder, as `python -m` does.
        beside = Path(*name.split(".")).with_suffix(".py")
        if not f"{name}.".startswith(f"{missing.name}.") or not beside.is_file():
            raise
        _import_file(beside)


def load_plugins(*modules: str | os.PathLike[str]) -> None:
    """Import modules, or .py files, that define plugins. Those of installed packages' entry points come too."""
    load_entry_points()
    for name in (os.fspath(module) for module in modules):
        if name.lower().endswith((".so", ".dll")):
            raise PluginError(f"{name!r} is a native library, as TensorRT's plugins are. Write the operator in Python.")
        try:
            _import_file(Path(name).expanduser()) if name.endswith(".py") else _import_named(name)
        except Exception as error:
            raise PluginError(f"cannot load the plugin module {name!r}: {type(error).__name__}: {error}") from error


def require(needed: Mapping[str, str], purpose: str, form: str | None = None) -> None:
    """`needed` gives the module of each plugin by its name."""

    def missing() -> list[str]:
        return [name for name in needed if name not in PLUGINS or (form and form not in PLUGINS[name].forms)]

    if missing():
        load_entry_points()
    if names := missing():
        listed = ", ".join(f"{name} (from {needed[name]!r})" for name in names)
        raise PluginError(
            f"{purpose}, the engine needs plugins that are not loaded: {listed}. "
            f"Pass `{shell_words(['--plugin', needed[names[0]]])}`, or import it first."
        )


def require_hosted(plans: Iterable[Plan | None]) -> None:
    """The NumPy forms that plans call. The other forms are inside the plans."""
    items = (item for plan in plans if plan for item in nested(plan.body.items))
    payloads = (item.payload for item in items if isinstance(item, HostStep) and item.function == "plugin")
    require({payload["name"]: payload["module"] for payload in payloads}, "to run", "numpy")
