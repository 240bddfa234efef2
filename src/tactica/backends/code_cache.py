"""Compiled code on disk, by a hash of all that went into it. A missing, damaged or read-only cache costs only time."""

from __future__ import annotations

import json
import zlib

from tactica.errors import log
from tactica.runtime import cache

from .tactics import Compiled


def find(key: object) -> Compiled | None:
    path = cache.entry_path("kernels", repr(key))
    if (content := cache.read_entry(path)) is None:
        return None
    try:
        head, _, blob = zlib.decompress(content).partition(b"\n")
        needs = json.loads(head)
        return Compiled(blob, shared=needs.get("shared"), threads=needs.get("threads"))
    except (zlib.error, ValueError):
        log.warning("%s", cache.set_aside(path, "it is cut short or altered"))
        return None


def keep(key: object, compiled: Compiled) -> None:
    if compiled.error is None:
        head = json.dumps({"shared": compiled.shared, "threads": compiled.threads}).encode()
        cache.write_entry(cache.entry_path("kernels", repr(key)), [zlib.compress(head + b"\n" + compiled.blob, 1)])
