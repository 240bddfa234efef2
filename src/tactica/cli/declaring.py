"""How commands declare their options to typer."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter
from typing import Any, get_type_hints

import typer


def argument(metavar: str, about: str) -> Any:
    return typer.Argument(metavar=metavar, help=about)


def option(metavar: str, about: str, *names: str, **more: Any) -> Any:
    """One that takes a value. With no `names`, it is named for its parameter."""
    return typer.Option(*names, metavar=metavar, help=about, **more)


def switch(*names: str, about: str = "") -> Any:
    """One that takes no value. With no `about`, the help leaves it out."""
    return typer.Option(*names, help=about, hidden=not about, show_default=False)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a command's parameter `flags` stand for an option for each field of its dataclass."""
    parameters = dict(inspect.signature(command, eval_str=True).parameters)
    group, own = parameters.pop("flags").annotation, parameters.values()
    hints, names = get_type_hints(group, include_extras=True), [field.name for field in fields(group)]
    names.sort(key=lambda name: name not in group.__annotations__)  # The help lists those of a base class last.
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hints[name]) for name in names]

    def expanded(**given: Any) -> None:
        flags = group(**{name: given.pop(name) for name in names})
        command(flags=flags, **given)

    functools.update_wrapper(expanded, command, ("__module__", "__name__", "__doc__"))
    expanded.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
    expanded.__dict__["__signature__"] = inspect.Signature([*own, *added])
    return expanded
