"""Keeps Python's cycle collector from walking the compiler's objects again and again."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000
_LONG_BUILD_SECONDS = 1.0
_owner = threading.Lock()


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """With the usual setting, a third of the time of a large build goes to collections that free nothing."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS_BETWEEN_COLLECTIONS or not _owner.acquire(blocking=False):
        yield
        return
    try:
        began = time.monotonic()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *before[1:])
        yield
        # The collection that was put off would else stop one of the engine's first calls, for up to half a second.
        if gc.isenabled() and time.monotonic() - began > _LONG_BUILD_SECONDS:
            gc.collect()
    finally:
        gc.set_threshold(*before)
        _owner.release()
