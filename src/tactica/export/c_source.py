"""Builds a C file of constant tables."""

from __future__ import annotations

from collections.abc import Iterable

_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')
"""A question mark could begin a trigraph."""


def text(value: str) -> str:
    """A string literal. Text from a model enters the source in no other way."""
    data = value.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def record(**fields: object) -> str:
    return "{" + ", ".join(f".{name} = {_spelled(value)}" for name, value in fields.items()) + "}"


def row(*values: object) -> str:
    return "{" + ", ".join(map(_spelled, values)) + "}"


def _spelled(value: object) -> str:
    if not isinstance(value, int):
        return str(value)
    # What lies beyond int64 is taken to be its limit.
    return "INT64_MIN" if value <= -(2**63) else str(min(int(value), 2**63 - 1))


class CSource:
    """Each definition is written once, however often it is asked for."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self.definitions: list[str] = []

    def _define(self, label: str, before: str, after: str) -> str:
        if (before, after) not in self._names:
            self._names[before, after] = name = f"{label}{len(self._names)}"
            self.definitions.append(f"static {before} {name}{after}")
        return self._names[before, after]

    def function(self, result: str, parameters: str, lines: Iterable[str]) -> str:
        return self._define("f", result, f"({parameters}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}")

    def pointer(self, kind: str, **fields: object) -> str:
        return "&" + self._define(kind.removeprefix("tr_"), f"const {kind}", f" = {record(**fields)};")

    def array(self, kind: str, items: Iterable[object]) -> str:
        """The initializer of a TR_LIST."""
        if not (spelled := list(map(_spelled, items))):
            return "{0}"
        separator = ", " if max(map(len, spelled)) < 40 else ",\n  "
        return row(len(spelled), self._define("list", f"const {kind}", f"[] = {{{separator.join(spelled)}}};"))

    def ints(self, items: Iterable[int]) -> str:
        return self.array("int", items)
