"""Nodes that the user holds to a precision, by name or by pattern."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tactica.errors import Error

PINNABLE = ("fp32", "tf32", "fp16", "bf16")


def checked_pins(given: Any) -> tuple[tuple[str, str], ...]:
    """From a mapping, or from the pairs that an engine file holds."""
    try:
        pairs = tuple((pattern, precision) for pattern, precision in dict(given or {}).items())
    except (TypeError, ValueError):
        raise Error(
            f"`pins` maps node names or patterns to precisions, as {{'/head/*': 'fp32'}}; not {given!r}."
        ) from None
    for pattern, precision in pairs:
        if not isinstance(pattern, str) or not pattern:
            raise Error(f"a pin is for a node's name or a pattern such as '/head/*', not {pattern!r}.")
        if precision not in PINNABLE:
            raise Error(f"{pattern!r} is pinned to {precision!r}, which is unknown. Use one of {', '.join(PINNABLE)}.")
    return pairs


def with_callers(node: str) -> Iterator[str]:
    """A node inside a function is named after its caller and a slash, and a pin of that one holds for it."""
    while node:
        yield node
        node = node.rpartition("/")[0]


class Pins:
    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pins: Mapping[str, str] = dict(pairs)
        self._position = {key: at for at, key in enumerate(self._pins)}
        self._patterns = [key for key in self._pins if not set("*?[").isdisjoint(key)]

    def _matching(self, node: str) -> Iterator[str]:
        for name in with_callers(node):
            yield from [name] * (name in self._pins)
            yield from (pattern for pattern in self._patterns if fnmatchcase(name, pattern))

    def of(self, node: str) -> str | None:
        """A node's own name counts first, and then the last key that matches."""
        last = max(self._matching(node), key=self._position.__getitem__, default="")
        return self._pins.get(node) or self._pins.get(last)

    def refuse_idle(self, nodes: Collection[str]) -> None:
        used = {key for node in nodes for key in self._matching(node)}
        for key in (key for key in self._pins if key not in used):
            near = difflib.get_close_matches(key, nodes) or sorted(nodes)[:3]
            raise Error(
                f"the pin {key!r} matches no node. The model has nodes such as {', '.join(map(repr, near))}; "
                "in a pattern, * stands for any text."
            )
