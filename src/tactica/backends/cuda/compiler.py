"""Compiles kernels on every core, each once."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed

from tactica.backends import code_cache
from tactica.backends.tactics import Compiled, Source
from tactica.backends.worker import Worker, WorkerExited, WorkerLost
from tactica.runtime.cpu import thread_count
from tactica.runtime.threads import Workers

from . import compile_child, toolkit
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

    def _key(self, source: Source) -> object:
        tool = (
            toolkit.version("triton")
            if source.language == "triton"
            else (toolkit.nvrtc_version(), compile_child.prelude())
        )
        return source.name, self._target.name, self._target.as_ptx, tool

    def _in_child(self, source: Source) -> Compiled:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            try:
                worker = self._start()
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

    def _start(self) -> Worker:
        worker = Worker(compile_child.__name__)
        self._started.append(worker)
        return worker

    def _here(self, source: Source) -> Compiled:
        return compile_child.compile_one(source, self._target)

    def compile(self, sources: Sequence[Source], advance: Callable[[], None]) -> list[Compiled]:
        done = {source: found for source in sources if (found := code_cache.find(self._key(source)))}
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
                code_cache.keep(self._key(futures[future]), future.result())
                advance()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [done[source] for source in sources]

    def close(self) -> None:
        while self._started:
            self._started.pop().close()
        self._idle = queue.SimpleQueue()
