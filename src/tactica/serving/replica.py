"""The Ray Serve deployment that holds the engine."""

from __future__ import annotations

import logging.handlers
import os
import queue
from typing import Any

import ray
from ray import serve

import tactica
from tactica.errors import log

from .batching import BatchRunner, Result, Runner
from .ray_session import keep_replica_on_node_address
from .settings import Settings
from .tensors import Signature, Tensors, signature_of
from .worker import Worker

FAILURE_MARK = "[tactica could not start] "
"""Serve gives a constructor's error only inside the text of a traceback, where this marks the message."""


class Replica:
    def __init__(self, stored: list[Any], settings: Settings, device: str) -> None:
        """`stored` holds the reference to the engine's bytes, in a list so that Ray leaves it a reference."""
        keep_replica_on_node_address()
        self._warnings = queue.SimpleQueue[logging.LogRecord]()
        log.addHandler(handler := logging.handlers.QueueHandler(self._warnings))
        handler.setLevel(logging.WARNING)
        cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        os.environ.setdefault("TACTICA_THREADS", str(max(int(cores), 1)))
        try:
            engine = tactica.load(ray.get(stored[0]), device)
            self._signature = signature_of(engine)
            self._runner = BatchRunner(engine, settings.max_batch) if settings.batch else Runner(engine)
        except tactica.Error as error:
            raise RuntimeError(f"{FAILURE_MARK}{error}") from None
        self._idle_context = engine.context()
        self._max_rows = self._runner.max_rows if isinstance(self._runner, BatchRunner) and self._runner.joins else 0
        # Only the end of the process stops a kernel. Serve then starts another replica.
        self._worker = Worker(settings.timeout, give_up=lambda: os._exit(1))
        if self._max_rows:
            batched: Any = self._batched
            batched.set_max_batch_size(self._max_rows)
            batched.set_batch_wait_timeout_s(settings.batch_wait_ms / 1000)

    def _notes(self) -> list[str]:
        """The engine's warnings since the last reply, which takes them to the server's terminal."""
        return [self._warnings.get().message for _ in range(self._warnings.qsize())]

    async def describe(self) -> tuple[Signature, str, int, list[str]]:
        return self._signature, self._runner.engine.device, self._max_rows, self._notes()

    async def infer(self, inputs: Tensors, outputs: list[str]) -> tuple[Result, list[str]]:
        batched: Any = self._batched
        result = await batched(inputs) if self._max_rows else (await self._run([inputs]))[0]
        result.outputs = {name: result.outputs[name] for name in outputs if name in result.outputs}
        return result, self._notes()

    async def check_health(self) -> None:
        # After a fault on the GPU every call in the process fails, this one too, and Serve starts a new replica.
        self._idle_context.synchronize()

    @serve.batch
    async def _batched(self, requests: list[Tensors]) -> list[Result]:
        return await self._run(requests)

    async def _run(self, requests: list[Tensors]) -> list[Result]:
        results = await self._worker.run(self._runner.run, requests)
        return results or [Result(error="the run outlived --timeout, and was stopped.") for _ in requests]
