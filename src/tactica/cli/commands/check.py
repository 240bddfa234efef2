"""`tactica check`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tactica import tools
from tactica.api import options_of
from tactica.cli import options, output
from tactica.cli.declaring import argument, option, switch, with_flags
from tactica.cli.inputs import array_files, each_file, input_files, input_sets
from tactica.cli.results import check_target, save_arrays
from tactica.cli.shapes import parse_shapes
from tactica.compiler.refit import recipe_of
from tactica.errors import UsageError
from tactica.inputs.arrays import read_arrays
from tactica.ir.interface import TensorSpec
from tactica.onnx_model import model_files, reader, signature
from tactica.runtime import engine_file
from tactica.text import format_dims, path_word, shell_words
from tactica.tools.checking.results import Check
from tactica.tools.explaining.settings import profile_words


def _listed(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {format_dims(shape)}" for name, shape in shapes.items()) or "no inputs"


def _show(report: Check, model: str) -> None:
    output.say(f"{model}: {'OK' if report.ok else 'not OK'}", "bold green" if report.ok else "bold red")
    output.titled_table("Inputs", ((tensor.name, tensor.form) for tensor in report.inputs))
    output.titled_table("Outputs", ((tensor.name, tensor.form) for tensor in report.outputs))
    output.section("Relations", (f"{one.text}, for {one.node}" for one in report.relations), mark="- ")
    if any(one.broadcast for one in report.relations):
        output.say("  Where a node broadcasts, a size of 1 may do too. Test any shapes with --shape.", "dim")
    several = any(one.profile for one in report.profiles)
    lines = (
        f"profile {one.profile} " * several
        + f"{one.point}: {'OK' if one.ok else 'not OK'}: {_listed(one.shapes)}"
        + (f"\n{one.reason}" if one.reason else "")
        for one in report.profiles
    )
    output.section("Shapes tested", lines)
    if report.proposed_profile:
        output.section("A profile that suits it", [shell_words(profile_words(report.proposed_profile))])
    if report.runs:
        device = f"a simulated {report.simulated}" if report.simulated else report.device
        within = f"{report.tolerance:.1e}".replace(".0e", "e")
        output.heading(f"tactica on {device} against {report.reference}, within {within}")
    for run in report.runs:
        output.say(f"  {'OK' if run.ok else 'not OK'}: {_listed(run.shapes)}")
        for one in run.outputs:
            output.say(f"    {one.output}: {one.detail}", "" if one.agrees else "red")
    output.section("Notes", report.notes, mark="- ")
    output.section("Problems", report.problems, "bold red", "- ")
    if found := report.departure:
        output.section("The first node that departs", [f"{found.node!r} ({found.operator}): {found.detail}"])
    if report.pins:
        words = [word for node, precision in report.pins.items() for word in ("--pin", f"{node}={precision}")]
        output.section("Building it again with this cures it", [shell_words(words)])


def _saved_outputs(path: str, names: list[str]) -> Iterator[dict[str, Any]]:
    """A folder's files go with the inputs' in the order of their names."""
    for file in array_files(path) or [Path(path)]:
        found = read_arrays(file)
        if not isinstance(found, dict) and len(names) != 1:
            raise UsageError(f"{str(file)!r} does not name its output. Write it with numpy.savez(file, NAME=array).")
        yield found if isinstance(found, dict) else {names[0]: found}


def _write_reduced(report: Check, model: str, target: str, flags: options.BuildFlags) -> dict[str, Any]:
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


@with_flags
def check(
    flags: options.BuildFlags,
    model: Annotated[str, argument("MODEL", "An ONNX file, or an engine.")],
    after_reduce: Annotated[str | None, typer.Argument(metavar="", hidden=True)] = None,
    shapes: Annotated[options.Texts, option("SHAPES", "The shapes of one call to test, and to run.", "--shape")] = None,
    inputs: options.Input = None,
    expected: Annotated[
        str | None, option("PATH", "For an engine: its right outputs as a .npz file, or a folder of them.")
    ] = None,
    run: Annotated[bool, switch("--run", about="Compare tactica's results with a reference's.")] = False,
    reduce: Annotated[
        bool, switch("--reduce", about="Run, and write the smallest model that still shows a fault.")
    ] = False,
    written_to: Annotated[
        str | None, option("FILE", "For --reduce.  [default: MODEL.reduced.onnx]", "--output", "-o")
    ] = None,
    reference: Annotated[str, option("NAME", "auto, onnxruntime or onnx.")] = "auto",
    tolerance: Annotated[
        float | None, option("ERROR", "The greatest relative L2 error.  [default: by precision]")
    ] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    plugins: options.Plugin = None,
    as_json: options.Json = False,
) -> None:
    """Validate a model, state what it needs of its inputs, and test a profile or tactica's results.

    Here the precision is fp32 unless it is given. An engine is compared with its own model in fp32, and if it
    departs, the pins that cure it are printed.
    """
    keywords, given = flags.keywords(), parse_shapes(shapes)
    if (written_to or after_reduce) and not reduce:
        raise UsageError(
            f"{written_to or after_reduce!r} has no use: check takes one model, and writes only for --reduce."
        )
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UsageError(f"--tolerance {tolerance} is not a number of 0 or more.")
    specs: Sequence[TensorSpec] = ()
    ranges, outputs = {name: three for name, three in keywords.get("profiles", [{}])[0].items() if three[0]}, []
    if engine_file.is_meant_as_engine(model):
        if idle := [flag for flag in (*flags.given(), *["--reduce"] * reduce) if flag != "--simulate"]:
            raise UsageError(f"{idle[0]} is for a model, but {model!r} is an engine. Leave it out, or give the model.")
        contents = engine_file.read(model)
        graph, ranges = recipe_of(contents).model.graph, options_of(contents).profiles[0].shapes
        specs, outputs = signature.input_specs(graph), [value.name for value in graph.output]
    elif inputs:
        specs = signature.input_specs(reader.read(model).model.graph)
    target = written_to or after_reduce or os.path.splitext(model)[0] + ".reduced.onnx"
    if reduce:
        sources = [*map(str, model_files.load(model, weights=False).files), *input_files(inputs, specs), *flags.files()]
        check_target(target, sources)
        check_target(arrays := os.path.splitext(target)[0] + ".npz", [*sources, target])
        if os.path.exists(arrays) and not os.path.exists(target):
            raise UsageError(f"the inputs of {target!r} would replace {arrays!r}. Name another output with -o.")
    sources_of_runs: list[list[Path]] = []

    def each_run() -> Iterator[dict[str, Any]]:
        for file, texts in each_file(inputs, specs):
            for images, arrays in input_sets(texts, specs, flags, ranges):
                sources_of_runs.append([file, *images] if file else images)
                yield arrays

    with output.progress() as progress:
        report = tools.check(
            model,
            shapes=given,
            inputs=each_run(),
            expected=None if expected is None else _saved_outputs(expected, outputs),
            run=run,
            reduce=reduce,
            device=device,
            reference=reference,
            tolerance=tolerance,
            seed=seed,
            progress=progress,
            **keywords,
        )
    # A model's check stops at its first fault, and an engine's has one run for each input.
    first = next((at for at, one in enumerate(report.runs) if not one.ok), -1) if outputs else -1
    if not report.ok and sources_of_runs and (files := sources_of_runs[first]):
        which = "first input that departs" if outputs else "last input"
        report.notes.append(f"The {which} was made from {', '.join(repr(str(file)) for file in files)}.")
    written = _write_reduced(report, model, target, flags) if report.reduced else None
    if as_json:
        output.print_json(
            output.fields_of(report) | {"reduced": written and output.fields_of(report.reduced) | written}
        )
    else:
        _show(report, model)
        if report.reduced and written:
            wrote = (
                f"{written['model']} has {len(report.reduced.nodes)} of the nodes, and {written['inputs']} its inputs."
            )
            output.section("The smallest model that shows it", [wrote, written["command"]])
        elif reduce and report.ok:
            output.say("\nThere is no fault to reduce, so nothing was written.")
    if not report.ok:
        raise typer.Exit(1)
