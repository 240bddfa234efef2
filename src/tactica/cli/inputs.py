"""The inputs that --input names: .npy and .npz files, images, and folders of images."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tactica
from tactica.errors import UsageError
from tactica.inputs.arrays import Arrays, read_arrays
from tactica.inputs.folders import files_in
from tactica.inputs.images import is_image
from tactica.ir.interface import Range, TensorSpec, check_names, listed_inputs
from tactica.text import shell_words

from .image_flags import ImageFlags
from .shapes import cuts, unquoted


def _split(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """Either side of NAME=FILE may hold a `=` of its own."""
    ways = cuts(text, "=")
    if known := [cut for cut in ways if cut[0] in names]:
        return known[-1]
    return ways[0] if ways and not os.path.exists(text) else (None, text)


def input_files(texts: Iterable[str] | None, specs: Sequence[TensorSpec]) -> list[str]:
    """The paths that `input_sets` reads."""
    paths = (_split(unquoted(text), [spec.name for spec in specs])[1] for text in texts or ())
    return [str(file) for path in paths if path for file in tactica.Images(path).files()]


def _typed(array: np.ndarray[Any, Any], spec: TensorSpec) -> np.ndarray[Any, Any]:
    """Mends only what the file format cannot say. Any other wrong type is the engine's to refuse."""
    wanted = spec.dtype.numpy
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if wanted.isbuiltin != 2:  # 2 marks the types that a library adds.
        return array
    if array.dtype.kind == "V" and array.dtype.names is None and array.itemsize == wanted.itemsize:
        return array.view(wanted)  # What numpy.save makes of bfloat16 and the like
    fits = array.dtype.kind in "iu" and np.array_equal(array.astype(wanted).astype(array.dtype), array)
    return array.astype(wanted) if fits or (array.dtype.kind == "f" and spec.dtype.is_float) else array


def _only(specs: Sequence[TensorSpec], text: str, everyone: Sequence[TensorSpec]) -> str:
    if len(specs) != 1:
        remedy = f"Write {shell_words([f'NAME={text}'])}. {listed_inputs(everyone)}"
        raise UsageError(f"--input {text!r} does not say which input it is. {remedy}")
    return specs[0].name


def _arrays(text: str, name: str | None, path: str, specs: Sequence[TensorSpec]) -> Arrays:
    found = read_arrays(path)
    if not isinstance(found, dict):
        found = {name or _only(specs, text, specs): found}
    elif name is not None:
        if name not in found and len(found) != 1:
            raise tactica.Error(f"{path!r} holds no array {name!r}, but {', '.join(map(repr, found)) or 'none'}.")
        found = {name: found[name] if name in found else next(iter(found.values()))}
    check_names(found, specs, repr(path))
    return {spec.name: _typed(found[spec.name], spec) for spec in specs if spec.name in found}


def input_sets(
    texts: Iterable[str] | None,
    specs: Sequence[TensorSpec],
    flags: ImageFlags | None = None,
    ranges: Mapping[str, Range] | None = None,
) -> Iterator[tuple[list[Path], Arrays]]:
    """The inputs of each run, with the image files in them. There is one run, unless a text names a folder.

    Each text is NAME=PATH, a .npz file of arrays by name, or a bare path where only one input could be meant.
    `ranges` are the profile's, which size the images.
    """
    by_name, flags = {spec.name: spec for spec in specs}, flags or ImageFlags()
    arrays: Arrays = {}
    images: dict[str, Any] = {}
    for text in texts or ():
        name, path = _split(unquoted(text), by_name)
        if not path:
            raise UsageError(f"--input {text!r} names no file. Write NAME=FILE.npy, or FILE.npz.")
        check_names([] if name is None else [name], specs, "--input")
        found: dict[str, Any]
        if are_images := is_image(path) or os.path.isdir(os.path.expanduser(path)):
            name = name or _only([spec for spec in specs if len(spec.shape or ()) == 4] or specs, text, specs)
            found = {name: flags.images(path)}
        else:
            found = _arrays(text, name, path, specs)
        if twice := [name for name in found if name in arrays or name in images]:
            raise UsageError(f"--input gives input {twice[0]!r} twice. Give it once; for several images, their folder.")
        (images if are_images else arrays).update(found)
    if not images:
        flags.refuse_idle()
        yield [], arrays
    if len(set(counts := [len(one.files()) for one in images.values()])) > 1:
        raise UsageError(f"{' and '.join(map(repr, images))} are given {counts} images. Give each input as many.")
    for batches in zip(*(one.batches(by_name[n], (ranges or {}).get(n)) for n, one in images.items()), strict=False):
        yield batches[0].files, arrays | {name: batch.array for name, batch in zip(images, batches, strict=True)}


def array_files(path: str) -> list[Path]:
    """The .npz and .npy files of a folder, at any depth. A file, or a folder of images, has none."""
    folder = Path(path).expanduser()
    return [file for file in files_in(folder) if file.suffix.lower() in (".npz", ".npy")] if folder.is_dir() else []


def each_file(texts: Iterable[str] | None, specs: Sequence[TensorSpec]) -> Iterator[tuple[Path | None, list[str]]]:
    """The texts of each run, where a folder of arrays gives a run for each file, with the first such file."""
    texts, names = list(texts or ()), [spec.name for spec in specs]
    parts = {at: _split(unquoted(text), names) for at, text in enumerate(texts)}
    folders = {at: files for at, (_, path) in parts.items() if path and (files := array_files(path))}
    if len(set(counts := list(map(len, folders.values())))) > 1:
        raise UsageError(f"the folders of --input hold {counts} files. Give each input as many.")
    if not folders:
        yield None, texts
    for together in zip(*folders.values(), strict=True):
        for at, file in zip(folders, together, strict=True):
            texts[at] = str(file) if parts[at][0] is None else f"{parts[at][0]}={file}"
        yield together[0], texts


def load_inputs(
    texts: Iterable[str] | None,
    specs: Sequence[TensorSpec],
    flags: ImageFlags | None = None,
    ranges: Mapping[str, Range] | None = None,
) -> Arrays:
    """The inputs of the first run."""
    return next(input_sets(texts, specs, flags, ranges))[1]
