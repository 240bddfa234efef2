"""Lets a kernel run beside the one before it, in one stream, by programmatic dependent launch.

It starts once every block of that kernel has waited, so all earlier kernels are done and it need not wait itself. One
thread waits at its end instead, so that whoever waits for this kernel has waited for both.
"""

from __future__ import annotations

import re

from tactica.backends.tactics import Source

_HEAD = re.compile(r'extern "C" __global__[^{]*\{')


def waits_before_next_starts(source: Source) -> bool:
    return "let_next_start_early" not in source.template


def waiting_last(source: Source) -> Source | None:
    """The same kernel, with its wait moved to its end. None for a language in which that cannot be done."""
    if source.language != "cuda":
        return None
    text = _HEAD.sub(r"\g<0>\n  const WaitAtExit wait_at_exit;", source.template)
    return Source("cuda", source.label, text.replace("wait_for_previous()", "see_earlier_writes()"), source.options)
