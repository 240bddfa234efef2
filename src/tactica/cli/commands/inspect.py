"""`tactica inspect`."""

import os
from typing import Annotated, Any

from typer.core import TyperCommand

import tactica
from tactica import tools
from tactica.cli import options, output
from tactica.cli.declaring import argument, option, switch
from tactica.cli.inputs import input_files, load_inputs
from tactica.cli.results import check_target
from tactica.compiler.refit import recipe_of
from tactica.errors import UsageError
from tactica.onnx_model import signature
from tactica.runtime import engine_file
from tactica.text import format_bytes, format_dims
from tactica.tools.inspecting.engines import PlanView
from tactica.tools.inspecting.models import ModelView
from tactica.tools.inspecting.wording import facts, plan_facts, time_text

_MOST_WEIGHTS = 10
_MOST_NODES = 4


class Command(TyperCommand):
    """The file after --html may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        alone = sum(not word.startswith("-") for word in args) == 1
        pairs = zip(args, [*args[1:], "-"], strict=False)
        return super().parse_args(ctx, [w + "=" * (w == "--html" and (alone or n.startswith("-"))) for w, n in pairs])


def _show_model(view: ModelView, everything: bool) -> None:
    weights = view.weights if everything else view.weights[:_MOST_WEIGHTS]
    cells = ((w.name, w.dtype, format_dims(w.shape), format_bytes(w.bytes)) for w in weights)
    output.titled_table("Weights" if len(weights) == len(view.weights) else "The largest weights", cells, right=[3])
    output.titled_table("Nodes", map(output.node_row, view.nodes) if everything else ())


def _show_plan(title: str, plan: PlanView, everything: bool) -> None:
    def some(items: list[str], most: int) -> str:
        shown = items if everything else items[:most]
        return ", ".join(shown) + f" and {len(items) - len(shown)} more" * (len(shown) < len(items))

    output.heading(title)
    output.facts(plan_facts(plan))
    cells = [
        (
            at,
            step.kind + step.when.removeprefix("every run").replace("once", ", once"),
            step.precision,
            time_text(step.ms),
            "?" if step.output_bytes is None else format_bytes(step.output_bytes),
            step.tactic,
            some([f"{candidate.tactic} ({time_text(candidate.ms)})" for candidate in step.beaten], 1),
            some(list(step.nodes), _MOST_NODES),
        )
        for at, step in enumerate(plan.steps)
    ]
    columns = [at for at in range(8) if at != 6 or any(step.beaten for step in plan.steps)]
    headers = ("#", "Step", "Type", "Time", "Writes", "Tactic", "It beat", "Nodes")
    output.say()
    output.table([headers[at] for at in columns], ([row[at] for at in columns] for row in cells), right=[0, 3, 4])


def inspect(
    path: Annotated[str, argument("FILE", "An ONNX model, or an engine.")],
    html: Annotated[str | None, option("[PAGE]", "Write a page that draws it.  [default: FILE.html]", "--html")] = None,
    everything: Annotated[bool, switch("--all", about="List every node, weight and beaten tactic.")] = False,
    measure: Annotated[
        bool | None,
        switch(
            "--measure/--no-measure", about="Run an engine's native code, to time its steps.  [default: with --input]"
        ),
    ] = None,
    inputs: options.Input = None,
    device: options.Device = "auto",
    plugins: options.Plugin = None,
    as_json: options.Json = False,
) -> None:
    """Show what a model or an engine holds."""
    specs: Any = ()
    if inputs:
        if not engine_file.is_engine(path) or measure is False:
            raise UsageError("--input is for timing an engine's steps. Leave it out.")
        specs = signature.input_specs(recipe_of(engine_file.read(path)).model.graph)
    html = path + ".html" if html == "" else html
    if html is not None and os.path.exists(path):
        if engine_file.is_engine(html) or html.lower().endswith(".onnx"):
            raise tactica.Error(f"{html!r} is a model or an engine, and the page would replace it. Name a .html file.")
        check_target(html, [path, *input_files(inputs, specs)])
    view = tools.inspect(path, html, measure=measure, inputs=load_inputs(inputs, specs), device=device)
    if as_json:
        output.print_json(view)
        return
    output.facts(facts(view))
    if html is not None:
        output.say(f"\nWrote {html}")
    elif isinstance(view, ModelView):
        _show_model(view, everything)
    else:
        for target in view.targets:
            for plan in target.plans:
                _show_plan(f"The plan for {target.architecture}, profile {plan.profile}", plan, everything)
    output.section("Notes", view.notes, mark="- ")
