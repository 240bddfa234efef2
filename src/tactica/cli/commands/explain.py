"""`tactica explain`."""

import sys
from typing import Annotated

from tactica import tools
from tactica.cli import options, output
from tactica.cli.declaring import argument

_MOST_NODES = 24


def explain(
    log: Annotated[str, argument("LOG", "A log's file, or - for standard input.")] = "-",
    model: Annotated[str | None, argument("MODEL", "The ONNX model that it is of.")] = None,
    as_json: options.Json = False,
) -> None:
    """Say why a TensorRT, trtexec or DeepStream run failed."""
    if log == "-" and sys.stdin.isatty():
        output.say("Paste the log, and end it with Ctrl-D (on Windows, Ctrl-Z and Enter).", stderr=True)
    found = tools.explain(getattr(sys.stdin, "buffer", sys.stdin) if log == "-" else log, model)
    if as_json:
        output.print_json(found)
        return
    output.say(f"{found.failed}." if found.failed else "No failure was found in the log.", "bold")
    sure = "" if found.confidence == "none" else f" ({found.confidence} confidence)"
    output.section(f"Likely cause: {found.cause}{sure}", [found.explanation])
    output.section("Evidence", (f"line {one.line}: {one.text}" for one in found.evidence))
    nodes = list(map(output.node_row, found.nodes))
    if len(nodes) > _MOST_NODES:
        half = _MOST_NODES // 2
        nodes[half:-half] = [("...", "", f"{len(nodes) - _MOST_NODES} more; --json lists all")]
    output.titled_table("Nodes", nodes)
    output.section("The model needs", found.relations, mark="- ")
    output.section("To fix it under TensorRT", found.fixes, mark="- ")
    output.section("To build it with tactica", [found.command])
    output.section("Notes", found.notes, mark="- ")
