"""`tactica sanitize`, which takes the flags of `polygraphy surgeon sanitize`."""

import logging
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tactica import tools
from tactica.cli import options, output
from tactica.cli.declaring import argument, option, switch
from tactica.cli.inputs import input_files, load_inputs
from tactica.cli.results import check_target
from tactica.cli.shapes import named_items, parse_dims, parse_size, unquoted
from tactica.errors import UsageError, log
from tactica.onnx_model import graphs, model_files, signature
from tactica.runtime.files import write_file
from tactica.tools.sanitizing.pipeline import Sanitized

_OVERRIDE = ("--override-input-shapes", "--override-inputs", "--overwrite-input-shape")
_BOUND = "--set-unbounded-dds-upper-bound"
_TAKE_SEVERAL = (*_OVERRIDE, _BOUND, "--outputs", "--exclude-outputs")
_EXAMPLE = "Write NAME:[DIMS], such as images:[1,3,224,224] or images:[batch,3,224,224]."
_NEEDLESS = (
    "--cleanup",
    "--toposort",
    "--no-onnxruntime-shape-inference",
    "--no-per-pass-shape-inference",
    "--force-fallback-shape-inference",
)


class Command(TyperCommand):
    """Polygraphy's options take any number of values, where these take one each time."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = None
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            if word.startswith("-"):
                option = word if word in _TAKE_SEVERAL and not following.startswith("-") else None
                is_bare = word == "--save-external-data" and following.startswith("-")
                spread += [] if option else [word + "=" * is_bare]
            else:
                spread.append(f"{option}={word}" if option and not word.lower().endswith(".onnx") else word)
        return super().parse_args(ctx, spread)


def _shapes(specs: list[str]) -> Iterator[tuple[str, tuple[int | str, ...]]]:
    """As onnxsim allows, a shape may come with no name."""
    for spec in specs:
        for name, text in named_items(spec, _OVERRIDE[0], _EXAMPLE) if re.search("[:=]", spec) else [("", spec)]:
            if text != "auto":
                yield name, parse_dims(unquoted(text), _OVERRIDE[0], name or "the input", signed=True, named=True)


def _bounds(specs: list[str]) -> dict[str, int]:
    pairs = [spec.rpartition(":")[::2] for spec in specs]
    if bad := [text for _, text in pairs if not re.fullmatch("[0-9]{1,18}", text)]:
        raise UsageError(f"{_BOUND} {bad[0]!r} is not a whole number. Write N, or NAME:N.")
    return {name: int(text) for name, text in pairs}


def _lines(result: Sanitized) -> Iterator[str]:
    yield f"Wrote {', '.join(map(str, result.files))}: {result.nodes_before} nodes became {result.nodes_after}."
    yield from (f"  {count} {what}" for what, count in result.changes.items())
    for role, tensors in (("Input", result.inputs), ("Output", result.outputs)):
        yield from (f"{role} {tensor.name}: {tensor.form}" for tensor in tensors)
    if (found := result.verification) and found.runtime:
        runs = f"{len(found.shapes)} sets of inputs" if len(found.shapes) > 1 else "one set of inputs"
        yield f"It computes the same under {found.runtime} on {runs}: the largest error is {found.largest_error:.1e}."


def sanitize(
    model: Annotated[str, argument("MODEL", "An ONNX file. It is never changed.")],
    second: Annotated[str | None, typer.Argument(metavar="", hidden=True)] = None,
    target: Annotated[str | None, option("FILE", "The model to write.", "--output", "-o")] = None,
    fold: Annotated[bool, switch("--fold-constants/--no-fold-constants", about="On by default.")] = True,
    keep_shapes: Annotated[bool, switch("--no-fold-shapes", about="Leave shape arithmetic as it is.")] = False,
    no_inference: Annotated[bool, switch("--no-shape-inference", about="Leave recorded shapes as they are.")] = False,
    passes: Annotated[int | None, option("N", "[default: until nothing changes]", "--num-passes", min=1)] = None,
    largest: Annotated[str, option("SIZE", "Make no constant above this.", "--fold-size-threshold")] = "64M",
    overrides: Annotated[
        options.Texts, option("SHAPES...", "Such as images:[1,3,224,224] mask:[batch,128].", *_OVERRIDE)
    ] = None,
    outputs: Annotated[options.Texts, option("NAMES...", "Or `mark all`.", "--outputs")] = None,
    excluded: Annotated[options.Texts, option("NAMES...", "Drop these.", "--exclude-outputs")] = None,
    fp16: Annotated[bool, switch("--fp-to-fp16", about="Compute in float16 inside.")] = False,
    bounds: Annotated[options.Texts, option("[NAME:]N...", "Cap data-dependent sizes.", _BOUND)] = None,
    folder: Annotated[
        str | None, option("DIR", "Where the weights' files are.", "--external-data-dir", "--load-external-data")
    ] = None,
    beside: Annotated[
        str | None, option("[NAME]", "Write the weights beside the model.", "--save-external-data")
    ] = None,
    threshold: Annotated[str, option("SIZE", "Smaller ones stay in.", "--external-data-size-threshold")] = "1K",
    many_files: Annotated[bool, switch("--no-save-all-tensors-to-one-file", about="One file for each.")] = False,
    inputs: options.Input = None,
    plugins: options.Plugin = None,
    verify: Annotated[bool, switch("--verify/--no-verify", about="Run it before and after. On by default.")] = True,
    as_json: options.Json = False,
    quiet: Annotated[bool, switch("--quiet", "-q", "--silent", about="Print only warnings and errors.")] = False,
    log_file: Annotated[str | None, option("FILE", "Write the summary here.", "--log-file")] = None,
    verbose: Annotated[int, typer.Option("--verbose", "-v", count=True, hidden=True)] = 0,
    no_weights: Annotated[bool, switch("--ignore-external-data")] = False,
    partitioning: Annotated[str | None, switch("--partitioning")] = None,
    needless: Annotated[bool, switch(*_NEEDLESS)] = False,
) -> None:
    """Simplify an ONNX model, and repair its recorded shapes. It takes the flags of Polygraphy's sanitize."""
    if (target is None) == (second is None):
        raise UsageError("name one model to read and one to write: tactica sanitize MODEL --output FILE.")
    target = target or second or ""
    listed = list(_shapes(overrides or []))
    if len(shapes := dict(listed)) < len(listed):
        raise UsageError(f"{_OVERRIDE[0]} names an input more than once. Give each one shape.")
    external = model_files.Beside(beside or "", parse_size(threshold, "--external-data-size-threshold"), not many_files)
    graph = model_files.load(model, weights=False).model.graph if inputs else None
    tensor_specs = signature.input_specs(type(graph)(input=graphs.real_inputs(graph))) if graph else ()
    sources = [model, *input_files(inputs, tensor_specs)]
    check_target(target, sources)
    if log_file is not None:
        check_target(log_file, [*sources, target, *map(str, model_files.load(model, folder, weights=False).files)])
    if no_weights:
        log.warning("--ignore-external-data has no effect: the weights are read, to check the result.")
    if verbose:
        log.setLevel(logging.DEBUG)
    result = tools.sanitize(
        model,
        target,
        input_shapes=shapes,
        outputs=outputs or None,
        exclude_outputs=excluded or (),
        fold_constants=fold,
        fold_shapes=not keep_shapes,
        infer_shapes=not no_inference,
        passes=passes,
        fp16=fp16,
        verify=verify,
        inputs=load_inputs(inputs, tensor_specs),
        weights_folder=folder,
        external_weights=None if beside is None else external,
        largest_fold=parse_size(largest, "--fold-size-threshold"),
        size_bounds=_bounds(bounds or []),
    )
    found = result.verification
    if found and found.caveat:
        log.warning("The result is %s: %s.", "only partly checked" if found.runtime else "not checked", found.caveat)
    for note in result.notes:
        log.warning("%s", note)
    if log_file is not None:
        write_file(log_file, "".join(f"{line}\n" for line in _lines(result)).encode(errors="replace"))
    if as_json:
        output.print_json(result)
    elif not quiet and log_file is None:
        for line in _lines(result):
            output.say(line)
