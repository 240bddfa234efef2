"""`tactica check`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tactica import tools
from tactica.cli import findings, options, output
from tactica.cli.errors import UsageError
from tactica.cli.inputs import input_files, input_sets
from tactica.cli.results import check_target, save_arrays
from tactica.cli.shapes import parse_shapes
from tactica.text import format_dims, path_word, shell_words

if TYPE_CHECKING:
    from tactica.tools.checking.report import Check


def register(app: typer.Typer) -> None:
    app.command()(check)


def _listed(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {format_dims(shape)}" for name, shape in shapes.items()) or "no inputs"


def _show(report: "Check", model: str) -> None:
    from tactica.tools.explaining.settings import profile_words

    output.say(f"{model}: {'OK' if report.ok else 'not OK'}", "bold green" if report.ok else "bold red")
    findings.rows("Inputs", ((tensor.name, tensor.form) for tensor in report.inputs))
    findings.rows("Outputs", ((tensor.name, tensor.form) for tensor in report.outputs))
    findings.section("Relations", (f"{one.text}, for {one.node}" for one in report.relations), mark="- ")
    if any(one.broadcast for one in report.relations):
        output.say("  Where a node broadcasts, a size of 1 may do too. Test any shapes with --shape.", "dim")
    several = any(one.profile for one in report.profiles)
    lines = (
        f"profile {one.profile} " * several
        + f"{one.point}: {'OK' if one.ok else 'not OK'}: {_listed(one.shapes)}"
        + (f"\n{one.reason}" if one.reason else "")
        for one in report.profiles
    )
    findings.section("Shapes tested", lines)
    if report.proposed_profile:
        findings.section("A profile that suits it", [shell_words(profile_words(report.proposed_profile))])
    if report.runs:
        device = f"a simulated {report.simulated}" if report.simulated else report.device
        findings.heading(f"tactica on {device} against {report.reference}, within {report.tolerance:.0e}")
    for run in report.runs:
        output.say(f"  {'OK' if run.ok else 'not OK'}: {_listed(run.shapes)}")
        for one in run.outputs:
            output.say(f"    {one.output}: {one.detail}", "" if one.agrees else "red")
    findings.section("Notes", report.notes, mark="- ")
    findings.section("Problems", report.problems, "bold red", "- ")
    if found := report.departure:
        findings.section("The first node that departs", [f"{found.node!r} ({found.operator}): {found.detail}"])


def _write_reduced(report: "Check", model: str, target: str, flags: options.BuildFlags) -> dict[str, Any]:
    from tactica.onnx_model import model_files
    from tactica.tools.explaining.settings import profile_words

    reduced, arrays = report.reduced, os.path.splitext(target)[0] + ".npz"
    assert reduced is not None
    model_files.save(reduced.model, target, protected=[Path(model), *model_files.weight_files(model)])
    save_arrays(arrays, reduced.inputs)
    words = ["tactica", "check", path_word(target), "--run", *(["--input", arrays] if reduced.inputs else [])]
    words += [*profile_words(reduced.profile.shapes), *profile_words(reduced.profile.values, "-values")]
    given = {"precision": flags.precision, "workspace": flags.workspace, "effort": flags.effort}
    given |= {"simulate": report.simulated}
    given |= {"device": report.device, "reference": report.reference, "tolerance": f"{report.tolerance:g}"}
    words += [word for name, value in given.items() if value is not None for word in (f"--{name}", str(value))]
    return {"model": target, "inputs": arrays, "command": shell_words(words)}


@options.with_flags
def check(
    flags: options.BuildFlags,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    after_reduce: Annotated[str | None, typer.Argument(metavar="", hidden=True)] = None,
    shapes: Annotated[
        options.Texts, typer.Option("--shape", metavar="SHAPES", help="The shapes of one call to test, and to run.")
    ] = None,
    inputs: options.Input = None,
    run: Annotated[bool, typer.Option("--run", help="Compare tactica's results with a reference's.")] = False,
    reduce: Annotated[
        bool, typer.Option("--reduce", help="Run, and write the smallest model that still shows a fault.")
    ] = False,
    written_to: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="For --reduce.  [default: MODEL.reduced.onnx]")
    ] = None,
    reference: Annotated[str, typer.Option(metavar="NAME", help="auto, onnxruntime or onnx.")] = "auto",
    tolerance: Annotated[
        float | None, typer.Option(metavar="ERROR", help="The greatest relative L2 error.  [default: by precision]")
    ] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    plugins: options.Plugin = None,
    as_json: options.Json = False,
) -> None:
    """Validate a model, state what it needs of its inputs, and test a profile or tactica's results.

    Here the precision is fp32 unless it is given.
    """
    from tactica.onnx_model import model_files, reader, signature

    keywords, given = flags.keywords(), parse_shapes(shapes)
    if (written_to or after_reduce) and not reduce:
        raise UsageError(
            f"{written_to or after_reduce!r} has no use: check takes one model, and writes only for --reduce."
        )
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UsageError(f"--tolerance {tolerance} is not a number of 0 or more.")
    specs = signature.input_specs(reader.read(model).model.graph) if inputs else ()
    target = written_to or after_reduce or os.path.splitext(model)[0] + ".reduced.onnx"
    if reduce:
        sources = [*map(str, model_files.load(model, weights=False).files), *input_files(inputs, specs), *flags.files()]
        check_target(target, sources)
        check_target(arrays := os.path.splitext(target)[0] + ".npz", [*sources, target])
        if os.path.exists(arrays) and not os.path.exists(target):
            raise UsageError(f"the inputs of {target!r} would replace {arrays!r}. Name another output with -o.")
    images: list[Path] = []

    def each_run() -> Iterator[dict[str, Any]]:
        for files, arrays in input_sets(inputs, specs, flags, keywords.get("profiles", [{}])[0]):
            images[:] = files
            yield arrays

    with output.progress() as progress:
        report = tools.check(
            model,
            shapes=given,
            inputs=each_run(),
            run=run,
            reduce=reduce,
            device=device,
            reference=reference,
            tolerance=tolerance,
            seed=seed,
            progress=progress,
            **keywords,
        )
    if images and not report.ok:
        report.notes.append(f"The last input was made from {', '.join(repr(str(image)) for image in images)}.")
    written = _write_reduced(report, model, target, flags) if report.reduced else None
    if as_json:
        document = findings.as_json(report)
        output.print_json(document | {"reduced": written and document["reduced"] | written})
    else:
        _show(report, model)
        if report.reduced and written:
            wrote = (
                f"{written['model']} has {len(report.reduced.nodes)} of the nodes, and {written['inputs']} its inputs."
            )
            findings.section("The smallest model that shows it", [wrote, written["command"]])
        elif reduce and report.ok:
            output.say("\nThere is no fault to reduce, so nothing was written.")
    if not report.ok:
        raise typer.Exit(1)
