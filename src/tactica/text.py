"""Text on its way in from users' files, and on its way out to their shells."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

# Left to choose among all code pages, the library takes one stray byte for a sign of a rare one.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def encoding_of(sample: bytes) -> str:
    """The codec of a text file, from all of it or its start."""
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    return match.encoding if match else "utf_8"


def decode_text(content: bytes) -> str:
    return content.decode(encoding_of(content), "replace").removeprefix("\ufeff")


def shell_words(words: Iterable[str]) -> str:
    """Words of a suggested command, safe to paste whatever a model or a log put in them."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A terminal acts on control characters, inside quotes too.
    raw = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in raw) + "'"


def path_word(path: str) -> str:
    """A path that no command takes for an option."""
    return f"./{path}" if path.startswith("-") else path
