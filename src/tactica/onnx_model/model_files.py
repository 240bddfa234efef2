"""Reads and writes whole ONNX models, with their weights inside or beside them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data, uses_external_data

from tactica.errors import Error, ModelError, os_errors
from tactica.runtime.files import AnyPath, is_among, replacing, sources_of, write_file

from . import reader
from .graphs import Source, all_nodes, nested
from .signature import element_type
from .stored_tensors import TensorReader, stored_bytes

LARGEST_INLINE = 2**31 - 2**26
"""The most bytes of weights that fit in one protobuf message, with room for the graph."""
_PAGE = 4096


@dataclass(frozen=True)
class Loaded:
    model: onnx.ModelProto
    """A copy, which the caller may change."""
    files: tuple[Path, ...]
    """The model's own, and then those of its weights."""


@dataclass(frozen=True)
class Beside:
    """How to keep weights outside the model's file."""

    name: str = ""
    """In the model's folder. By default the model's name with ".data" added, and a number if that is taken."""
    threshold: int = 1024
    one_file: bool = True


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in nested(model.graph):
        yield from graph.initializer
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    """In the file, where the narrowest types are packed."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    try:
        return stored_bytes(tensor, element_type(tensor.data_type))
    except ValueError:  # A type that is not known counts as a byte.
        return math.prod(tensor.dims)


def _parsed(source: Source) -> onnx.ModelProto:
    model = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, (bytes, str, os.PathLike)):
        with contextlib.suppress(OSError, DecodeError, ValueError):
            model = onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    if not (model.graph.output and model.opset_import):
        reader.read(source)  # It says what is wrong.
    if not model.graph.output:
        raise ModelError("the model's subgraphs are nested too deep for this command, though it may still build.")
    return model


def _location(tensor: onnx.TensorProto) -> str:
    location = next((os.fsdecode(entry.value) for entry in tensor.external_data if entry.key == "location"), "")
    return location.replace("\\", "/")


def weight_files(path: AnyPath) -> list[Path]:
    """The external data files that a model names. None if the file is no model."""
    model = reader.skim(path)
    locations = dict.fromkeys(map(_location, filter(uses_external_data, tensors(model)))) if model else {}
    folders = dict.fromkeys((Path(path).parent, Path(os.path.realpath(path)).parent))
    return [folder / location for location in locations for folder in folders]


def owner_of(path: AnyPath, besides: AnyPath | None = None) -> Path | None:
    """A model that keeps weights in this file, among the .onnx files in its folder and in the one above."""
    if not os.path.isfile(path):
        return None
    folder = Path(os.path.abspath(path)).parent
    nearby = (file for place in dict.fromkeys((folder, folder.parent)) for file in sorted(place.glob("*")))
    models = (file for file in nearby if ".onnx" in map(str.lower, file.suffixes))
    others = (model for model in models if besides is None or not is_among(model, [besides]))
    return next((model for model in others if is_among(path, weight_files(model))), None)


def load(source: Source, weights_folder: str | os.PathLike[str] | None = None, weights: bool = True) -> Loaded:
    """Without `weights`, those in other files stay there."""
    model = _parsed(source)
    reader.decode_names(model)
    files = [Path(source)] if isinstance(source, (str, os.PathLike)) else []
    origin = next(iter(files), None)
    if weights_folder is not None:
        origin = Path(weights_folder, origin.name if origin else "model.onnx")
    stored = TensorReader(origin)
    for tensor in filter(uses_external_data, tensors(model)):
        files += [origin.parent / _location(tensor)] if origin else []
        if weights:
            tensor.CopyFrom(numpy_helper.from_array(stored.dense(tensor, tensor.name), tensor.name))
    return Loaded(model, tuple(dict.fromkeys(files)))


def refuse_overwriting(target: AnyPath, protected: Iterable[AnyPath], besides: AnyPath | None = None) -> None:
    """Refuse a file that is protected, or that holds the weights of a model other than `besides`."""
    if is_among(target, protected):
        raise Error(f"{os.fspath(target)!r} is an input, and would be lost. Write to another file.")
    if owner := owner_of(target, besides):
        raise Error(f"{os.fspath(target)!r} holds the weights of {str(owner)!r}. Write to another file.")


def _free_data_name(path: Path, protected: list[Path]) -> str:
    """A name for a model's weights that replaces no file but those of the model that it replaces."""
    own, present = weight_files(path), os.listdir(path.parent)

    def is_free(name: str) -> bool:
        taken = (path.parent / each for each in present if re.fullmatch(rf"{re.escape(name)}(\.[0-9]+)?", each))
        return all(is_among(file, own) and not is_among(file, protected) and not owner_of(file, path) for file in taken)

    return next(filter(is_free, (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())))


def is_too_large(model: onnx.ModelProto) -> bool:
    return sum(map(tensor_bytes, tensors(model))) > LARGEST_INLINE


def save(
    model: onnx.ModelProto, path: str | os.PathLike[str], beside: Beside | None = None, protected: Iterable[Path] = ()
) -> list[Path]:
    """Gives the files written. None replaces an old one until all are whole, and none replaces a protected one.

    `protected` are the files that the model came from. Whoever cannot read them cannot read the new ones.
    """
    path, protected = Path(path), list(protected)
    refuse_overwriting(path, protected)
    sources = sources_of(protected)
    if beside is None and not is_too_large(model):
        write_file(path, model.SerializeToString(), sources)
        return [path]
    beside = beside or Beside()
    name = beside.name or (_free_data_name(path, protected) if path.parent.is_dir() else path.name + ".data")
    if Path(name).is_absolute() or ".." in Path(name).parts or path.parent / name == path:
        raise Error(f"the weights' file {name!r} must be a name of its own inside the model's folder.")
    bare = copy.deepcopy(model)
    opened: dict[Path, BinaryIO] = {}
    with os_errors(f"cannot write {os.fspath(path)!r}"), contextlib.ExitStack() as stack:
        main = stack.enter_context(replacing(path, sources))
        for tensor in tensors(bare):
            if len(raw := tensor.raw_data) < max(beside.threshold, 1):
                continue
            location = name if beside.one_file else f"{name}.{len(opened)}"
            if (target := path.parent / location) not in opened:
                refuse_overwriting(target, protected, besides=path)
                opened[target] = stack.enter_context(replacing(target, sources))
            file = opened[target]
            file.write(bytes(-file.tell() % _PAGE if len(raw) >= 256 * _PAGE else -file.tell() % 64))
            set_external_data(tensor, location, file.tell(), len(raw))
            file.write(raw)
            tensor.ClearField("raw_data")
        main.write(bare.SerializeToString())
    return [path, *opened]
