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


def _with_callers(node: str) -> Iterator[str]:
    """A node inside a function is named after its caller and a slash, and a pin of that one holds for it."""
    while node:
        yield node
        node = node.rpartition("/")[0]


def _matches(pattern: str, node: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in _with_callers(node))


class Pins:
    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pins: Mapping[str, str] = dict(pairs)

    def of(self, node: str) -> str | None:
        """A node's own name counts first, and then the last pattern that matches."""
        matching = (self._pins[pattern] for pattern in reversed(list(self._pins)) if _matches(pattern, node))
        return self._pins.get(node) or next(matching, None)

    def refuse_idle(self, nodes: Collection[str]) -> None:
        for pattern in self._pins:
            if not any(_matches(pattern, node) for node in nodes):
                near = difflib.get_close_matches(pattern, nodes) or sorted(nodes)[:3]
                raise Error(
                    f"the pin {pattern!r} matches no node. The model has nodes such as {', '.join(map(repr, near))}; "
                    "in a pattern, * stands for any text."
                )
