"""`tactica refit`."""

from typing import Annotated

import typer

import tactica
from tactica.cli import options, output
from tactica.cli.results import check_target


def register(app: typer.Typer) -> None:
    app.command()(refit)


def refit(
    path: options.EnginePath,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file of the same structure.")],
    target: options.Updated = None,
    plugins: options.Plugin = None,
    device: options.Device = "auto",
    quiet: options.Quiet = False,
) -> None:
    """Give an engine the weights of another export of its model, with no compiling or tuning."""
    target = path if target is None else target
    check_target(target, [model])
    engine = tactica.load(path, device)
    engine.refit(model)
    engine.save(target)
    if not quiet:
        output.say(f"Wrote {target}, with the weights of {model}", "bold")
