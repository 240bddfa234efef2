"""The engine file: a header, a JSON index, and aligned raw sections, each with a checksum.

Numbers are little-endian, and checksums are zlib's CRC-32. There is no pickle, clock time or path.

    bytes 0-7    MAGIC
    8-11         the format version
    12-15        the checksum of the index
    16-23        the length of the index
    from 24      the index: JSON, padded with spaces to end on a multiple of 64 bytes
    the rest     the body: sections in the order of the index, each padded with zeros to a multiple of 64 bytes

The index gives a section as [start in the body, length, checksum]. Its keys are:

    graph        the section of the `onnx.ModelProto`, without its weights
    weights      by name: `type`, `shape`, and the section `data`, which is row-major with at least one byte for each
                 element. Strings are a JSON list.
    options      the fields of `compiler.options.Options`. Only `profiles` is required, and unknown keys are kept.
    targets      for each architecture: `architecture`, the plans' `format`, `tuned_on`, the libraries that it `needs`,
                 its `frozen` weights, the keys of its `blobs`, and `plans`
    blobs        by key, the sections of compiled code and of literals
    length       the length of the body

What is under `plans` is private to its `format`: raise `PLAN_FORMAT` when its meaning changes, and old plans are built
again. For any other change, raise `FORMAT_VERSION`, keep reading the old versions, and add a fixture with
`python tests/small.py`. The tests load and run every file of `tests/engines/fixtures/`.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

from tactica.errors import EngineFileError
from tactica.ir import dtypes

from .files import Source, is_among, remove_abandoned, replacing, sources_of

MAGIC = b"TACTICA\x00"
TENSORRT_MAGIC = (b"ftrt", b"ptrt")
FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sIIQ")
_ALIGNMENT = 64


@dataclass
class Contents:
    graph: bytes
    """The ONNX model, without its weights."""
    weights: dict[str, np.ndarray]
    options: dict[str, Any]
    targets: list[dict[str, Any]] = field(default_factory=list)
    """For each device that it was built for: the plans' format, what they need, and the plans, still encoded."""
    blobs: dict[str, bytes] = field(default_factory=dict)
    fingerprint: str = ""
    """A hash of the recipe, as it was read from a file."""
    sources: tuple[Source, ...] = ()
    """The files that its weights came from. They are not stored."""


def text_bytes(array: np.ndarray) -> bytes:
    """Strings are stored as a JSON list."""
    texts = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in array.flat)
    return json.dumps(list(texts)).encode()


def _raw(array: np.ndarray) -> Any:
    is_text = dtypes.from_numpy(array.dtype) is dtypes.OBJECT
    return text_bytes(array) if is_text else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def write(target: str | os.PathLike[str], contents: Contents) -> None:
    if not isinstance(target, (str, os.PathLike)):
        raise EngineFileError(
            f"an engine is saved to a path, not a {type(target).__name__}. `to_bytes` gives its bytes."
        )
    is_source = is_among(target, (source.path for source in contents.sources))
    if is_source and os.path.isfile(target) and not is_engine(target):
        raise EngineFileError(
            f"{os.fspath(target)!r} is a file of the engine's model, and would be lost. Name another."
        )
    try:
        remove_abandoned(target)
        with replacing(target, contents.sources) as file:
            file.writelines(pieces(contents))
            file.flush()
            if os.path.isfile(file.name):
                os.fsync(file.fileno())
    except (OSError, ValueError) as error:
        kept = " The file that was there is unchanged." if os.path.isfile(target) else ""
        raise EngineFileError(f"cannot write the engine {os.fspath(target)!r}: {_reason(error)}.{kept}") from None


def pieces(contents: Contents) -> list[Any]:
    """The bytes of the file, in order."""
    body: list[Any] = []
    end = 0

    def section(data: Any) -> list[int]:
        nonlocal end
        start, padding = end, -len(data) % _ALIGNMENT
        body.extend((data, bytes(padding)))
        end += len(data) + padding
        return [start, len(data), zlib.crc32(data)]

    def weight(array: np.ndarray) -> dict[str, Any]:
        return {"type": str(dtypes.from_numpy(array.dtype)), "shape": array.shape, "data": section(_raw(array))}

    index = {
        "graph": section(contents.graph),
        "weights": {name: weight(array) for name, array in contents.weights.items()},
        "options": contents.options,
        "targets": contents.targets,
        "blobs": {key: section(blob) for key, blob in sorted(contents.blobs.items())},
        "length": end,
    }
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + _HEADER.size) % _ALIGNMENT)
    return [_HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(text), len(text)), text, *body]


def is_meant_as_engine(path: str | os.PathLike[str]) -> bool:
    """Also where it is missing, damaged or TensorRT's, so that the error speaks of an engine and not of a model."""
    return is_engine(path) or os.fspath(path).lower().endswith((".engine", ".plan", ".trt"))


