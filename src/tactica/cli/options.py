"""The options that several commands share, and the engine that they describe."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, get_type_hints

import numpy as np
import typer

import tactica
from tactica.compiler.options import MAX_EFFORT, PRECISIONS
from tactica.inputs.arrays import Arrays, read_arrays
from tactica.runtime.engine_file import is_meant_as_engine
from tactica.tools.samples import check_names, guess_shapes

from . import output
from .errors import UsageError
from .image_flags import ImageFlags
from .inputs import load_inputs
from .shapes import Dims, parse_profiles, parse_size, unquoted

_VALUE_OPTIONS = ("--min-values", "--opt-values", "--max-values")


def _repeated(flag: str, metavar: str, about: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=about, show_default=False)


def _load_plugins(modules: list[str] | None) -> list[str]:
    if modules:
        tactica.load_plugins(*modules)
    return modules or []  # Older typers cannot take None back.


Texts = list[str] | None
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Min = Annotated[Texts, _repeated("--min", "SHAPES", "The least shapes, such as images:1x3x64x64,mask:1x64.")]
Opt = Annotated[Texts, _repeated("--opt", "SHAPES", "The shapes to tune for. Name an input again for another profile.")]
Max = Annotated[
    Texts, _repeated("--max", "SHAPES", "The greatest shapes, or sizes by the name of a dim, such as batch=8.")
]
MinValues = Annotated[Texts, _repeated("--min-values", "VALUES", "The least values of inputs that decide shapes.")]
OptValues = Annotated[Texts, _repeated("--opt-values", "VALUES", "Their usual values, such as k:10,size:64x64.")]
MaxValues = Annotated[Texts, _repeated("--max-values", "VALUES", "Their greatest values.")]
Precision = Annotated[
    str | None, typer.Option(metavar="TYPE", help=f"What it may use inside: {', '.join(PRECISIONS)}.  [default: tf32]")
]
NoTf32 = Annotated[bool | None, typer.Option("--no-tf32", help="What stays in float32 keeps all its digits.")]
Workspace = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The scratch memory that a tactic may use, such as 256M or 0.")
]
Effort = Annotated[
    int | None,
    typer.Option(min=0, max=MAX_EFFORT, metavar="N", help="0 times nothing.  [default: 3 on a GPU, 0 on the CPU]"),
]
TimingCache = Annotated[str | None, typer.Option(metavar="FILE", help="Keeps the times of tactics between builds.")]
Pin = Annotated[Texts, _repeated("--pin", "NODES=TYPE", "Hold nodes to a precision, such as '/head/*=fp32'.")]
SampleInputs = Annotated[
    Texts, _repeated("--sample-inputs", "FILE", "A .npz file of real inputs, which shows what would overflow fp16.")
]
Calibration = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="For int8 and fp8: real inputs, as images, .npz or .npy files.")
]
CalibrationMethod = Annotated[
    str | None, typer.Option(metavar="NAME", help="minmax, entropy or percentile.  [default: minmax]")
]
CalibrationCache = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="TensorRT's calibration cache: written with --calibration, else read."),
]
State = Annotated[Texts, _repeated("--state", "IN=OUT", "An input that contexts keep, or auto for a KV cache.")]
Capacity = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most tokens that the state holds.  [default: 2048]")
]
Target = Annotated[Texts, _repeated("--target", "NAME", "Also hold an untuned plan for another card, such as sm_87.")]
Simulate = Annotated[
    str | None,
    typer.Option(metavar="CARD", help="Run on the CPU with the types and rounding of a card, such as sm_90."),
]
Plugin = Annotated[
    Texts,
    typer.Option(
        "--plugin",
        metavar="MODULE",
        help="A module or .py file that defines operators.",
        show_default=False,
        callback=_load_plugins,
    ),
]
"""A command has only to declare it."""
Input = Annotated[
    Texts,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="A .npy file, an image or a folder of images; or a .npz file of several inputs.",
    ),
]
Shape = Annotated[Texts, _repeated("--shape", "SHAPES", "The shapes of random inputs.  [default: the opt shapes]")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of random inputs.")]
EnginePath = Annotated[str, typer.Argument(metavar="ENGINE", help="An engine file.")]
Updated = Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="[default: ENGINE itself]")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]


@dataclass(frozen=True)
class BuildFlags(ImageFlags):
    """The options for building, as they were typed. Each field is named for its option."""

    min: Min = None
    opt: Opt = None
    max: Max = None
    min_values: MinValues = None
    opt_values: OptValues = None
    max_values: MaxValues = None
    precision: Precision = None
    no_tf32: NoTf32 = None
    workspace: Workspace = None
    effort: Effort = None
    timing_cache: TimingCache = None
    pin: Pin = None
    sample_inputs: SampleInputs = None
    calibration: Calibration = None
    calibration_method: CalibrationMethod = None
    calibration_cache: CalibrationCache = None
    state: State = None
    capacity: Capacity = None
    target: Target = None
    simulate: Simulate = None

    def given(self) -> list[str]:
        fields = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) not in (None, []))
        return ["--" + name.replace("_", "-") for name in fields if not hasattr(ImageFlags, name)]

    def refuse_idle(self) -> None:
        if self.calibration is None:
            super().refuse_idle()

    def keywords(self) -> dict[str, Any]:
        """For `tactica.build`."""
        precision = self.precision and self.precision.strip().lower()
        if precision is not None and precision not in PRECISIONS:
            raise UsageError(f"--precision {self.precision!r} is unknown. Use one of {', '.join(PRECISIONS)}.")
        values = parse_profiles(self.min_values, self.opt_values, self.max_values, _VALUE_OPTIONS, signed=True)
        if len(values) > 1:
            raise UsageError("a value range names an input more than once. One range serves all profiles.")
        found = {
            "profiles": parse_profiles(self.min, self.opt, self.max) or None,
            "value_ranges": values[0] if values else None,
            "precision": precision,
            "tf32": False if self.no_tf32 else None,
            "workspace": None if self.workspace is None else parse_size(self.workspace, "--workspace"),
            "effort": self.effort,
            "timing_cache": self.timing_cache and os.path.expanduser(self.timing_cache),
            "pins": dict(map(_pinned, self.pin)) if self.pin else None,
            "sample_inputs": list(map(_sample, self.sample_inputs)) if self.sample_inputs else None,
            "calibration": self._calibration(),
            "state": _state(self.state) if self.state else None,
            "capacity": self.capacity,
            "targets": [name.strip() for text in self.target or () for name in text.split(",")] or None,
            "simulate": self.simulate and self.simulate.strip().lower(),
        }
        return {name: value for name, value in found.items() if value is not None}

    def files(self) -> list[str]:
        """The files that the build reads, besides the model."""
        paths = self.timing_cache, self.calibration_cache, *(self.sample_inputs or ())
        return [os.path.expanduser(path) for path in paths if path]

    def _calibration(self) -> tactica.Calibration | None:
        folder, cache = (path and os.path.expanduser(path) for path in (self.calibration, self.calibration_cache))
        if folder is None and cache is None:
            if self.calibration_method is not None:
                raise UsageError("--calibration-method has no inputs to work on. Add --calibration FOLDER.")
            return None
        if folder is not None and not os.path.isdir(folder):
            raise tactica.Error(f"--calibration {folder!r} is not a folder. Give one of images, .npz or .npy files.")
        data = self.images(folder) if folder and self.given_for_images() else folder
        try:
            return tactica.Calibration(data, (self.calibration_method or "minmax").strip().lower(), cache=cache)
        except tactica.Error as error:
            raise UsageError(str(error)) from None


def _pinned(text: str) -> tuple[str, str]:
    nodes, _, precision = unquoted(text).rpartition("=")
    if not (nodes and precision):
        raise UsageError(f"--pin {text!r} is malformed. Write NODES=TYPE, such as '/head/*=fp32'.")
    return unquoted(nodes), precision.strip().lower()


def _state(texts: Sequence[str]) -> str | dict[str, str]:
    if [unquoted(text).lower() for text in texts] == ["auto"]:
        return "auto"
    pairs = [tuple(map(unquoted, item.split("="))) for text in texts for item in unquoted(text).split(",")]
    if wrong := [pair for pair in pairs if len(pair) != 2 or not all(pair)]:
        raise UsageError(f"--state {'='.join(wrong[0])!r} is malformed. Write auto alone, or INPUT=OUTPUT: h_in=h_out.")
    if len({pair[0] for pair in pairs}) < len(set(pairs)):
        raise UsageError("--state names an input more than once. Give each one output.")
    return {pair[0]: pair[1] for pair in pairs}


def _sample(path: str) -> Arrays:
    if not isinstance(arrays := read_arrays(path), dict):
        raise UsageError(
            f"--sample-inputs {path!r} does not name its input. Write it with numpy.savez(file, NAME=array)."
        )
    return arrays


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a command's parameter `flags` stand for all the options of its class, `BuildFlags` or `ImageFlags`."""
    parameters = dict(inspect.signature(command, eval_str=True).parameters)
    group, own = parameters.pop("flags").annotation, parameters.values()
    hints = get_type_hints(group, include_extras=True)
    hints = {name: hints[name] for name in sorted(hints, key=lambda name: hasattr(ImageFlags, name))}
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint) for name, hint in hints.items()]

    def expanded(**given: Any) -> None:
        flags = group(**{name: given.pop(name) for name in hints})
        command(flags=flags, **given)

    functools.update_wrapper(expanded, command, ("__module__", "__name__", "__doc__"))
    expanded.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
    expanded.__dict__["__signature__"] = inspect.Signature([*own, *added])
    return expanded


