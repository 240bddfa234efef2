"""Compiled code on disk, by a hash of all that went into it. A missing, damaged or read-only cache costs only time."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import zlib
from pathlib import Path

from tactica.runtime import cache
from tactica.runtime.files import cache_folder, replacing

from .tactics import Compiled


def _path(key: object) -> Path:
    return cache_folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:40]


def find(key: object) -> Compiled | None:
    path = _path(key)
    try:
        head, _, blob = zlib.decompress(path.read_bytes()).partition(b"\n")
        needs = json.loads(head)
        found = Compiled(blob, shared=needs.get("shared"), threads=needs.get("threads"))
    except OSError:
        return None
    except (zlib.error, ValueError):
        logging.getLogger("tactica").warning("%s", cache.set_aside(path, "it is cut short or altered"))
        return None
    cache.note_used(path)
    return found


def keep(key: object, compiled: Compiled) -> None:
    if compiled.error is None:
        head = json.dumps({} if compiled.shared is None else {"shared": compiled.shared, "threads": compiled.threads})
        path, content = _path(key), zlib.compress(head.encode() + b"\n" + compiled.blob, 1)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content)
        except OSError as error:
            _warn_once(str(cache_folder()), error.strerror)
        else:
            cache.note_added(len(content))


@functools.cache
def _warn_once(folder: str, reason: str | None) -> None:
    logging.getLogger("tactica").warning(
        "The cache %r cannot be written (%s), so each build compiles anew. TACTICA_CACHE names another.", folder, reason
    )
