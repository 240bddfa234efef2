"""`tactica serve`."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from tactica.cli import output
from tactica.cli.declaring import argument, option, switch
from tactica.errors import UsageError
from tactica.runtime import engine_file
from tactica.serving import server
from tactica.serving.settings import Settings
from tactica.serving.triton_repository import write

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_TRITON_HAS = ("name", "device", "replicas", "batch", "max_batch", "batch_wait_ms")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _check(settings: Settings, for_triton: bool) -> None:
    if not _NAME.fullmatch(settings.name):
        raise UsageError(
            f"the model cannot be named {settings.name!r}. Give a --name of up to 128 letters, digits, '_', '.' and "
            "'-' that does not start with '.' or '-'."
        )
    if settings.device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"--device is auto, cpu or cuda, not {settings.device!r}. Each replica is given its GPU; "
            "CUDA_VISIBLE_DEVICES limits the choice."
        )
    if not settings.host:
        raise UsageError("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every interface.")
    for field in ("batch_wait_ms", "gpus_per_replica", "timeout"):
        if not math.isfinite(getattr(settings, field)):
            raise UsageError(f"{_flag(field)} must be a number, not {getattr(settings, field)}.")
    defaults = vars(Settings(settings.name))
    changed = [field for field, value in vars(settings).items() if value != defaults[field]]
    if not settings.batch and (idle := [field for field in changed if "batch" in field]):
        raise UsageError(f"{_flag(idle[0])} is for batching. Add --batch, or leave it out.")
    if for_triton and (idle := [field for field in changed if field not in _TRITON_HAS]):
        raise UsageError(f"{_flag(idle[0])} is for a server, and --triton-repository only writes files. Leave it out.")


def serve(
    context: typer.Context,
    path: Annotated[Path, argument("ENGINE", "A file that `tactica build` made.")],
    name: Annotated[str | None, option("TEXT", "The model's name in URLs.  [default: the file's]")] = None,
    host: Annotated[str, option("ADDRESS", "Where to listen. There is no authentication.")] = Settings.host,
    port: Annotated[int, option("N", "0 takes a free one.", min=0, max=65535)] = Settings.port,
    device: Annotated[str, option("NAME", "auto, cpu or cuda.")] = Settings.device,
    batch: Annotated[bool, switch("--batch", about="Join requests along their first axis.")] = False,
    max_batch: Annotated[int | None, option("ROWS", "[default: the profile's max]", min=2)] = None,
    batch_wait_ms: Annotated[
        float, option("MS", "How long a request waits for others.", min=0, max=60_000)
    ] = Settings.batch_wait_ms,
    replicas: Annotated[int, option("N", "Copies of the engine.", min=1)] = Settings.replicas,
    address: Annotated[str | None, option("HOST:PORT", "A Ray cluster to run them on, or auto.")] = None,
    gpus_per_replica: Annotated[
        float, option("SHARE", "Below 1, replicas share a GPU.", min=0.01, max=1)
    ] = Settings.gpus_per_replica,
    cpus_per_replica: Annotated[
        int | None, option("N", "[default: an equal share here, 1 on a cluster]", min=1)
    ] = None,
    max_request_mib: Annotated[int, option("N", "A larger request gets 413.", min=1)] = Settings.max_request_mib,
    max_queue: Annotated[int, option("N", "With this many in hand, a request gets 503.", min=1)] = Settings.max_queue,
    timeout: Annotated[float, option("SECONDS", "A slower request gets 504.", min=0.001)] = Settings.timeout,
    triton_repository: Annotated[
        Path | None, option("DIR", "Write the model there for Triton Inference Server, and exit.")
    ] = None,
) -> None:
    """Serve an engine over HTTP with the Open Inference Protocol."""
    given = {field.name: context.params[field.name] for field in dataclasses.fields(Settings)}
    settings = dataclasses.replace(Settings(**given), name=path.stem if name is None else name)
    _check(settings, triton_repository is not None)
    engine_file.read(path)  # A wrong file is refused by its name, and before Ray has taken its time to start.
    if triton_repository is None:
        server.serve(path, settings, output.say)
    else:
        output.say(f"Wrote {write(path, triton_repository, settings)}. Give {triton_repository} as --model-repository.")
