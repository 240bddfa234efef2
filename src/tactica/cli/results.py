"""The files that commands write: each is checked before the work starts, and written whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import tactica
from tactica.errors import UsageError, log, os_errors
from tactica.runtime import engine_file
from tactica.runtime.files import is_among, replacing


def check_target(path: str, sources: Iterable[str | None] = (), like_trtexec: bool = False) -> None:
    """Refuse a path that cannot be written, or whose writing would destroy one of `sources` or a model's weights.

    Only a command that stands in for trtexec may replace an engine of TensorRT's.
    """
    real = os.path.realpath(path)
    folder = os.path.dirname(real)
    if not path or os.path.isdir(real) or path.endswith(("/", os.sep)):
        raise UsageError(f"the output {path!r} names a folder. Give the name of a file.")
    read = list(filter(None, sources))
    if is_among(path, read):
        raise UsageError(f"the output {path!r} is also a file that this command reads. Choose another name.")
    if os.path.isfile(real):
        _check_replaceable(path, read, like_trtexec)
    if not os.path.isdir(folder):
        raise tactica.Error(f"cannot write {path!r}: there is no folder {os.path.dirname(path) or folder!r}.")
    if not os.access(real if os.path.exists(real) and not os.path.isfile(real) else folder, os.W_OK):
        raise tactica.Error(f"cannot write {path!r}: its folder is read-only. Choose another.")


def default_engine(path: str) -> str:
    """An output that the user did not name replaces only an engine of tactica's. TensorRT's are named the same way."""
    if os.path.exists(path) and not engine_file.is_engine(path):
        raise UsageError(f"{path!r} exists, and is not a tactica engine. Name the output with -o.")
    return path


def _check_replaceable(path: str, sources: list[str], like_trtexec: bool) -> None:
    from tactica.onnx_model import model_files

    start = b""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(len(engine_file.MAGIC))
    if start.startswith((engine_file.MAGIC, b"\x93NUMPY", b"PK\x03\x04")):  # What earlier commands wrote
        return
    if start.startswith(engine_file.TENSORRT_MAGIC) and not like_trtexec:
        raise UsageError(f"the output {path!r} is an engine of TensorRT's. Choose another name, or remove it first.")
    owners = (source for source in sources if is_among(path, model_files.weight_files(source)))
    if owner := next(owners, None) or model_files.owner_of(path):
        raise UsageError(f"the output {path!r} holds the weights of {str(owner)!r}. Choose another name.")


def flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    """Each output as plain arrays: a sequence's as `name[0]`, a map as JSON text, and an absent one as none."""
    for name, value in outputs.items():
        if isinstance(value, (list, tuple)):
            yield from flattened({f"{name}[{at}]": item for at, item in enumerate(value)})
        elif isinstance(value, Mapping):
            yield name, np.array(json.dumps({str(key): np.asarray(item).tolist() for key, item in value.items()}))
        elif value is not None:
            array = np.asarray(value)
            yield name, array.astype(str) if array.dtype == object else array


def _storable(name: str, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if array.dtype.isbuiltin != 2:
        return array
    wider = np.dtype(np.int8 if "int" in array.dtype.name else np.float32)
    log.warning("Output %r is %s, which NumPy's files cannot hold, so it is saved as %s.", name, array.dtype, wider)
    return array.astype(wider)


def save_arrays(path: str, outputs: Mapping[str, Any]) -> None:
    """A .npz file of arrays by name, or a .npy file if the path ends so."""
    arrays = {name: _storable(name, array) for name, array in flattened(outputs)}
    single = path.lower().endswith(".npy")
    if single and len(arrays) != 1:
        raise UsageError(f"a .npy file holds one array, but there are {len(arrays)}. Write to a .npz file.")
    with os_errors(f"cannot write {path!r}"), replacing(path) as file:
        if single:
            np.lib.format.write_array(file, next(iter(arrays.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:  # numpy.savez would take a name such as "file" for its own.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
