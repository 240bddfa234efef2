"""The inputs of a run: from .npy and .npz files, or seeded random ones."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Sequence
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import tactica
from tactica.tools.samples import check_names, listed_inputs

from .errors import UsageError
from .shapes import unquoted

if TYPE_CHECKING:
    from tactica.ir.interface import TensorSpec

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def read_arrays(path: str | os.PathLike[str]) -> np.ndarray[Any, Any] | Arrays:
    """The array of a .npy file, or those of a .npz file by name."""
    shown = repr(os.fspath(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise tactica.Error(f"{shown} is not a .npy or .npz file. Write the array with numpy.save.")
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            arrays = found if isinstance(found, np.ndarray) else dict(found)
    except OSError as error:
        raise tactica.Error(f"cannot read {shown}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise tactica.Error(f"{shown} holds Python objects. Save arrays of numbers or of str instead.") from None
        raise tactica.Error(f"{shown} is damaged or cut short ({error}). Save it again.") from None
    if isinstance(arrays, dict) and not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise tactica.Error(f"{shown} is a zip file, but not of arrays. Write it with numpy.savez.")
    return arrays


def _split(spec: str, names: Collection[str]) -> tuple[str | None, str]:
    """Either side of NAME=FILE may hold a `=` of its own."""
    cuts = [(unquoted(spec[:at]), unquoted(spec[at + 1 :])) for at, letter in enumerate(spec) if letter == "="]
    known = [cut for cut in cuts if cut[0] in names]
    if known:
        return known[-1]
    return cuts[0] if cuts and not os.path.exists(spec) else (None, spec)


def input_files(specs: Iterable[str] | None, ports: Sequence[TensorSpec]) -> list[str]:
    """The paths that `load_inputs` reads."""
    return [os.path.expanduser(_split(unquoted(spec), [port.name for port in ports])[1]) for spec in specs or ()]


def _typed(array: np.ndarray[Any, Any], port: TensorSpec) -> np.ndarray[Any, Any]:
    """Mends only what the file format cannot say. Any other wrong type is the engine's to refuse."""
    wanted = port.dtype.numpy
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if wanted.isbuiltin != 2:  # 2 marks the types that a library adds.
        return array
    if array.dtype.kind == "V" and array.dtype.names is None and array.itemsize == wanted.itemsize:
        return array.view(wanted)  # What numpy.save makes of bfloat16 and the like
    fits = array.dtype.kind in "iu" and np.array_equal(array.astype(wanted).astype(array.dtype), array)
    return array.astype(wanted) if fits or (array.dtype.kind == "f" and port.dtype.is_float) else array


def load_inputs(specs: Iterable[str] | None, ports: Sequence[TensorSpec], option: str = "--input") -> Arrays:
    """Each spec is NAME=FILE, a .npz file of arrays by name, or a .npy file for a model with one input."""
    by_name, loaded = {port.name: port for port in ports}, {}
    for spec in specs or ():
        name, path = _split(unquoted(spec), by_name)
        if not path:
            raise UsageError(f"{option} {spec!r} names no file. Write NAME=FILE.npy, or FILE.npz.")
        check_names([] if name is None else [name], ports, option)
        found = read_arrays(path)
        if not isinstance(found, dict):
            if name is None and len(ports) != 1:
                raise UsageError(
                    f"{option} {spec!r} does not say which input it is. Write NAME={spec}. {listed_inputs(ports)}"
                )
            found = {ports[0].name if name is None else name: found}
        elif name is not None:
            if name not in found and len(found) != 1:
                raise tactica.Error(f"{path!r} holds no array {name!r}, but {', '.join(map(repr, found)) or 'none'}.")
            found = {name: found[name] if name in found else next(iter(found.values()))}
        check_names(found, ports, repr(path))
        for key, array in found.items():
            if key in loaded:
                raise UsageError(f"{option} gives input {key!r} twice. Give it once.")
            loaded[key] = _typed(array, by_name[key])
    return loaded
