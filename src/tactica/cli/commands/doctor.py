"""`tactica doctor`."""

import typer

from tactica import tools
from tactica.cli import options, output


def doctor(device: options.Device = "auto", as_json: options.Json = False) -> None:
    """Show what this machine has for tactica, try it, and say how to fix what is wrong."""
    found = tools.doctor(device)
    if as_json:
        output.print_json(found)
    else:
        output.say(", ".join(f"{name} {version}" for name, version in found.versions.items()) + "\n")
        output.table(None, ((one.name, one.status, one.found) for one in found.findings))
        for one in (one for one in found.findings if one.cost):
            output.section(f"{one.name}: {one.status}", [f"Cost: {one.cost}", f"Fix: {one.fix}"], "bold yellow")
        verdict = f"Engines run on {found.device}." if found.device else "No engine can run here."
        output.heading(verdict if found.ok else f"The device cannot be used. {verdict}", "bold" if found.ok else "red")
    if not found.ok:
        raise typer.Exit(1)
