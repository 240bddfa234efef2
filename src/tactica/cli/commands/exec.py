"""`tactica exec`."""

import typer
from typer.core import TyperCommand

from tactica.cli.trtexec.session import main


class Command(TyperCommand):
    """Hands on the arguments as they were typed."""

    allow_extra_args = ignore_unknown_options = True

    def get_help_option(self, ctx: object) -> None:
        return None


def exec(context: typer.Context) -> None:
    """Build and time an engine, with trtexec's options."""
    raise typer.Exit(main(context.args))
