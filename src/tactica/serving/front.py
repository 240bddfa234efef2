"""The HTTP side of the server: routes, limits and metrics."""

from __future__ import annotations

import asyncio
import json
import time
import zlib
from typing import Any, Protocol

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import tactica
from tactica.errors import log

from . import protocol
from .batching import Result
from .budget import Budget, TooLarge
from .settings import Settings
from .tensors import Signature, Tensors

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_SMALL_BYTES = 1 << 16
"""Up to here, coding a body takes less time than handing it to a thread."""


class Unavailable(tactica.Error):
    """No replica gave an answer, through no fault of the request."""


class Backend(Protocol):
    signature: Signature

    async def infer(self, inputs: Tensors, outputs: list[str]) -> Result: ...

    def is_ready(self) -> bool: ...


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    detail = error.detail
    if detail in ("Not Found", "Method Not Allowed"):
        detail = f"this server has no {request.method} {request.url.path}."
    return _json({"error": detail}, error.status_code, error.headers)


class _Metrics:
    def __init__(self, model: str) -> None:
        self.registry = registry = prometheus.CollectorRegistry()

        def metric(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            made = kind(f"tactica_{name}", meaning, ["model", *labels], registry=registry, **options)
            return made if labels else made.labels(model)

        self.requests = metric(prometheus.Counter, "requests", "Inference requests answered")
        self.errors = metric(prometheus.Counter, "errors", "Inference requests that failed, by HTTP status", "code")
        self.queued = metric(prometheus.Gauge, "queued_requests", "Requests accepted and not yet answered")
        self.seconds = metric(prometheus.Histogram, "request_seconds", "Latency of answers with 200", buckets=_SECONDS)
        sizes = [2**power for power in range(9)]
        self.shared = metric(prometheus.Histogram, "batch_requests", "Requests in each request's run", buckets=sizes)
        for code in (400, 413, 500, 503):  # A rate needs the zero before the first error.
            self.errors.labels(model, code)


class _Front:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._name, self._backend, self._settings = settings.name, backend, settings
        self._budget = Budget.of(backend.signature, int(settings.max_request_mib * 2**20))
        self._metrics, self._queued = _Metrics(settings.name), 0
        self._metrics.queued.set_function(lambda: self._queued)

    async def server_metadata(self, request: Request) -> Response:
        return _json({"name": "tactica", "version": tactica.__version__, "extensions": ["binary_tensor_data"]})

    async def live(self, request: Request) -> Response:
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        self._check_model(request)
        ready = await asyncio.to_thread(self._backend.is_ready)
        return _json({"ready": ready}, 200 if ready else 400)  # The protocol asks for a 4xx.

    async def model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        return _json(protocol.metadata(self._name, self._backend.signature))

    async def metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._metrics.registry), media_type="text/plain; version=0.0.4")

    async def infer(self, request: Request) -> Response:
        began, metrics = time.perf_counter(), self._metrics
        try:
            response = await self._admitted(request)
        except HTTPException as error:
            metrics.errors.labels(self._name, error.status_code).inc()
            raise
        finally:
            metrics.requests.inc()
        metrics.seconds.observe(time.perf_counter() - began)
        return response

    def _check_model(self, request: Request) -> None:
        name, version = request.path_params.get("name"), request.path_params.get("version")
        if name not in (None, self._name):
            raise HTTPException(404, f"there is no model {name!r} here. This server has {self._name!r}.")
        if version not in (None, protocol.VERSION):
            raise HTTPException(404, f"{self._name!r} has no version {version!r}, only {protocol.VERSION!r}.")

    async def _admitted(self, request: Request) -> Response:
        self._check_model(request)
        places, seconds = self._settings.max_queue, self._settings.timeout
        # A place is taken before the body is read, so that the two limits bound the memory together.
        if self._queued >= places:
            message = f"the queue is full, with {places} requests. Try again, or serve with a larger --max-queue."
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._queued += 1
        try:
            return await asyncio.wait_for(self._answer(request), seconds)
        except HTTPException:
            raise
        except asyncio.TimeoutError:
            message = f"there was no answer in {seconds:g} s. Try again, or serve with a longer --timeout."
            raise HTTPException(504, message) from None
        except ClientDisconnect:
            raise HTTPException(400, "the client left before it had sent the request.") from None
        except TooLarge as error:
            raise HTTPException(413, str(error)) from None
        except tactica.ShapeError as error:
            raise HTTPException(400, str(error)) from None
        except Unavailable as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        except Exception as error:
            log.exception("A request failed.")
            raise HTTPException(500, f"the server failed with {type(error).__name__}. Its log has more.") from None
        finally:
            self._queued -= 1

    async def _answer(self, request: Request) -> Response:
        body = await self._body(request)
        reading = (body, request.headers.get(protocol.JSON_LENGTH), self._backend.signature, self._budget)
        asked = await _sized_call(len(body), protocol.read_request, *reading)
        result = await self._backend.infer(asked.inputs, list(asked.outputs))
        if result.error is not None:
            raise HTTPException(400 if result.is_callers_fault else 500, result.error)
        self._metrics.shared.observe(result.shared_by)
        size = sum(output.nbytes for output in result.outputs.values())
        content, headers = await _sized_call(size, protocol.write_response, self._name, asked, result.outputs)
        return Response(content, headers=headers)

    async def _body(self, request: Request) -> bytes:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(400, f"the Content-Encoding is {encoding!r}. Use gzip, deflate or none.")
        self._budget.check_bytes(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        async for chunk in request.stream():
            size += len(chunk)
            self._budget.check_bytes(size)
            chunks.append(chunk)
        body = b"".join(chunks)
        return body if encoding == "identity" else await asyncio.to_thread(self._inflated, body, encoding)

    def _inflated(self, packed: bytes, encoding: str) -> bytes:
        inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
        try:
            body = inflater.decompress(packed, self._budget.nbytes + 1)
        except zlib.error as error:
            raise HTTPException(400, f"the body is not {encoding}, as its Content-Encoding says: {error}.") from None
        self._budget.check_bytes(len(body))
        if not inflater.eof or inflater.unused_data:
            raise HTTPException(400, f"the body is not one whole {encoding} stream.")
        return body


async def _sized_call(size: int, function: Any, *arguments: Any) -> Any:
    return function(*arguments) if size <= _SMALL_BYTES else await asyncio.to_thread(function, *arguments)


def application(backend: Backend, settings: Settings) -> Starlette:
    front = _Front(backend, settings)
    routes = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{model}/infer", front.infer, methods=["POST"]),
            Route(f"{model}/ready", front.ready),
            Route(model, front.model_metadata),
        ]
    routes += [
        Route("/v2", front.server_metadata),
        Route("/v2/health/live", front.live),
        Route("/v2/health/ready", front.ready),
        Route("/metrics", front.metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
