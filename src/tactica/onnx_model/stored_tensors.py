"""Reads tensors as a model stores them: inside it, sparsely, or in files beside it."""

from __future__ import annotations

import math
import os
import stat
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from tactica.errors import ModelError, os_errors
from tactica.ir.dtypes import DType

from . import file_kinds
from .signature import element_type

MAX_SPARSE_BYTES = 1 << 30
_OPEN_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def stored_bytes(tensor: TensorProto, dtype: DType) -> int:
    return -(-math.prod(tensor.dims) * (8 if dtype.kind == "bool" else dtype.bits) // 8)


def _from_bytes(tensor: TensorProto, dtype: DType, raw: np.ndarray) -> np.ndarray:
    if len(raw) != stored_bytes(tensor, dtype):
        raise ValueError(f"it holds {len(raw):,} bytes, but its type and shape need {stored_bytes(tensor, dtype):,}")
    if dtype.bits < 8 and dtype.kind != "bool":
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes()))
    raw.flags.writeable = False
    return raw.view(dtype.numpy).reshape(tuple(tensor.dims))


class TensorReader:
    def __init__(self, model_path: Path | None) -> None:
        self._path = model_path
        """For a model that is given as bytes, it may be the folder itself."""
        self.files: dict[Path, None] = {}
        """The external files that it has read."""
        self._sparse_bytes = 0
        self._ranges: dict[tuple[str, int, int], np.ndarray] = {}

    def dense(self, tensor: TensorProto, name: str, raw: memoryview | None = None) -> np.ndarray:
        """`raw` is its raw data, where that was left in the file."""
        try:
            dtype = element_type(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape {list(tensor.dims)} has a negative size")
            if dtype.kind == "object":
                texts = [text.decode(errors="surrogateescape") for text in tensor.string_data]
                return np.array(texts, object).reshape(tuple(tensor.dims))
            if uses_external_data(tensor):
                return _from_bytes(tensor, dtype, self._external(tensor, name, stored_bytes(tensor, dtype)))
            if raw:
                return _from_bytes(tensor, dtype, np.frombuffer(raw, np.uint8).copy())
            if content := tensor.raw_data:
                return _from_bytes(tensor, dtype, np.frombuffer(content, np.uint8))
            if math.prod(tensor.dims) == 0:
                return np.zeros(tuple(tensor.dims), dtype.numpy)
            if not len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))):
                raise ValueError(f"it has the shape {list(tensor.dims)} and no data")
            return numpy_helper.to_array(tensor)
        except (ValueError, OverflowError) as error:
            reason = str(error).rstrip(".")
            raise ModelError(f"cannot read the weight {name!r}: {reason}. Export the model again.") from None
        except MemoryError:
            raise ModelError(f"there is not enough memory for the weight {name!r} {list(tensor.dims)}.") from None

    def sparse(self, tensor: onnx.SparseTensorProto, name: str) -> np.ndarray:
        values, indices = self.dense(tensor.values, name), self.dense(tensor.indices, name)
        self._sparse_bytes += abs(math.prod(tensor.dims)) * values.itemsize
        if self._sparse_bytes > MAX_SPARSE_BYTES:
            raise ModelError(
                f"the sparse weight {name!r} {list(tensor.dims)} takes the sparse weights past {MAX_SPARSE_BYTES:,} "
                "bytes once their zeros are written out. Store them as ordinary weights, in external data."
            )
        try:
            shape = tuple(tensor.dims)
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            if flat.shape != values.shape or flat.min(initial=0) < 0:
                raise ValueError
            dense.reshape(-1)[flat] = values
        except (ValueError, IndexError, TypeError):
            raise ModelError(
                f"the indices of the sparse weight {name!r} do not fit its values and its shape {list(tensor.dims)}. "
                "Export the model again."
            ) from None
        return dense

    def _external(self, tensor: TensorProto, name: str, needed: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
        if offset < 0 or length != needed:
            raise ValueError(f"it is said to be {length:,} bytes at offset {offset:,}, but it needs {needed:,} bytes")
        key = location, offset, length
        if key not in self._ranges:  # Tied weights may name the same bytes.
            where = f"the weight {name!r} is stored in the external data file {location!r}"
            with os_errors(f"{where}, which cannot be read", ModelError), self._open(location, where) as file:
                self._ranges[key] = _read_range(file, offset, length, where)
        return self._ranges[key]

    def _open(self, location: str, where: str) -> BinaryIO:
        if self._path is None:
            raise ModelError(f"{where}, but the model was given without a folder to find it in. Give the model's path.")
        remedy = "Put the file itself in the model's folder, and have the model name it from there."
        parts = PureWindowsPath(location)  # It takes both kinds of slash.
        if parts.anchor or "\0" in location or os.path.normpath("/".join(parts.parts)).split(os.sep)[0] == "..":
            raise ModelError(f"{where}, which is outside the model's folder. {remedy}")
        # Hugging Face's cache makes both the model and its data links into one other folder.
        real = os.path.realpath(self._path)
        folders = [real] if os.path.isdir(real) else [os.path.realpath(self._path.parent), os.path.dirname(real)]
        named = [path for folder in folders if os.path.lexists(path := os.path.join(folder, *parts.parts))]
        if not named:
            raise ModelError(
                f"{where}, which is missing from {folders[0]!r}. Copy or download it there, beside the model."
            )
        target = Path(os.path.realpath(named[0]))
        if not any(map(target.is_relative_to, folders)):
            raise ModelError(f"{where}, which is a link that leads outside the model's folder. {remedy}")
        descriptor = os.open(target, os.O_RDONLY | _OPEN_FLAGS)
        facts = os.fstat(descriptor)
        if stat.S_ISREG(facts.st_mode) and facts.st_nlink <= 1:
            self.files[target] = None
            return os.fdopen(descriptor, "rb")
        os.close(descriptor)
        if stat.S_ISREG(facts.st_mode):
            raise ModelError(f"{where}, a hard link, which may lead outside the model's folder. Replace it by a copy.")
        raise ModelError(f"{where}, which is not a regular file. {remedy}")


def _read_range(file: BinaryIO, offset: int, length: int, where: str) -> np.ndarray:
    # A pointer or a page may be long enough to pass for a small weight.
    if kind := file_kinds.stand_in(file.read(64)):
        raise ModelError(f"{where}, which is {kind}")
    if (size := file.seek(0, os.SEEK_END)) >= offset + length:
        raw = np.empty(length, np.uint8)
        file.seek(offset)
        if file.readinto(raw.data) == length:  # type: ignore[attr-defined]
            return raw
    raise ModelError(
        f"{where}, which is truncated: it has {size:,} bytes, and the weight ends at {offset + length:,}. "
        "Download or export the model and its data again."
    )