def open_engine(
    path: str,
    device: str,
    flags: BuildFlags,
    shape_sets: Sequence[dict[str, Dims]],
    input_texts: Sequence[str] | None = None,
) -> tuple[tactica.Engine, Arrays]:
    """The engine of a file that holds one or a model, and the inputs that have files.

    A model is built for just the given shapes, where no profile says otherwise. A decoder with none gets state.
    """
    keywords = flags.keywords()
    if is_meant_as_engine(path):
        if given := flags.given():
            raise UsageError(f"{given[0]} is for building, but {path!r} is an engine. Leave it out, or give the model.")
        engine = tactica.load(path, device)
        return engine, load_inputs(input_texts, engine.inputs, flags, engine.profiles[0].shapes)
    from tactica.onnx_model import decoders, reader, signature
    from tactica.onnx_model import profiles as profiling

    graph = reader.read(path).model.graph
    specs, valued = signature.input_specs(graph), keywords.get("value_ranges", {})
    check_names(shape_sets[0], specs, "--shape")
    asked = [profiling.read(graph, one, None) for one in keywords.get("profiles", [{}])]
    files = load_inputs(input_texts, specs, flags, asked[0].shapes)
    tokens = decoders.token_input(graph)
    if tokens and decoders.cache_pairs(graph) and tokens not in {*shape_sets[0], *files, *asked[0].shapes}:
        keywords.setdefault("state", "auto")
    if "state" not in keywords and not asked[0].dims:
        profiles = keywords["profiles"] = []
        for shapes in shape_sets:
            known = {name: three[1] for name, three in asked[0].shapes.items()}
            known |= shapes | {name: np.shape(array) for name, array in files.items()}
            known |= guess_shapes([spec for spec in specs if spec.name not in valued], known)
            completed = ({name: (shape,) * 3 for name, shape in known.items()} | one.shapes for one in asked)
            profiles += [one for one in completed if one not in profiles]
    with output.progress() as progress:
        return tactica.build(path, device=device, progress=progress, **keywords), files
