"""`tactica run`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import tactica
from tactica.cli import options, output
from tactica.cli.classes import read_labels, top_classes
from tactica.cli.declaring import option, switch, with_flags
from tactica.cli.image_flags import ImageFlags
from tactica.cli.inputs import input_files, input_sets
from tactica.cli.results import check_target, flattened, save_arrays
from tactica.cli.shapes import parse_shapes
from tactica.errors import UsageError
from tactica.text import format_dims, shell_words
from tactica.tools.bench_decoders import call_after, is_decoder
from tactica.tools.samples import complete_inputs

_FIGURES = {"score": ".6g", "probability": ".2%"}


def _described(name: str, array: np.ndarray[Any, Any]) -> dict[str, Any]:
    real = np.abs(array.astype(np.complex128)) if array.dtype.kind == "c" else array
    numbers = np.empty(0) if array.dtype.kind in "US" else real.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    with np.errstate(all="ignore"):
        statistics = finite.min(initial=np.inf), (finite / finite.size).sum(), finite.max(initial=-np.inf)
    return {
        "name": name,
        "type": "string" if array.dtype.kind in "US" else array.dtype.name,
        "shape": array.shape,
        **{key: float(x) if finite.size else None for key, x in zip(("min", "mean", "max"), statistics, strict=True)},
        "not_finite": numbers.size - finite.size,
    }


def _row(found: dict[str, Any]) -> list[object]:
    numbers = ["-" if found[key] is None else f"{found[key]:.6g}" for key in ("min", "mean", "max")]
    note = f"{found['not_finite']} are NaN or infinite" if found["not_finite"] else ""
    if found["type"].startswith("complex"):
        note = "; ".join(filter(None, ["of the magnitudes", note]))
    return [found["name"], found["type"], format_dims(found["shape"]), *numbers, note]


def _class_row(found: dict[str, Any]) -> list[object]:
    figures = ("-" if found[key] is None else format(found[key], form) for key, form in _FIGURES.items())
    return [found["output"] + f"[{found['row']}]" * (found["row"] > 0), found["class"], *figures, found["label"] or ""]


def _by_image(files: list[Path], rows: int, outputs: dict[str, Any]) -> Iterator[tuple[Path | None, dict[str, Any]]]:
    """Each image with its own row of the outputs. An output that has no row for each is given whole."""
    for at, file in enumerate(files or [None]):
        arrays = flattened(outputs)
        yield file, {name: a[at : at + 1] if rows > 1 and a.shape[:1] == (rows,) else a for name, a in arrays}


def _show(results: list[dict[str, Any]]) -> None:
    """The top classes if they were asked for, and else each output's range. Several images get a column."""
    several = len(results) > 1
    if "top" in results[0]:
        key, row, headers, right = "top", _class_row, ["Output", "Class", "Score", "Probability", ""], (1, 2, 3)
    else:
        key, row, headers, right = "outputs", _row, ["Output", "Type", "Shape", "Min", "Mean", "Max", ""], (3, 4, 5)
    rows = ([result["image"]] * several + row(one) for result in results for one in result[key])
    output.table(["Image"] * several + headers, rows, right=[at + several for at in right])


@with_flags
def run(
    flags: ImageFlags,
    path: options.EnginePath,
    files: options.Input = None,
    target: Annotated[str | None, option("FILE", "A .npz file, or .npy for a single output.", "--output", "-o")] = None,
    top: Annotated[int | None, option("N", "Print the N classes that score highest.", min=1)] = None,
    labels: Annotated[str | None, option("FILE", "The classes' names, one on each line or as JSON.")] = None,
    random: Annotated[bool, switch("--random", about="Make up the inputs that have no file.")] = False,
    shapes: Annotated[options.Texts, option("SHAPES", "Of random inputs.  [default: opt]", "--shape")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    plugins: options.Plugin = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run an engine on arrays or images, describe its outputs, and save them."""
    wanted = parse_shapes(shapes)
    if wanted and not random:
        raise UsageError("--shape is for random inputs. Add --random, or give the inputs with --input.")
    names, top = (None, top) if labels is None else (read_labels(labels), top or 5)
    engine = tactica.load(path, device)
    if target is not None:
        check_target(target, [path, labels, *input_files(files, engine.inputs)])
    results: list[dict[str, Any]] = []
    kept, context = [], engine.context() if engine.state else None
    for images, inputs in input_sets(files, engine.inputs, flags, engine.profiles[0].shapes):
        rows = max((len(array) for array in inputs.values() if array.ndim == 4), default=1) if images else 1
        if random and is_decoder(engine):  # Its mask and positions must suit an empty state.
            name = next(iter(call_after(engine, 0, np.zeros((1, 1)))))
            ids = inputs.get(name, np.zeros(wanted.get(name, (1, 1))))
            inputs = call_after(engine, 0, ids) | inputs if ids.ndim == 2 else inputs
        if random:
            inputs = complete_inputs(engine.inputs, engine.profiles, wanted, inputs, seed)
        if spec := next((spec for spec in engine.inputs if spec.name not in inputs), None):
            raise tactica.ShapeError(
                f"input {spec.name!r} ({spec.dtype} {format_dims(spec.shape)}) is missing. "
                f"Give it with {shell_words(['--input', f'{spec.name}=FILE.npy'])}, or use --random."
            )
        for image, outputs in _by_image(images, rows, (context or engine).run(inputs)):
            results.append({"image": image and str(image), "outputs": [_described(*pair) for pair in outputs.items()]})
            results[-1] |= {"top": list(top_classes(outputs.items(), top, names))} if top else {}
            kept += [(image, outputs)] if target else []
    if target is not None and len(kept) == 1:
        save_arrays(target, kept[0][1])
    elif target is not None:
        root = os.path.commonpath([str(image) for image, _ in kept])
        named = ((Path(os.path.relpath(str(image), root)).as_posix(), outputs) for image, outputs in kept)
        save_arrays(target, {f"{image}/{name}": array for image, outputs in named for name, array in outputs.items()})
    if as_json:
        found = results[0] if len(results) == 1 else {"results": results}
        output.print_json({"device": engine.device, "file": target, **found})
    elif not quiet:
        _show(results)
        saved = f"Wrote {target}" if target else "Add -o FILE.npz to save the outputs."
        output.say(f"Ran on {engine.device}. {saved}")
