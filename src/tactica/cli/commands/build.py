"""`tactica build`."""

import os
import time
from typing import Annotated, Any

import tactica
from tactica.cli import options, output
from tactica.cli.declaring import argument, option, with_flags
from tactica.cli.results import check_target, default_engine
from tactica.cli.summary import show_report
from tactica.errors import UsageError
from tactica.runtime.engine_file import is_engine
from tactica.text import format_bytes


@with_flags
def build(
    flags: options.BuildFlags,
    model: Annotated[str | None, argument("MODEL", "An ONNX file.")] = None,
    path: Annotated[str | None, option("FILE", "[default: MODEL, ending in .engine]", "--output", "-o")] = None,
    nvinfer: Annotated[
        str | None, option("FILE", "Take the model and settings from a DeepStream nvinfer config.")
    ] = None,
    dump: Annotated[
        str | None, option("DIR", "Write the graph after each pass, the kernels and the plan here.")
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

        source, path, device, keywords = prepare(nvinfer, model, path, device, keywords)
    elif model is None:
        raise UsageError("name the ONNX model to build, or a DeepStream config with --nvinfer.")
    elif is_engine(model):
        raise tactica.ModelError(f"{model!r} is an engine already. Give the ONNX model, or use `run` or `bench`.")
    elif path is None:
        path = default_engine(os.path.splitext(model)[0] + ".engine")
    if model is None or os.path.exists(model):  # Otherwise that is the fault to report.
        check_target(path, [model, *flags.files(), *(plugins or ())])
    with output.progress(quiet) as progress:
        engine = tactica.build(source, device=device, progress=progress, dump=dump, **keywords)
    engine.save(path)
    assert engine.report is not None
    size = os.path.getsize(path)
    if as_json:
        about = {"engine": path, "engine_bytes": size, "precision": engine.precision}
        output.print_json(about | output.fields_of(engine.report))
    elif not quiet:
        output.say(f"Built {path} ({format_bytes(size)}) in {time.perf_counter() - began:.1f} s", "bold")
        show_report(engine)
