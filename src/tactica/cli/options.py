"""The options that several commands share, and the engine that they describe."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

import tactica
from tactica.compiler.options import MAX_EFFORT, PRECISIONS
from tactica.errors import UsageError
from tactica.inputs.arrays import Arrays, read_arrays
from tactica.ir.interface import check_names
from tactica.runtime.engine_file import is_meant_as_engine
from tactica.tools.samples import guess_shapes

from . import output
from .declaring import argument, option, switch
from .image_flags import ImageFlags
from .inputs import load_inputs
from .shapes import Dims, parse_profiles, parse_size, unquoted

_VALUE_OPTIONS = ("--min-values", "--opt-values", "--max-values")


def _load_plugins(modules: list[str] | None) -> list[str]:
    if modules:
        tactica.load_plugins(*modules)
    return modules or []  # Older typers cannot take None back.


Texts = list[str] | None
Device = Annotated[str, option("NAME", "auto, cpu, cuda or cuda:N.")]
TimingCache = Annotated[str | None, option("FILE", "Keeps the times of tactics between builds.")]
Calibration = Annotated[str | None, option("FOLDER", "For int8 and fp8: real inputs, as images, .npz or .npy files.")]
Plugin = Annotated[
    Texts, option("MODULE", "A module or .py file that defines operators.", "--plugin", callback=_load_plugins)
]
"""A command has only to declare it."""
Input = Annotated[
    Texts,
    option(
        "NAME=FILE", "A .npy file, an image or a folder of images; or a .npz file of several inputs.", "--input", "-i"
    ),
]
Seed = Annotated[int, option("N", "The seed of random inputs.", min=0)]
EnginePath = Annotated[str, argument("ENGINE", "A file that `tactica build` made.")]
Updated = Annotated[str | None, option("FILE", "[default: ENGINE itself]", "--output", "-o")]
Json = Annotated[bool, switch("--json", about="Print the result as JSON.")]
Quiet = Annotated[bool, switch("--quiet", "-q", about="Print only warnings and errors.")]


@dataclass(frozen=True)
class BuildFlags(ImageFlags):
    """The options for building, as they were typed. Each field is named for its option."""

    min: Annotated[Texts, option("SHAPES", "The least shapes, such as images:1x3x64x64,mask:1x64.")] = None
    opt: Annotated[Texts, option("SHAPES", "The shapes to tune for. Name an input again for another profile.")] = None
    max: Annotated[Texts, option("SHAPES", "The greatest shapes, or sizes by a dim's name, such as batch=8.")] = None
    min_values: Annotated[Texts, option("VALUES", "The least values of inputs that decide shapes.")] = None
    opt_values: Annotated[Texts, option("VALUES", "Their usual values, such as k:10,size:64x64.")] = None
    max_values: Annotated[Texts, option("VALUES", "Their greatest values.")] = None
    precision: Annotated[
        str | None, option("TYPE", f"What it may use inside: {', '.join(PRECISIONS)}.  [default: tf32]")
    ] = None
    no_tf32: Annotated[bool | None, switch("--no-tf32", about="What stays in float32 keeps all its digits.")] = None
    workspace: Annotated[str | None, option("SIZE", "The scratch memory that a tactic may use, such as 256M or 0.")] = (
        None
    )
    effort: Annotated[
        int | None, option("N", "0 times nothing.  [default: 3 on a GPU, 0 on the CPU]", min=0, max=MAX_EFFORT)
    ] = None
    timing_cache: TimingCache = None
    pin: Annotated[Texts, option("NODES=TYPE", "Hold nodes to a precision, such as '/head/*=fp32'.")] = None
    sample_inputs: Annotated[Texts, option("FILE", "A .npz file of real inputs, to find what overflows fp16.")] = None
    calibration: Calibration = None
    calibration_method: Annotated[str | None, option("NAME", "minmax (the default), entropy or percentile.")] = None
    calibration_cache: Annotated[
        str | None, option("FILE", "TensorRT's calibration cache: written with --calibration, else read.")
    ] = None
    state: Annotated[Texts, option("IN=OUT", "An input that contexts keep, or auto for a KV cache.")] = None
    capacity: Annotated[int | None, option("N", "The most tokens that state holds.  [default: 2048]", min=1)] = None
    target: Annotated[Texts, option("NAME", "Also hold an untuned plan for another card, such as sm_87.")] = None
    simulate: Annotated[
        str | None, option("CARD", "Run on the CPU with the types and rounding of a card, such as sm_90.")
    ] = None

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
