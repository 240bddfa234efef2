"""Finds the commands, and turns errors into one message and an exit status."""

from __future__ import annotations

import ast
import importlib
import io
import logging
import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tactica
from tactica.errors import UsageError

from . import commands, output

_FIRST = ("build", "run", "bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tactica {tactica.__version__}")
        raise typer.Exit


def _common_options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every decision.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Turn an ONNX model into a tuned engine, and run it."""
    if verbose:
        logging.getLogger("tactica").setLevel(logging.DEBUG)


def _summary(name: str) -> str:
    """The first line of a command's docstring, read from its source, since importing all commands takes seconds."""
    body = ast.parse(pkgutil.get_data(commands.__name__, f"{name}.py") or b"").body
    function = next(node for node in body if isinstance(node, ast.FunctionDef) and node.name == name)
    return (ast.get_docstring(function) or "").partition("\n")[0]


def application(wanted: str | None) -> typer.Typer:
    """With the wanted command, or else with only the name and summary of each."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_common_options)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    if wanted in names:
        module = importlib.import_module(f"{commands.__name__}.{wanted}")
        app.command(cls=getattr(module, "Command", None))(getattr(module, wanted))
    else:
        for name in sorted(names, key=lambda name: (*_FIRST, name).index(name)):
            app.command(name, short_help=_summary(name))(lambda: None)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit: 0, 1 for a failure, or 2 for a wrong call."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the terminal lacks.
    try:
        with output.logging_to_stderr():
            arguments = sys.argv[1:] if arguments is None else arguments
            wanted = next((word for word in arguments if not re.fullmatch("-v+|--verbose|--", word)), None)
            application(wanted)(args=arguments, prog_name="tactica")
    except tactica.Error as error:
        output.say(f"error: {error}", "red", stderr=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        output.say("error: the host is out of memory. Use smaller inputs, or free some.", "red", stderr=True)
        sys.exit(1)
