"""The thread on which a replica runs its engine, and the time limit of a run."""

from __future__ import annotations

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
GRACE_SECONDS = 1.0


class _Interrupt(BaseException):
    """Like KeyboardInterrupt, it passes the handlers of ordinary errors."""


class Worker:
    """Runs one call at a time, and lets none hold up the others for more than `seconds`.

    A late call is interrupted as by Ctrl-C, which ends a Loop or a host step. A kernel cannot be interrupted, so if
    the call still goes on after a grace, `give_up` is called, which should end the process.
    """

    def __init__(self, seconds: float, give_up: Callable[[], object]) -> None:
        self._seconds, self._give_up = seconds, give_up
        self._thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()  # Held directly: an interrupt inside Condition.__enter__ would leave it locked.
        self._changed = threading.Condition(self._lock)
        self._running: tuple[int, float] | None = None
        """The thread that is in a call, and the call's deadline."""
        threading.Thread(target=self._watch, name="tactica-watchdog", daemon=True).start()

    async def run(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """None if it was interrupted. A call that is cancelled before its turn never starts."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._timed, function, arguments)

    def _timed(self, function: Callable[..., _T], arguments: tuple[Any, ...]) -> _T | None:
        try:
            try:
                with self._lock:
                    self._running = threading.get_ident(), time.monotonic() + self._seconds
                    self._changed.notify()
                return function(*arguments)
            finally:
                self._finish()
        except _Interrupt:
            self._finish()  # The interrupt may have cut the first one short.
            return None

    def _finish(self) -> None:
        with self._lock:
            self._running = None
            self._changed.notify()

    def _watch(self) -> None:
        with self._lock:
            while True:
                self._changed.wait_for(lambda: self._running)
                call = self._running
                assert call is not None

                def has_ended(call: object = call) -> bool:
                    return self._running is not call

                thread, deadline = call
                if self._changed.wait_for(has_ended, min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
                    continue
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupt))
                if not self._changed.wait_for(has_ended, GRACE_SECONDS):
                    self._give_up()
                    self._changed.wait_for(has_ended)
