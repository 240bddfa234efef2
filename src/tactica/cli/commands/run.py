"""`tactica run`."""

from typing import Annotated, Any

import numpy as np
import typer

import tactica
from tactica.cli import options, output
from tactica.cli.errors import UsageError
from tactica.cli.inputs import input_files, load_inputs
from tactica.cli.results import check_target, flattened, save_arrays
from tactica.cli.shapes import parse_shapes
from tactica.text import format_dims
from tactica.tools.samples import complete_inputs


def register(app: typer.Typer) -> None:
    app.command()(run)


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


def _row(about: dict[str, Any]) -> list[str]:
    numbers = ["-" if about[key] is None else f"{about[key]:.6g}" for key in ("min", "mean", "max")]
    note = f"{about['not_finite']} are NaN or infinite" if about["not_finite"] else ""
    if about["type"].startswith("complex"):
        note = "; ".join(filter(None, ["of the magnitudes", note]))
    return [about["name"], about["type"], format_dims(about["shape"]), *numbers, note]


def run(
    path: Annotated[str, typer.Argument(metavar="ENGINE", help="A file that `tactica build` made.")],
    files: options.Input = None,
    target: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="A .npz file, or .npy for a single output.")
    ] = None,
    random: Annotated[bool, typer.Option("--random", help="Make up the inputs that have no file.")] = False,
    shapes: options.Shape = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    plugins: options.Plugin = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run an engine once, describe its outputs, and save them."""
    wanted = parse_shapes(shapes)
    if wanted and not random:
        raise UsageError("--shape is for random inputs. Add --random, or give the inputs with --input.")
    engine = tactica.load(path, device)
    inputs = load_inputs(files, engine.inputs)
    if target is not None:
        check_target(target, [path, *input_files(files, engine.inputs)])
    if random:
        inputs = complete_inputs(engine.inputs, engine.profiles, wanted, inputs, seed)
    if port := next((port for port in engine.inputs if port.name not in inputs), None):
        raise tactica.ShapeError(
            f"input {port.name!r} ({port.dtype} {format_dims(port.shape)}) is missing. "
            f"Give it with --input {port.name}=FILE.npy, or use --random."
        )
    outputs = engine.run(inputs)
    if target is not None:
        save_arrays(target, outputs)
    if quiet and not as_json:
        return
    described = [_described(name, array) for name, array in flattened(outputs)]
    if as_json:
        output.print_json({"device": engine.device, "file": target, "outputs": described})
        return
    output.table(["Output", "Type", "Shape", "Min", "Mean", "Max", ""], map(_row, described), right=(3, 4, 5))
    output.say(f"Ran on {engine.device}. " + (f"Wrote {target}" if target else "Add -o FILE.npz to save the outputs."))
