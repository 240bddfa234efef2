"""Writing files whole or not at all, for no more readers than their sources have, and where the cache lives."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tactica.errors import log, os_errors

AnyPath: TypeAlias = str | os.PathLike[str]
ABANDONED_SECONDS = 3600
"""A partial file that nothing has written to for so long was left by a process that was killed."""


@dataclass(frozen=True)
class Source:
    """A file that something was made from, as it was when it was read."""

    path: str
    mode: int
    group: int


def sources_of(paths: Iterable[AnyPath]) -> tuple[Source, ...]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((facts := os.stat(path)).st_mode):
                found.append(Source(os.path.realpath(path), facts.st_mode, facts.st_gid))
    return tuple(found)


def is_among(path: AnyPath, others: Iterable[AnyPath]) -> bool:
    """Whether it is one of the other files, by any name or link."""
    for other in others:
        with contextlib.suppress(OSError, ValueError):
            if os.path.realpath(path) == os.path.realpath(other) or os.path.samefile(path, other):
                return True
    return False


def _allowed(sources: Iterable[Source], group: int) -> int:
    """The permission bits that give a file of this group no reader whom a source lacks."""
    private = [source for source in sources if not source.mode & stat.S_IROTH]
    if not private:
        return 0o777
    return 0o770 if all(source.mode & stat.S_IRGRP and source.group == group for source in private) else 0o700


@contextlib.contextmanager
def replacing(path: AnyPath, sources: Iterable[Source] = (), mode: int = 0o777) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is written.

    It has the permissions of the file that it replaces, or the usual ones, less those that `mode` or a source lacks.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file() and not target.is_dir():  # A device or a pipe must stay one.
        with target.open("wb") as file:
            yield file
        return
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        # An empty file shows the usual permissions and the group. Whoever opens that one never sees the real one.
        partial.touch(exist_ok=False)
        usual = partial.stat()
        partial.unlink()
        mode &= (target.stat() if target.is_file() else usual).st_mode & _allowed(sources, usual.st_gid)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with contextlib.suppress(OSError):
                partial.chmod(mode)
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: AnyPath, content: bytes, sources: Iterable[Source] = ()) -> None:
    with os_errors(f"cannot write {os.fspath(path)!r}"), replacing(path, sources) as file:
        file.write(content)


def read_if_present(path: AnyPath, label: str) -> bytes:
    """Nothing, if there is no such file. `label` names it in an error."""
    with os_errors(f"cannot read {label}"), contextlib.suppress(FileNotFoundError):
        return Path(path).expanduser().read_bytes()
    return b""


def remove_abandoned(path: AnyPath) -> None:
    """Remove what killed processes left of their attempts to replace this file."""
    target = Path(os.path.realpath(path))
    named = re.compile(rf"\.{re.escape(target.name[:100])}\.[0-9a-f]{{8}}\.partial")
    with contextlib.suppress(OSError):
        for name in filter(named.fullmatch, os.listdir(target.parent)):
            if time.time() - (target.parent / name).stat().st_mtime > ABANDONED_SECONDS:
                (target.parent / name).unlink()


def others_can_write(path: AnyPath | int) -> bool:
    """Whether a user other than this one and root can change a file or a folder. False if it does not exist."""
    if sys.platform == "win32":  # Its rights are in access lists, which keep a user's own folders private.
        return False
    try:
        facts = os.stat(path)
    except OSError:
        return False
    shared_with_group = facts.st_mode & stat.S_IWGRP and not _is_own_group(facts.st_gid)
    return facts.st_uid not in (0, os.geteuid()) or bool(facts.st_mode & stat.S_IWOTH or shared_with_group)


@functools.cache
def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and make new files writable by it."""
    import grp
    import pwd

    try:
        user, entry = pwd.getpwuid(os.geteuid()), grp.getgrgid(group)
    except KeyError:
        return False
    return (entry.gr_gid, entry.gr_name) == (user.pw_gid, user.pw_name) and set(entry.gr_mem) <= {user.pw_name}


def cache_folder() -> Path:
    """The cache holds native code, so a folder that another user can write is passed over."""
    from platformdirs.unix import Unix
    from platformdirs.windows import Windows

    # On macOS too it is under ~/.cache, as other command-line tools have theirs.
    layout = Windows if sys.platform == "win32" and not os.environ.get("XDG_CACHE_HOME") else Unix
    default = os.path.expanduser(layout("tactica", appauthor=False, opinion=False).user_cache_dir)
    chosen = os.path.expanduser(os.environ.get("TACTICA_CACHE") or default)
    if chosen != default and others_can_write(chosen):
        warn_once(
            f"Another user can write to TACTICA_CACHE ({chosen!r}), and so could put code there. {default!r} is used "
            "instead. Name a folder that only you can write."
        )
        return Path(default)
    return Path(chosen)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
