"""Reads calibration data, from an iterable or a folder, as the inputs that the model takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tactica.errors import Error, listed, log
from tactica.inputs.arrays import read_arrays
from tactica.inputs.folders import files_in
from tactica.inputs.images import Images, is_image
from tactica.ir import dtypes
from tactica.ir.interface import Profile, TensorSpec
from tactica.report import Progress
from tactica.runtime.tensors import is_on_gpu

Arrays: TypeAlias = dict[str, Any]


def _labelled(data: Any, inputs: Sequence[TensorSpec], profile: Profile) -> tuple[Iterable[tuple[str, Any]], int]:
    """Each sample with what to call it, and how many there are, or 0 if that is not known."""
    if isinstance(data, (str, os.PathLike)):
        found = list(files_in(Path(data).expanduser()))
        if paths := [path for path in found if path.suffix.lower() in (".npz", ".npy")]:
            if others := sorted(map(str, {*found} - {*paths})):
                log.warning("Calibration reads the .npz and .npy files, and leaves out %s.", listed(others))
            return ((repr(str(path)), read_arrays(path)) for path in paths), len(paths)
        if not any(map(is_image, found)):
            raise Error(f"the calibration folder {os.fspath(data)!r} holds no .npz or .npy file, and no image.")
        data = Images(data)
    if isinstance(data, Images):
        if len(inputs) != 1:
            raise Error(f"images can calibrate a model with one input, not {len(inputs)}. Give .npz files of them all.")
        # Ranges from wrongly scaled pixels clip the real inputs, and the comparison on the same pixels cannot tell.
        if inputs[0].dtype.is_float and data.mean is None and data.std is None and data.scale is None:
            raise Error(
                f"calibration must scale the images as your program does for {inputs[0].name!r}, and the model does "
                "not say how. Give --mean and --std, or --scale 1/255 for pixels of 0..1, or --scale 1 for 0..255. In "
                "Python, give them to tactica.Images."
            )
        batches = data.batches(inputs[0], profile.shapes.get(inputs[0].name))
        return ((repr(str(batch.files[0])), batch.array) for batch in batches), 0
    data = [data] if isinstance(data, Mapping) or hasattr(data, "shape") else data
    return ((f"sample {at}", item) for at, item in enumerate(data, 1)), len(data) if isinstance(data, Sized) else 0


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


def read_samples(
    data: Any, inputs: Sequence[TensorSpec], progress: Progress | None, profile: Profile | None = None
) -> Iterator[tuple[str, Arrays]]:
    """Each batch, with the words by which an error names it. `profile` sizes images."""
    specs = {spec.name: spec for spec in inputs}
    samples, count = _labelled(data, inputs, profile or Profile())
    for number, (label, sample) in enumerate(samples, 1):
        if not isinstance(sample, Mapping):
            if len(specs) != 1 or not hasattr(sample, "shape"):
                raise Error(f"calibration {label} is a {type(sample).__name__}. Give arrays by name, for {[*specs]}.")
            sample = dict.fromkeys(specs, sample)
        yield label, {name: _as_input(value, specs.get(name)) for name, value in sample.items()}
        if progress:
            progress("Calibrating", number, count or number + 1)