def is_engine(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read(source: str | os.PathLike[str] | bytes) -> Contents:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _parse(np.frombuffer(bytes(source), np.uint8), "the engine")
    if not isinstance(source, (str, os.PathLike)):
        raise EngineFileError(f"an engine is loaded from a path or bytes, not a {type(source).__name__}.")
    try:
        with open(source, "rb") as file:
            data = _whole(file)
    except (OSError, ValueError) as error:
        raise EngineFileError(f"cannot read the engine {os.fspath(source)!r}: {_reason(error)}.") from None
    return replace(_parse(data, repr(os.fspath(source))), sources=sources_of([source]))


def _whole(file: BinaryIO) -> np.ndarray:
    """Only the start of a file that is no engine, since that may be of any size."""
    start = file.read(_ALIGNMENT)
    if not start.startswith(MAGIC) or not file.seekable():
        return np.frombuffer(start + (file.read() if start.startswith(MAGIC) else b""), np.uint8)
    file.seek(0)
    return np.fromfile(file, np.uint8)


def _what_it_is(start: bytes) -> str:
    if start.startswith(TENSORRT_MAGIC):
        return "It is a TensorRT plan. Build a tactica engine from the ONNX model that it was made from."
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer. Fetch the file itself with `git lfs pull`."
    if start.startswith(b"\x08"):
        return "It looks like an ONNX model. Make an engine from it with `tactica build`."
    return "Make one with `tactica build`." if start else "It is empty. Build it again."


class _Damaged(Exception):
    """The message is a clause that says how."""


class _Sections:
    """They must be asked for in order and fill the file, so no byte goes unchecked and none is read twice."""

    def __init__(self, body: np.ndarray) -> None:
        self._body, self.end = body, 0

    def take(self, place: list[int], what: str) -> np.ndarray:
        start, length, checksum = place
        if start != self.end or not 0 <= length <= len(self._body) - start:
            raise _Damaged(f"{what} is not where its index says")
        found, self.end = self._body[start : start + length], start + length + -length % _ALIGNMENT
        if zlib.crc32(found.data) != checksum or self._body[start + length : self.end].any():
            raise _Damaged(f"{what} does not match its checksum")
        return found

    def weight(self, name: str, entry: dict[str, Any]) -> np.ndarray:
        raw, dtype = self.take(entry["data"], f"the weight {name!r}"), dtypes.named(entry["type"])
        flat = np.array(json.loads(raw.tobytes()), object) if dtype is dtypes.OBJECT else raw.view(dtype.numpy)
        if min(entry["shape"], default=0) < 0:
            raise ValueError
        return flat.reshape(entry["shape"])


def _check_target(entry: dict[str, Any], blobs: dict[str, bytes]) -> None:
    """These keys mean the same in every release. What is under "plans" does not."""
    lists = entry["blobs"], entry.setdefault("frozen", [])
    texts = entry["architecture"], *entry["needs"].keys(), *(name for names in lists for name in names)
    if not all(isinstance(text, str) for text in texts) or not isinstance(entry["format"], int):
        raise ValueError
    if not all(isinstance(names, list) for names in lists) or not blobs.keys() >= set(entry["blobs"]):
        raise ValueError


def _contents(index: dict[str, Any], body: np.ndarray) -> Contents:
    sections = _Sections(body)
    graph = sections.take(index["graph"], "the graph").tobytes()
    weights = {name: sections.weight(name, entry) for name, entry in index["weights"].items()}
    blobs = {key: sections.take(place, "a kernel").tobytes() for key, place in index["blobs"].items()}
    if sections.end != len(body):
        raise _Damaged(f"it has {len(body) - sections.end:,} bytes after its end")
    if not isinstance(index["options"], dict) or not isinstance(index["targets"], list):
        raise ValueError
    for entry in index["targets"]:
        _check_target(entry, blobs)
    recipe = hashlib.sha256(graph + json.dumps([index["weights"], index["options"]]).encode())
    return Contents(graph, weights, index["options"], index["targets"], blobs, recipe.hexdigest())


def _parse(data: np.ndarray, label: str) -> Contents:
    start = data[:_ALIGNMENT].tobytes()
    if not start.startswith(MAGIC):
        raise EngineFileError(f"{label} is not a tactica engine. {_what_it_is(start)}")
    try:
        if len(start) < _HEADER.size:
            raise _Damaged(f"it is cut short at {len(data)} bytes")
        _, version, checksum, length = _HEADER.unpack_from(start)
        if version > FORMAT_VERSION:
            raise EngineFileError(
                f"{label} has format version {version}, and this tactica reads up to {FORMAT_VERSION}. Upgrade tactica."
            )
        if length > len(data) - _HEADER.size:
            raise _Damaged(f"it is cut short at {len(data):,} bytes")
        text, body = data[_HEADER.size : _HEADER.size + length], data[_HEADER.size + length :]
        if version < 1 or zlib.crc32(text.data) != checksum:
            raise _Damaged("its index does not match its checksum")
        index = json.loads(text.tobytes())
        if len(body) < index["length"]:
            raise _Damaged(f"it is cut short, at {len(data):,} of {len(data) - len(body) + index['length']:,} bytes")
        return _contents(index, body)
    except _Damaged as damage:
        how = str(damage)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        how = "its index cannot be read"
    raise EngineFileError(f"{label} is damaged: {how}. Copy or build it again.")
