"""Compiles the sources of tactics, each once, and completes their launches."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from tactica.backends.tactics import Backend, Compiled, Implementation, PendingLaunch, Source
from tactica.ir.sizes import Size
from tactica.plan.launches import CudaKernel, Kernel, Launch
from tactica.report import Progress, counter


class NotCompiled(Exception):
    """A kernel that has no other to fall back on did not compile."""


class Kernels:
    def __init__(self, backend: Backend, progress: Progress | None) -> None:
        self._backend, self._progress = backend, progress
        self._compiled: dict[Source, tuple[str, Compiled]] = {}
        self.blobs: dict[str, bytes] = {}

    def compile(self, tactics: Iterable[Implementation]) -> None:
        sources = dict.fromkeys(one.source for tactic in tactics for one in tactic.launches)
        new = [source for source in sources if source is not None and source not in self._compiled]
        results = self._backend.compile(new, counter(self._progress, "Compiling kernels", len(new))) if new else []
        for source, compiled in zip(new, results, strict=True):
            key = hashlib.sha256(compiled.blob).hexdigest()[:24]
            self._compiled[source], self.blobs[key] = (key, compiled), compiled.blob

    def require(self, tactics: Collection[Implementation]) -> None:
        """Compile them, and raise NotCompiled unless all of them do."""
        self.compile(tactics)
        if error := next(filter(None, map(self.error, tactics)), None):
            raise NotCompiled(f"a kernel does not compile: {error}")

    def error(self, tactic: Implementation) -> str | None:
        errors = (self._compiled[one.source][1].error for one in tactic.launches if one.source)
        return next(filter(None, errors), None)

    def launches(self, tactic: Implementation) -> tuple[Launch[Size], ...]:
        return tuple(map(self._completed, tactic.launches))

    def _completed(self, pending: PendingLaunch) -> Launch[Size]:
        launch, source = pending.launch, pending.source
        if source is None:
            return launch
        assert isinstance(launch, Kernel)
        key, compiled = self._compiled[source]
        if isinstance(launch, CudaKernel) and compiled.shared is not None:
            launch = replace(launch, shared=compiled.shared, threads=compiled.threads or launch.threads)
        return replace(launch, name=source.name, code=key)
