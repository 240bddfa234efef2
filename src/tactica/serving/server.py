"""One server, from its socket and its Ray to its last answer."""

from __future__ import annotations

import contextlib
import ipaddress
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tactica import EngineFileError, Error
from tactica.errors import log, os_errors

from .ray_session import joined_ray, local_ray, require
from .settings import Settings

_KEEP_ALIVE_SECONDS = 600


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port.") from None
    # Connections inherit this. Without it, a response's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(backend: Any, settings: Settings) -> Any:
    import uvicorn

    from .front import application

    app = application(backend, settings)
    options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    return uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=_KEEP_ALIVE_SECONDS, **options))


def serve(path: Path, settings: Settings, announce: Callable[[str], object]) -> None:
    """Serve until SIGINT or SIGTERM, finish the requests in hand, and stop what was started."""
    require("ray", "starlette", "uvicorn", "prometheus_client")
    with os_errors(f"cannot read the engine {str(path)!r}", EngineFileError):
        engine = path.read_bytes()
    quiet = {"log_to_driver": False}
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port))
        stack.enter_context(local_ray(**quiet) if settings.address is None else joined_ray(settings.address, **quiet))
        for stop in (signal.SIGINT, signal.SIGTERM):  # After Ray, which sets a handler of its own.
            signal.signal(stop, signal.default_int_handler)
        from .deployment import deployed

        replicas = stack.enter_context(deployed(engine, settings))
        del engine
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("The server has no authentication: whoever can reach %s, port %d, can use it.", host, port)
        count = f"{settings.replicas} replica{'s' * (settings.replicas > 1)} on {replicas.device.partition(':')[0]}"
        batches = f"batches of up to {replicas.max_rows}" if replicas.max_rows else "no batching"
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        announce(f"Serving {settings.name} at {url} ({count}, {batches}). Ctrl-C stops it.")
        http_server(replicas, settings).run([listener])
