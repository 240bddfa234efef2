"""The streams and the allocators that a script implements."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ._base import Callback
from ._logging import ILogger

_READ_BYTES = 16 << 20


class IStreamReader(Callback):
    def read(self, size: int) -> bytes:
        raise self._missing("read")


class IStreamReaderV2(Callback):
    def read(self, size: int, stream: int) -> bytes:
        raise self._missing("read")


def content_of(source: Any) -> bytes:
    read: Callable[[], bytes]
    if isinstance(source, IStreamReader):
        read = functools.partial(source.read, _READ_BYTES)
    elif isinstance(source, IStreamReaderV2):
        read = functools.partial(source.read, _READ_BYTES, 0)
    else:
        return source if type(source) is bytes else bytes(memoryview(source))
    return b"".join(iter(lambda: read() or b"", b""))


class IStreamWriter(Callback):
    def write(self, data: bytes) -> int:
        """Gives the number of bytes that it took."""
        raise self._missing("write")


class IGpuAllocator(Callback):
    """It is never called."""


class IGpuAsyncAllocator(IGpuAllocator):
    pass


def _set_allocator(owner: Any, allocator: IGpuAllocator | None) -> None:
    owner._allocator = allocator
    if allocator is not None:
        owner._logger.log(ILogger.WARNING, "gpu_allocator has no effect: tactica allocates its own device memory.")


gpu_allocator = property(lambda owner: vars(owner).get("_allocator"), _set_allocator)
