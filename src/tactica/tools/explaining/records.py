"""Turns a log, however it was saved or pasted, into clean messages. It holds one block of it at a time."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import html
import io
import itertools
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from tactica.errors import Error
from tactica.text import encoding_of

_BLOCK = 1 << 20
_LONGEST_LINE = 1 << 15
_OVERLAP = 512
_MOST_LINES = 12
_TERMINAL_WIDTHS = (80, 100, 120, 132)

_NOT_LOGS = (b"\x08", b"TACTICA\0", b"ftrt", b"ptrt", b"\x89PNG", b"\xff\xd8\xff", b"PK\x03\x04")
# Pasting often drops the escape character, or shows it as a caret or a picture.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|(?:\^\[|\\e|\\033|\\x1b|\\u001b|[\u241b\ufffd])?\[[0-9;]{1,12}m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[\[\]_*])")
_DASHED_FLAG = re.compile(r"(?<!\S)[\u2013\u2014](?=[A-Za-z])")
_TYPOGRAPHY = {
    **dict.fromkeys(map(ord, "\u2018\u2019"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d"), '"'),
    **dict.fromkeys(map(ord, "\u200b\ufeff")),
    0x2026: "...",
    0x2192: "->",
    0xD7: "x",
    0xA0: " ",
}
_STAMP = r"\[(?:\d\d/\d\d/\d{4}-)?\d\d:\d\d:\d\d\]"
_BEFORE_STAMP = re.compile(rf"(?<=\S)\s*(?={_STAMP} ?\[|&&&& )")
_LEVEL = re.compile(r"\[([VIWEF])\]|\b(VERBOSE|INFO|WARN|ERROR)")
_OPENING = re.compile(rf"{_STAMP}|&&&&|\[TensorRT\]|\[TRT\]|\$ |Traceback|^Error\[|^[\w.]+(?:Error|Exception):")
_FRAME = re.compile(r'\s*File ".*", line \d+')
_ROUTINE = re.compile(r"\[[VI]\]|VERBOSE|INFO")
_WORTH_READING = re.compile(
    r"kipping|orkspace|Model:|Precision:|build shape|ave engine:|oad engine:|RT version:|Device:|OptimizationLevel:|"
    r"timingCacheFile:|Engine built in|erialize cuda engine|Load new model|No importer|onfig file|"
    r"create engine|Input filename|IR version: +0.0.0|overriding shape|Calibration completed|Calibration Cache"
)


@dataclass
class Record:
    """One message. It has several lines if it was written so, or was wrapped."""

    level: str
    """V, I, W or E; empty if the log does not say."""
    lines: list[tuple[int, str]]

    @property
    def text(self) -> str:
        if len(self.lines) == 1:
            return self.lines[0][1].strip()
        lengths = [len(line) for _, line in self.lines]
        parts = []
        for (_, line), length in zip(self.lines, lengths, strict=True):
            # A terminal cuts every line at the same column, even inside a word.
            cut = length == max(lengths) and (length in _TERMINAL_WIDTHS or lengths.count(length) > 1)
            parts.append(line if cut and not line.endswith("\\") else line.removesuffix("\\").strip() + " ")
        return "".join(parts).strip()


class _Rewound(io.RawIOBase):
    """A stream that cannot seek, with what was already read from it put back."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read(size)


def _texts(stream: IO[bytes] | IO[str], label: str) -> Iterator[str]:
    start = stream.read(_BLOCK)
    if isinstance(start, str):
        yield from itertools.chain([start], iter(lambda: stream.read(_BLOCK), ""))  # type: ignore[misc]
        return
    source: IO[bytes] = stream  # type: ignore[assignment]
    try:
        if start.startswith(b"\x1f\x8b"):
            source = gzip.GzipFile(fileobj=_Rewound(start, source), mode="rb")  # type: ignore[assignment]
            start = source.read1(_BLOCK)  # type: ignore[attr-defined]
        if start.startswith(_NOT_LOGS):
            raise Error(
                f"{label} is not a text log. Give the log first and the model second: tactica explain LOG MODEL."
            )
        decoder = codecs.getincrementaldecoder(encoding_of(start))("replace")
        read = getattr(source, "read1", source.read)
        for block in itertools.chain([start], iter(lambda: read(_BLOCK), b"")):
            yield decoder.decode(block)
    except EOFError:  # A compressed log that was cut off still has its start.
        return
    except (zlib.error, gzip.BadGzipFile) as error:
        raise Error(f"{label} is compressed, and damaged: {error}. Copy it again.") from None


def _lines(stream: IO[bytes] | IO[str], label: str) -> Iterator[tuple[int, str]]:
    """Lines are numbered as `grep -n` does. A very long one comes in overlapping pieces."""
    number, rest, ending = 1, "", ""
    for text in _texts(stream, label):
        ending = ending or ("\n" if "\n" in text else "\r" if "\r" in text else "")
        *whole, rest = (rest + text).split(ending or "\n")
        yield from enumerate(whole, number)
        number += len(whole)
        while len(rest) > _LONGEST_LINE:
            yield number, rest[:_LONGEST_LINE]
            rest = rest[_LONGEST_LINE - _OVERLAP :]
    yield number, rest


def _cleaned(line: str) -> str:
    if line.startswith('{"log"'):  # As Docker stores it
        with contextlib.suppress(ValueError):
            line = str(json.loads(line)["log"])
    if "\\[" in line:
        line = _MARKDOWN_ESCAPE.sub("", line)
    line = _COLOUR.sub("", line) if "[" in line else line
    line = _CONTROL.sub(" ", line.rstrip("\r").replace("\0", ""))
    if ";" in line and ("&amp;" in line or "&gt;" in line or "&quot;" in line):
        line = html.unescape(line)
    if not line.isascii():
        line = unicodedata.normalize("NFC", _DASHED_FLAG.sub("--", line).translate(_TYPOGRAPHY))
    return line.lstrip("> ") if line.startswith(("> ", ">>", ">[")) else line


def records(stream: IO[bytes] | IO[str], label: str) -> Iterator[Record]:
    """The messages that may matter. Routine ones, which are nearly all of a verbose log, are left out."""
    record: Record | None = None
    in_frames = False
    for number, raw in _lines(stream, label):
        # A traceback's frames show source code, whose words would pass for messages.
        in_frames = bool(_FRAME.match(raw)) or (in_frames and raw.startswith("    "))
        if in_frames:
            continue
        if len(raw) < _OVERLAP and _ROUTINE.search(raw, 0, 64) and not _WORTH_READING.search(raw) and "[E]" not in raw:
            if record:
                yield record
            record = None
            continue
        pieces = _BEFORE_STAMP.split(_cleaned(raw)) if raw.count(":") > 3 or "&&" in raw else [_cleaned(raw)]
        if len(pieces) > 1 and not _OPENING.search(pieces[0]) and len(pieces[0]) < 64:
            del pieces[0]  # What a container or a CI service puts before each line.
        for line in pieces:
            level = _LEVEL.search(line, 0, 80)
            # The parser goes on with a bare "ERROR:" line, which belongs to the message before it.
            opens = bool(level and not line.startswith("ERROR: b")) or _OPENING.search(line, 0, 80)
            if record and (opens or not line.strip() or len(record.lines) == _MOST_LINES):
                yield record
                record = None
            if record:
                record.lines.append((number, line))
            elif line.strip():
                record = Record((level[1] or level[2])[0].replace("F", "E") if level else "", [(number, line)])
    if record:
        yield record
