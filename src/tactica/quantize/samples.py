"""Reads calibration data, from an iterable or a folder, as the inputs that the model takes."""

from __future__ import annotations

import logging
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tactica.errors import Error
from tactica.ir import dtypes
from tactica.ir.interface import TensorSpec
from tactica.onnx_model.graphs import listed
from tactica.report import Progress
from tactica.runtime.tensors import is_on_gpu

Arrays: TypeAlias = dict[str, Any]
_log = logging.getLogger("tactica")


def _read_file(path: Path) -> Any:
    try:
        found = np.load(path, allow_pickle=False)
        if isinstance(found, np.ndarray):
            return found
        with found:
            # numpy.savez gives this name to an array that was passed without one.
            return found["arr_0"] if found.files == ["arr_0"] else dict(found)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise Error(f"cannot read the calibration file {str(path)!r}: {error}. Write it with numpy.savez.") from None


def _all_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """At any depth, leaving out hidden names. `seen` keeps a link from leading into a folder twice."""
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise Error(f"cannot read the calibration folder {str(folder)!r}: {error.strerror}.") from None
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _all_files(path, seen)


def _files(folder: Path) -> list[Path]:
    found = list(_all_files(folder, set()))
    paths = [path for path in found if path.suffix.lower() in (".npz", ".npy")]
    if not paths:
        raise Error(f"the calibration folder {str(folder)!r} holds no .npz or .npy file. Put one there for each batch.")
    if others := sorted(map(str, {*found} - {*paths})):
        _log.warning("Calibration reads only .npz and .npy files, and leaves out %s.", listed(others))
    return paths


def _as_input(value: Any, spec: TensorSpec | None) -> Any:
    """A copy, since a loader may refill its buffer, in the input's type if that is of the same kind.

    Integers are not made floats: raw pixels where normalized ones belong would give wrong ranges with no error.
    """
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if is_on_gpu(value):
        raise Error("calibration data is read on the host. Give NumPy arrays, or PyTorch tensors.")
    if not isinstance(value, np.ndarray):
        return value
    array = value.astype(value.dtype.newbyteorder("="), order="C") if value.dtype.kind in "iufc" else value.copy()
    given = dtypes.from_numpy(array.dtype)
    if spec is None or given is None:
        return array
    if given.is_float and spec.dtype.is_float:
        with np.errstate(over="ignore"):  # Calibration names a sample that holds an infinity.
            return array.astype(spec.dtype.numpy, copy=False)
    if array.dtype.kind in "biu" and spec.dtype.numpy.kind in "biu":
        converted = array.astype(spec.dtype.numpy)
        return converted if np.array_equal(converted, array) else array
    return array


def read_samples(data: Any, inputs: Sequence[TensorSpec], progress: Progress | None) -> Iterator[tuple[str, Arrays]]:
    """Each batch, with the words by which an error names it."""
    specs = {spec.name: spec for spec in inputs}
    in_files = isinstance(data, (str, os.PathLike))
    if in_files:
        data = _files(Path(data).expanduser())
    elif isinstance(data, Mapping) or hasattr(data, "shape"):
        data = [data]
    for number, item in enumerate(data, 1):
        label, sample = (repr(str(item)), _read_file(item)) if in_files else (f"sample {number}", item)
        if not isinstance(sample, Mapping):
            if len(specs) != 1 or not hasattr(sample, "shape"):
                raise Error(f"calibration {label} is a {type(sample).__name__}. Give arrays by name, for {[*specs]}.")
            sample = dict.fromkeys(specs, sample)
        yield label, {name: _as_input(value, specs.get(name)) for name, value in sample.items()}
        if progress:
            progress("Calibrating", number, len(data) if isinstance(data, Sized) else number + 1)
