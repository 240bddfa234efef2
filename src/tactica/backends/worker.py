"""A Python child process that answers requests, and may crash or hang without harm to its parent.

It is started with `python -m`, since `multiprocessing` would run the user's own script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tactica.runtime.threads import PREFIX

_GONE = object()
_EXIT_SECONDS = 5
_PYTHONS_OWN_STATUSES = (0, 1, 2)
"""Any other is a crash: a signal's number negated, or on Windows an exception's code, or 3 for `abort`."""


class WorkerLost(Exception):
    """The child crashed, took too long or could not start. The message is a clause that says which."""


class WorkerExited(WorkerLost):
    """The child ended of its own accord, as Python does where it cannot import what it needs."""


def _ending(status: int | None) -> str | None:
    if status is None:
        return "it stopped answering"
    return signal.strsignal(-status) if status < 0 else f"exit status {status:{'#x' if status > 255 else 'd'}}"


class Worker:
    def __init__(self, module: str) -> None:
        root = str(Path(__file__).parents[2])
        paths = [path for path in (root, *sys.path) if path and os.path.isdir(path)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", module],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment,
            )  # fmt: skip
        except (OSError, TypeError) as error:
            raise WorkerLost(f"its process could not start: {error}") from None
        threading.Thread(target=self._listen, name=f"{PREFIX}-worker", daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, contextlib.suppress(Exception):
            while True:
                self._answers.put(pickle.load(pipe))
        self._answers.put(_GONE)

    def _send(self, request: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # If it has died, the listener says so.
            self._process.stdin.write(request)
            self._process.stdin.flush()

    def ask(self, request: Any, seconds: float) -> Any:
        # A pipe holds as little as 4 KB, so writing to a child that hangs would outlast any time limit.
        threading.Thread(target=self._send, args=[pickle.dumps(request)], daemon=True).start()
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            self.close()
            raise WorkerLost(f"it hung: no answer in {seconds:g} s") from None
        if answer is _GONE:
            raise self._loss()
        return answer

    def _loss(self) -> WorkerLost:
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_EXIT_SECONDS)
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        self.close()
        kind = WorkerExited if status in _PYTHONS_OWN_STATUSES else WorkerLost
        return kind(f"it crashed its process ({_ending(status)})" + (f": {last}" if last else ""))

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        for file in (self._process.stdin, self._log):
            with contextlib.suppress(OSError):
                if file:
                    file.close()


def serve(answer: Callable[[Any], Any]) -> None:
    """The child's side. It ends with its parent, even in the middle of a request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    # On Windows, a library looks at the standard input as it loads, and would wait there behind the thread that reads.
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError), pipe:
            while True:
                requests.put(pickle.load(pipe))
        os._exit(0)

    threading.Thread(target=listen, name=f"{PREFIX}-worker", daemon=True).start()
    while True:
        pickle.dump(answer(requests.get()), replies)
        replies.flush()
