"""Puts replicas of an engine on Ray Serve, and sends requests to them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from tactica import DeviceError, Error
from tactica.errors import log

from .batching import Result
from .front import Unavailable
from .replica import FAILURE_MARK, Replica
from .settings import Settings
from .tensors import Tensors

_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_UNBATCHED_IN_FLIGHT = 4
"""Enough to keep a replica busy. The rest wait in the server, for whichever replica is free first."""


def _status(application: str) -> Any:
    return serve.status().applications.get(application)


class Replicas:
    def __init__(self, application: str, handle: Any, settings: Settings) -> None:
        self._application, self._infer = application, handle.options(method_name="infer")
        self.signature, self.device, self.max_rows, notes = handle.describe.remote().result()
        _repeat(notes)
        # Requests wait here and not in Serve's router, which sleeps between tries while replicas run dry.
        self._room = asyncio.Semaphore(
            settings.max_queue if self.max_rows else settings.replicas * _UNBATCHED_IN_FLIGHT
        )

    async def infer(self, inputs: Tensors, outputs: list[str]) -> Result:
        async with self._room:
            return await self._send(inputs, outputs)

    async def _send(self, inputs: Tensors, outputs: list[str]) -> Result:
        response = self._infer.remote(inputs, outputs)
        try:
            result, notes = await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except (ray.exceptions.RayError, RayServeException) as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            # It is not sent again: a request that brought down one replica would go on to the others.
            raise Unavailable(f"the replica for this request is gone ({type(error).__name__}). Try again.") from None
        _repeat(notes)
        return result

    def is_ready(self) -> bool:
        try:
            status = _status(self._application)
        except (ray.exceptions.RayError, RayServeException):
            return False
        return status is not None and any(one.replica_states.get("RUNNING") for one in status.deployments.values())


def _repeat(notes: list[str]) -> None:
    for note in notes:
        log.warning("%s", note)


def placement(settings: Settings, resources: dict[str, float]) -> tuple[str, dict[str, float]]:
    """The device that each replica opens, and what it asks of a Ray that has these resources."""
    is_local, gpus, cores = settings.address is None, resources.get("GPU", 0), resources.get("CPU", 1)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    share = cores / settings.replicas
    wanted = {
        "num_cpus": settings.cpus_per_replica or ((int(share) or int(share * 100) / 100) if is_local else 1),
        "num_gpus": settings.gpus_per_replica if on_gpu else 0,
    }
    for kind, has, each in (("GPU", gpus, wanted["num_gpus"]), ("CPU", cores, wanted["num_cpus"])):
        # A share cannot span two GPUs.
        room = has * int(1 / each + 1e-6) if kind == "GPU" and each else has / each + 1e-6 if each else None
        if room is None or settings.replicas <= room:
            continue
        needs = f"{settings.replicas} x {each:g} {kind}s"
        remedy = f"Lower --replicas or --{kind.lower()}s-per-replica" if has else "Use --device cpu"
        if is_local:
            raise DeviceError(f"the replicas need {needs}, but this machine has {has:g}. {remedy}.")
        log.warning("The replicas need %s and the cluster has %g, so they wait for it to grow.", needs, has)
    if settings.device == "auto" and not on_gpu and not is_local:
        log.warning("The cluster has no GPU now, so the replicas use the CPU. With --device cuda they wait for one.")
    return settings.device if on_gpu else "cpu", wanted


def _wait_until_running(application: str) -> None:
    said = ""
    while (status := _status(application)) is None or status.status != "RUNNING":
        if status is None:
            raise Error(f"the Serve application {application!r} was deleted as it started.")
        message = " ".join(one.message for one in status.deployments.values()).strip()
        if status.status == "DEPLOY_FAILED":
            _, marked, cause = message.rpartition(FAILURE_MARK)
            remedy = "Every node needs tactica with its `serve` extra. Ray says"
            raise Error(cause if marked else f"the replicas did not start. {remedy}: {message or status.message}")
        if message != said and "Traceback" not in message and message:
            log.warning("Waiting for the replicas. Ray says: %s", said := message)
        time.sleep(0.2)


@contextlib.contextmanager
def deployed(engine: bytes, settings: Settings) -> Iterator[Replicas]:
    """Replicas on the Ray that this process has joined. Other applications there are left as they are."""
    device, resources = placement(settings, ray.cluster_resources())
    # The object store takes the engine to each node. It is held here for the replicas that replace lost ones.
    stored = ray.put(engine)
    deployment = serve.deployment(
        Replica,
        num_replicas=settings.replicas,
        ray_actor_options=resources,
        max_ongoing_requests=settings.max_queue,
        max_constructor_retry_count=2,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET,
    )
    # Two servers with one name must not take over each other's replicas.
    application = f"tactica-{settings.name}-{uuid.uuid4().hex[:8]}"
    is_first = not _serve_is_running()
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        if is_first:
            # Serve's own proxy has one host and port for the whole cluster, and no limit on a request's size.
            serve.start(proxy_location="Disabled")
        target = serve.RunTarget(deployment.bind([stored], settings, device), application, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(application)
        yield Replicas(application, handle, settings)
    finally:
        if settings.address is not None:  # A local Ray is about to stop as a whole.
            serve.delete(application)
            if is_first and not serve.status().applications:
                serve.shutdown()


def _serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))
