"""Finds where a narrow type makes an engine's outputs depart, and the pins that cure it.

It bisects over pins rather than look at each tensor, so fusions stay as they are and only the outputs are judged.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Sequence

from tactica.compiler.pins import with_callers

_MOST_TRIMS = 16
"""The builds that may go into making a cure smaller."""


def find_cure(nodes: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> tuple[str, list[str]]:
    """The first node that must not be narrow, and few nodes that it is enough to pin.

    `passes` says whether the outputs hold with some nodes pinned. They do with all of them, and not with none.
    """
    count = len(nodes)
    start = bisect.bisect_left(range(count), True, 1, key=lambda at: not passes(nodes[at:])) - 1
    end = bisect.bisect_left(range(count), True, start + 1, key=lambda at: passes(nodes[start:at]))
    # Two causes that lie apart leave sound nodes between them.
    kept, spans = list(nodes[start:end]), [nodes[start + 1 : end - 1]]
    for _ in range(_MOST_TRIMS):
        if not (spans := sorted(filter(None, spans), key=len)):
            break
        span = spans.pop()
        if passes(fewer := [node for node in kept if node not in span]):
            kept = fewer
        elif len(span) > 1:
            spans += [span[: len(span) // 2], span[len(span) // 2 :]]
    return nodes[start], kept


def by_scope(chosen: Sequence[str], nodes: Collection[str]) -> list[str]:
    """The same pins in fewer words: a scope, such as /head, stands for its nodes where all of them are chosen."""
    spoiled = {scope for node in set(nodes).difference(chosen) for scope in with_callers(node)}
    scopes = {node: [node, *(scope for scope in with_callers(node) if scope not in spoiled)][-1] for node in chosen}
    shared = list(scopes.values())
    return list(dict.fromkeys(scope if shared.count(scope) > 1 else node for node, scope in scopes.items()))
