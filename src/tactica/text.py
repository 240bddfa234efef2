"""Text: decoding the files of users, matching patterns, and writing sizes and commands for people."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tactica.ir.interface import Profile

# Left to choose among all, the library takes a stray byte for a rare code page, and colour codes for UTF-16.
_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED_UTF_16 = ["utf_16_le", "utf_16_be"]


def encoding_of(sample: bytes) -> str:
    """The codec of a text file, from all of it or its start."""
    from charset_normalizer import from_bytes

    usual = _USUAL + _UNMARKED_UTF_16 if b"\0" in sample else _USUAL
    match = from_bytes(sample, cp_isolation=usual, threshold=1.0, preemptive_behaviour=False).best()
    return match.encoding if match else "utf_8"


def decode_text(content: bytes) -> str:
    return content.decode(encoding_of(content), "replace").removeprefix("\ufeff")


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_dims(dims: Sequence[int | None] | None) -> str:
    """As `--shape` takes them, with ? for a dynamic one."""
    return "any shape" if dims is None else "x".join("?" if n is None else str(n) for n in dims) or "scalar"


def compile_pattern(pattern: str) -> Any:
    """ONNX names RE2's syntax, and RE2 takes linear time whatever the pattern."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(f"its pattern {pattern!r:.200} is not valid in RE2: {reason}") from None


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


def profile_lines(profile: Profile, format_shape: Callable[[Sequence[int]], str]) -> list[str]:
    """One for each input that has a range."""

    def shown(low: int, best: int, high: int) -> str:
        return str(low) if low == high else f"{low} {'or more' if high == 2**31 - 1 else f'to {high}'} (opt {best})"

    whole = [*profile.shapes.items(), *((f"values of {name}", three) for name, three in profile.values.items())]
    lines = ["{}: min {}, opt {}, max {}".format(name, *map(format_shape, three)) for name, three in whole]
    for name, dims in profile.dims.items():
        lines.append(f"{name}: {' x '.join(shown(*three) if three else 'any' for three in dims)}")
    return lines


def state_lines(state: Mapping[str, str], capacity: int | None) -> list[str]:
    """One, or none if there is no state."""
    rest = f" and {len(state) - 1} more" * (len(state) > 1) + f", with room for {capacity}" * bool(capacity)
    return [f"{name} from {output}{rest}" for name, output in state.items()][:1]
