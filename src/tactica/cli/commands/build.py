"""`tactica build`."""

import dataclasses
import os
import time
from typing import Annotated, Any

import typer

import tactica
from tactica.cli import options, output
from tactica.cli.errors import UsageError
from tactica.cli.results import check_target
from tactica.cli.summary import show_report
from tactica.runtime.engine_file import is_engine
from tactica.text import format_bytes


def register(app: typer.Typer) -> None:
    app.command()(build)


def _beside(model: str) -> str:
    target = os.path.splitext(model)[0] + ".engine"
    if os.path.exists(target) and not is_engine(target):  # TensorRT's engines are named the same way.
        raise UsageError(f"{target!r} exists, and is not a tactica engine. Name the output with -o.")
    return target


@options.with_flags
def build(
    flags: options.BuildFlags,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)] = None,
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="[default: MODEL, ending in .engine]")
    ] = None,
    nvinfer: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the model and settings from a DeepStream nvinfer config.")
    ] = None,
    dump: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the graph after each pass, the kernels and the plan here.")
    ] = None,
    device: options.Device = "auto",
    plugins: options.Plugin = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Build an engine from an ONNX model."""
    began = time.perf_counter()
    flags.refuse_idle()
    keywords = flags.keywords()
    source: Any = model
    if nvinfer is not None:
        from tactica.cli.nvinfer import prepare

        job = prepare(nvinfer, model, path, device, keywords)
        source, path, device, keywords = job.model, job.target, job.device, job.keywords
    elif model is None:
        raise UsageError("name the ONNX model to build, or a DeepStream config with --nvinfer.")
    elif is_engine(model):
        raise tactica.ModelError(f"{model!r} is an engine already. Give the ONNX model, or use `run` or `bench`.")
    elif path is None:
        path = _beside(model)
    if model is None or os.path.exists(model):  # Otherwise that is the fault to report.
        check_target(path, [model, *flags.files(), *(plugins or ())])
    with output.progress(quiet) as progress:
        engine = tactica.build(source, device=device, progress=progress, dump=dump, **keywords)
    if nvinfer is not None:
        from tactica.engine import note_sources

        note_sources(engine, job.sources)
    engine.save(path)
    assert engine.report is not None
    size = os.path.getsize(path)
    if as_json:
        about = {"engine": path, "engine_bytes": size, "precision": engine.precision}
        output.print_json(about | dataclasses.asdict(engine.report))
    elif not quiet:
        output.say(f"Built {path} ({format_bytes(size)}) in {time.perf_counter() - began:.1f} s", "bold")
        show_report(engine)
