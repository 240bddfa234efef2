"""The inputs of a run: from .npy and .npz files, or seeded random ones."""

from __future__ import annotations

import logging
import math
import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import tactica

from .errors import UsageError
from .output import format_dims
from .shapes import Dims, unquoted

if TYPE_CHECKING:
    from tactica.ir.interface import Profile, TensorSpec

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

_log = logging.getLogger("tactica")
_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_FEW = 8


def check_names(names: Iterable[str], ports: Sequence[TensorSpec], source: str) -> None:
    known = {port.name for port in ports}
    if unknown := [name for name in names if name not in known]:
        raise tactica.ShapeError(f"{source} names {unknown[0]!r}, which is not an input. {_listed(ports)}")


def _listed(ports: Sequence[TensorSpec]) -> str:
    listed = ", ".join(f"{port.name!r} ({port.dtype} {format_dims(port.shape)})" for port in ports)
    return f"The model's inputs are: {listed or 'none'}."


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
                    f"{option} {spec!r} does not say which input it is. Write NAME={spec}. {_listed(ports)}"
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


def random_array(port: TensorSpec, shape: Dims, seed: int = 0) -> np.ndarray[Any, Any]:
    """Values that nearly any model takes. They depend on the seed and the input's name alone.

    Floats lie in [0, 1). Integers are 0 or 1, which suits indices and masks; a short list of them is all 1, since it
    is likely a count or a size.
    """
    dtype, rng = port.dtype, np.random.default_rng([abs(seed), zlib.crc32(port.name.encode(errors="replace"))])
    try:
        if dtype.is_complex:
            return np.asarray(rng.random(shape) + 1j * rng.random(shape)).astype(dtype.numpy, copy=False)
        if dtype.is_float:
            return np.asarray(rng.random(shape, np.float32)).astype(dtype.numpy, copy=False)
        if dtype.kind == "object":
            return np.asarray(rng.choice(["a", "b", "c"], shape)).astype(object)
        if len(shape) <= 1 and math.prod(shape) <= _FEW:
            return np.ones(shape, dtype.numpy)
        high = 256 if dtype.name == "uint8" else 2
        return rng.integers(0, high, shape, np.uint8).astype(dtype.numpy, copy=False)
    except (MemoryError, ValueError):
        raise tactica.ShapeError(f"input {port.name!r} at {format_dims(shape)} does not fit in memory.") from None


def guess_shape(port: TensorSpec) -> Dims:
    """A batch of one, and a usual size for each other dynamic dim."""
    if port.shape is None:
        raise tactica.ShapeError(
            f"the model does not say what shape input {port.name!r} has. Give its shape or a file."
        )
    usual = 256 if len(port.shape) == 4 else 32 if len(port.shape) > 4 else 128
    return tuple(n if n is not None else usual if axis else 1 for axis, n in enumerate(port.shape))


def guess_shapes(ports: Sequence[TensorSpec], known: Mapping[str, Dims]) -> dict[str, Dims]:
    """For the dynamic inputs that `known` lacks. One declared like a known one, as a mask is, takes its shape."""
    like = {port.shape: known[port.name] for port in reversed(ports) if port.name in known and port.shape}
    guesses = {}
    for port in ports:
        if port.name not in known and (port.shape is None or None in port.shape):
            guesses[port.name] = like.get(port.shape or ()) or guess_shape(port)
    if guesses:
        listed = ",".join(f"{name}:{format_dims(shape)}" for name, shape in guesses.items())
        _log.warning("Some dynamic inputs were given no shape, so these are used: %s", listed)
    return guesses


def _holds(profile: Profile, shapes: Mapping[str, Dims]) -> bool:
    ranges = ((profile.shapes[name], shape) for name, shape in shapes.items() if name in profile.shapes)
    return all(a <= n <= c for (low, _, high), shape in ranges for a, n, c in zip(low, shape, high, strict=False))


def complete_inputs(
    ports: Sequence[TensorSpec],
    profiles: Sequence[Profile] = (),
    shapes: Mapping[str, Dims] | None = None,
    given: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Arrays:
    """`given`, with a random array for each input that it lacks: of its shape in `shapes`, or else at opt."""
    shapes, given = dict(shapes or {}), given or {}
    check_names(shapes, ports, "the shape")
    for name, array in given.items():
        if shapes.setdefault(name, np.shape(array)) != np.shape(array):
            raise tactica.ShapeError(
                f"input {name!r} is {format_dims(np.shape(array))} in its file, but was asked for at "
                f"{format_dims(shapes[name])}. Leave the shape out, or give another file."
            )
    profile = next((p for p in profiles if _holds(p, shapes)), profiles[0] if profiles else None)
    valued = profile.values if profile else {}
    shapes = {name: three[1] for name, three in (profile.shapes if profile else {}).items()} | shapes
    shapes |= guess_shapes([port for port in ports if port.name not in valued], shapes)
    inputs = {}
    for port in ports:
        name = port.name
        if name in given:
            inputs[name] = given[name]
            continue
        shape = shapes.get(name)
        if name in valued:
            values = np.array(valued[name][1], port.dtype.numpy)
            shape = guess_shape(port) if shape is None and port.shape is not None else shape
            inputs[name] = values.reshape(shape) if shape is not None and math.prod(shape) == values.size else values
            continue
        inputs[name] = random_array(port, guess_shape(port) if shape is None else shape, seed)
    return inputs
