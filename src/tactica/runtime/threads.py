"""Shares work among the host's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_T = TypeVar("_T")
PREFIX = "tactica"
"""Begins the name of each thread that this package starts."""


def despite_interrupts(work: Callable[[], None]) -> None:
    """Finish work that is safe to start again, and only then raise any Ctrl-C that came meanwhile."""
    interrupt = None
    while True:
        try:
            work()
            break
        except (KeyboardInterrupt, SystemExit) as caught:
            interrupt = caught
    if interrupt:
        raise interrupt


def caller_has_threads() -> bool:
    """Whether the program that uses this package has a Python thread beside the present one."""
    present = threading.current_thread()
    return any(one is not present and not one.name.startswith(PREFIX) for one in threading.enumerate())


class Workers(Executor):
    """A `ThreadPoolExecutor` of daemon threads, which still serve once the main thread has returned."""

    def __init__(self, most: int = 0) -> None:
        self._most, self._size = most, 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._futures: list[Future[Any]] = []

    def submit(self, function: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> Future[_T]:
        future: Future[_T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except Exception as error:
                    future.set_exception(error)

        self._futures.append(future)
        if self._grow(min(len(self._futures), self._most)):
            self._jobs.put(job)
        else:
            job()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        started = [future for future in self._futures if not (cancel_futures and future.cancel())]
        for _ in range(self._size):
            self._jobs.put(None)
        if wait:
            futures.wait(started)

    def _grow(self, size: int) -> int:
        """Gives how many of that many threads there are. Python starts none once it is shutting down."""
        if self._size < size:
            with contextlib.suppress(RuntimeError):
                while self._size < size:
                    threading.Thread(target=self._serve, name=PREFIX, daemon=True).start()
                    self._size += 1
        return min(self._size, size)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()


class ThreadPool(Workers):
    """The threads that share compiled kernels. Its C side is backends/cpu/thread_pool.h, which every library holds."""

    def __init__(self) -> None:
        super().__init__()
        self._state = (ctypes.c_int64 * 64)()

    def run(self, library: ctypes.CDLL, threads: int, *job: Any) -> None:
        """One C call, so that Ctrl-C is raised only once no thread is writing."""
        awake = self._state[0]
        if awake < threads - 1:
            for _ in range(self._grow(threads - 1) - awake - self._jobs.qsize()):
                self._jobs.put(functools.partial(library.pool_help, self._state))
        library.pool_run(self._state, *job)


@functools.cache
def pool_of(process: int) -> ThreadPool:
    """By process, since a forked child has none of its parent's threads."""
    return ThreadPool()
