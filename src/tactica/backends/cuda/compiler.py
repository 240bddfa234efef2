"""Compiles kernels on every core, each once."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed

from tactica.backends import code_cache
from tactica.backends.tactics import Compiled, Source
from tactica.backends.worker import Worker, WorkerExited, WorkerLost
from tactica.runtime import discovery
from tactica.runtime.cpu import thread_count
from tactica.runtime.threads import Workers

from . import compile_child, nvrtc, ptxas, toolkit
from .target import Target

_MAX_IN_PROCESS = 24
"""NVRTC's threads hinder each other, so more kernels than this are worth starting processes for."""
_MAX_WORKERS = 32
_SECONDS = 180.0


class Compiler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._started: list[Worker] = []

    def _tools(self, language: str) -> object:
        """All that decides what a language compiles to."""
        if language == "cuda":
            return nvrtc.choose(self._target.capability).version, compile_child.prelude()
        assemblers = {name: one.version for name, one in ptxas.chosen().items()}
        return toolkit.version("triton"), assemblers, self._target.as_ptx and discovery.driver_version()

    def expect(self, count: int) -> None:
        with contextlib.suppress(WorkerLost):  # `_in_child` will meet that too.
            while count > _MAX_IN_PROCESS and len(self._started) < min(thread_count(), _MAX_WORKERS, count):
                self._started.append(worker := Worker(compile_child.__name__))
                self._idle.put(worker)

    def _in_child(self, source: Source) -> Compiled:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            try:
                self._started.append(worker := Worker(compile_child.__name__))
            except WorkerLost as lost:
                return self._here(source) if source.language == "cuda" else Compiled(error=str(lost))
        try:
            compiled: Compiled = worker.ask((source, self._target), _SECONDS)
        except WorkerLost as lost:
            if source.language == "cuda" and isinstance(lost, WorkerExited):
                return self._here(source)
            return Compiled(error=f"the compiler was lost: {lost}")
        self._idle.put(worker)
        return compiled

    def _here(self, source: Source) -> Compiled:
        return compile_child.compile_one(source, self._target)

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        tools = {language: self._tools(language) for language in {source.language for source in sources}}
        keys = {one: (one.name, self._target.name, self._target.as_ptx, tools[one.language]) for one in sources}
        done = {source: found for source in sources if (found := code_cache.find(keys[source]))}
        for _ in done:
            advance()
        # The slowest go first, so that no core is left with one of them at the end.
        missing = sorted(
            set(sources) - done.keys(), key=lambda source: (source.language != "triton", -len(source.template))
        )
        few = len(missing) <= _MAX_IN_PROCESS and not self._started
        pool = Workers(min(thread_count(), _MAX_WORKERS))
        try:
            futures = {
                pool.submit(self._here if few and source.language == "cuda" else self._in_child, source): source
                for source in missing
            }
            for future in as_completed(futures):
                done[futures[future]] = future.result()
                code_cache.keep(keys[futures[future]], future.result())
                advance()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [done[source] for source in sources]

    def close(self) -> None:
        while self._started:
            self._started.pop().close()
        self._idle = queue.SimpleQueue()
