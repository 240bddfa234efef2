"""The user's cache of kernels, plans and timings: what it holds, and its limit.

Any entry may vanish or be damaged at any time, which costs only the work of making it again.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from tactica.errors import EngineFileError, log

from . import engine_file
from .engine_file import Contents
from .files import ABANDONED_SECONDS, cache_folder, others_can_write, replacing, warn_once

KINDS = ("kernels", "plans", "timings")
TIMINGS = "timings.json"
_DEFAULT_LIMIT = 2 << 30
# The folder is the user's choice and may hold their own files, so only names of these forms are ever removed.
_HASHED = r"[0-9a-f]{40}"
_OWN_NAMES = {"kernels": _HASHED, "plans": _HASHED, "timings": re.escape(TIMINGS)}
_added: float | None = None
"""The bytes written since this process last held the cache to its limit. None until it writes, which makes it due."""


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    nbytes: int
    last_used: float


def limit() -> int:
    """In bytes. TACTICA_CACHE_LIMIT gives another, such as 500M."""
    text = os.environ.get("TACTICA_CACHE_LIMIT", "").strip()
    if match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([KMGT]?)(?:i?B)?", text, re.IGNORECASE | re.ASCII):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))
    if text:
        log.warning("TACTICA_CACHE_LIMIT is %r, which is no size such as 500M or 2G, so it is ignored.", text)
    return _DEFAULT_LIMIT


def entries() -> list[Entry]:
    """With those that were set aside, but not those that another process is writing."""
    found = []
    for kind, own in _OWN_NAMES.items():
        named = re.compile(rf"{own}(\.corrupt)?|(\.{own}\.[0-9a-f]{{8}}\.partial)")
        with contextlib.suppress(OSError), os.scandir(cache_folder() / ("" if kind == "timings" else kind)) as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if (match := named.fullmatch(file.name)) and file.is_file():
                        facts = file.stat()
                        if not match[2] or time.time() - facts.st_mtime > ABANDONED_SECONDS:
                            found.append(Entry(kind, Path(file.path), facts.st_size, facts.st_mtime))
    return found


def remove(entry: Entry) -> bool:
    try:
        entry.path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _is_safe(*paths: Path) -> bool:
    if exposed := next(filter(others_can_write, paths), None):
        warn_once(
            f"Another user can write to {str(exposed)!r}, and so could put code there. It is not used as a cache. "
            "Make it yours alone, or name another folder in TACTICA_CACHE."
        )
    return exposed is None


def read_entry(path: Path) -> bytes | None:
    """None if it is missing, or if another user could have written it."""
    if not _is_safe(path.parent.parent, path.parent):
        return None
    try:
        with path.open("rb") as file:
            content = None if others_can_write(file.fileno()) else file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write_entry(path: Path, pieces: Iterable[bytes], mode: int = 0o644) -> None:
    try:
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)  # Its kernels hold parts of models.
        if _is_safe(path.parent.parent, path.parent):
            path.parent.mkdir(0o755, exist_ok=True)
            with replacing(path, mode=mode) as file:
                note_added(sum(map(file.write, pieces)))
    except OSError as error:
        warn_once(
            f"The cache {str(cache_folder())!r} cannot be written ({error.strerror}), so kernels and plans are made "
            "anew each time. TACTICA_CACHE names another."
        )


def note_added(nbytes: int) -> None:
    global _added
    _added = math.inf if _added is None else _added + nbytes


def trim_if_grown() -> None:
    """Remove what has gone unused for longest, until the rest fits. Timings go last, as the costliest to redo."""
    global _added
    if not _added or _added <= (most := limit()) // 64:
        return
    _added, held = 0, entries()
    excess = sum(entry.nbytes for entry in held) - most
    for entry in sorted(held, key=lambda entry: (entry.path.name == TIMINGS, entry.last_used)):
        if excess > 0 and remove(entry):
            excess -= entry.nbytes


def set_aside(path: Path, reason: object) -> str:
    """Move a damaged entry out of the way, and give a sentence that says so."""
    aside = path.with_name(path.name + ".corrupt")
    try:
        path.replace(aside)
    except OSError:
        return f"The cache file {str(path)!r} is damaged ({reason}), so it is not used."
    return f"The cache file {str(path)!r} is damaged ({reason}). It was set aside as {aside.name!r}, and is made again."


def entry_path(kind: str, *key: str) -> Path:
    return cache_folder() / kind / sha256(" ".join(key).encode()).hexdigest()[:40]


def read_plans(path: Path) -> Contents | None:
    try:
        return None if (content := read_entry(path)) is None else engine_file.read(content)
    except EngineFileError:
        log.warning("%s", set_aside(path, "it is cut short or altered"))
        return None


def keep_plans(path: Path, plans: Contents) -> None:
    write_entry(path, engine_file.pieces(plans), 0o600)  # A plan holds the weights that were compiled in.
    trim_if_grown()
