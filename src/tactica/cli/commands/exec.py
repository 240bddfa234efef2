"""`tactica exec`."""

import typer


def register(app: typer.Typer) -> None:
    as_typed = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
    app.command(context_settings=as_typed)(exec)


def exec(context: typer.Context) -> None:
    """Build and time an engine, with trtexec's options."""
    from tactica.cli.trtexec.session import main

    raise typer.Exit(main(context.args))
