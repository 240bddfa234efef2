"""Reads NumPy's files, never as pickles."""

from __future__ import annotations

import os
import zipfile
import zlib
from tokenize import TokenError
from typing import TypeAlias

import numpy as np

from tactica.errors import Error, os_errors

Arrays: TypeAlias = dict[str, np.ndarray]

_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def read_arrays(path: str | os.PathLike[str]) -> np.ndarray | Arrays:
    """The array of a .npy file, or those of a .npz file by name."""
    shown = repr(os.fspath(path))
    try:
        with os_errors(f"cannot read {shown}"), open(os.path.expanduser(path), "rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise Error(f"{shown} is not a .npy or .npz file. Write the array with numpy.save.")
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            arrays = found if isinstance(found, np.ndarray) else dict(found)
    except (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise Error(f"{shown} holds Python objects. Save arrays of numbers or of str instead.") from None
        raise Error(f"{shown} is damaged or cut short ({error}). Save it again.") from None
    if isinstance(arrays, dict) and not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise Error(f"{shown} is a zip file, but not of arrays. Write it with numpy.savez.")
    # numpy.savez gives this name to an array that was passed without one.
    return arrays["arr_0"] if isinstance(arrays, dict) and list(arrays) == ["arr_0"] else arrays
