"""Compiles rendered tactics, each source once, and makes plan entries of them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from tactica.backends.tactics import Backend, Compiled, Implementation, Source
from tactica.plan.plan import Call
from tactica.report import Progress, counter


class Kernels:
    def __init__(self, backend: Backend, progress: Progress | None) -> None:
        self._backend, self._progress = backend, progress
        self._compiled: dict[Source, tuple[str, Compiled]] = {}
        self.blobs: dict[str, bytes] = {}

    def compile(self, tactics: Iterable[Implementation]) -> None:
        sources = dict.fromkeys(draft.source for tactic in tactics for draft in tactic.drafts)
        new = [source for source in sources if source is not None and source not in self._compiled]
        results = self._backend.compile(new, counter(self._progress, "Compiling kernels", len(new))) if new else []
        for source, compiled in zip(new, results, strict=True):
            key = hashlib.sha256(compiled.blob).hexdigest()[:24]
            self._compiled[source], self.blobs[key] = (key, compiled), compiled.blob

    def error(self, tactic: Implementation) -> str | None:
        errors = (self._compiled[draft.source][1].error for draft in tactic.drafts if draft.source)
        return next(filter(None, errors), None)

    def calls(self, tactic: Implementation) -> tuple[Call, ...]:
        calls = []
        for draft in tactic.drafts:
            if draft.source is None:
                calls.append(Call(draft.kind, None, draft.config))
            else:
                key, compiled = self._compiled[draft.source]
                calls.append(Call(draft.kind, key, {"name": draft.source.name, **draft.config, **compiled.config}))
        return tuple(calls)
