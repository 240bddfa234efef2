"""Writes a model repository for Triton Inference Server's Python backend."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tactica
from tactica import Engine, Error
from tactica.errors import os_errors

from .batching import BatchRunner, has_batch_axis
from .settings import Settings
from .tensors import Slot, signature_of

ENGINE_FILE = "model.engine"
_MODEL_PY = f'''from pathlib import Path

from tactica.serving import TritonModel


class TritonPythonModel(TritonModel):
    """Runs the engine beside this file. Triton's Python needs tactica, and NumPy below 2 for Triton 2.51."""

    engine_path = Path(__file__).with_name("{ENGINE_FILE}")
'''


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode()) + '"'


def _tensor(role: str, slot: Slot, batch: bool) -> str:
    if slot.shape is None:
        raise Error(f"the rank of {role} {slot.name!r} is unknown, and Triton needs it. Use `tactica serve` alone.")
    if slot.datatype == "BF16":
        raise Error(f"{role} {slot.name!r} is bfloat16, which Triton's Python backend lacks. Cast it in the model.")
    # Triton has no scalars, and no dims of size 0.
    dims = [size or -1 for size in slot.shape[batch:]] or [1]
    datatype = "STRING" if slot.datatype == "BYTES" else slot.datatype
    return f"{role} {{ name: {_quoted(slot.name)} data_type: TYPE_{datatype} dims: {dims} }}"


def config(engine: Engine, settings: Settings) -> str:
    signature, rows = signature_of(engine), 0
    if settings.batch:
        rows = BatchRunner(engine, settings.max_batch).max_rows
        if fixed := [spec for spec in engine.inputs if not has_batch_axis(spec)]:
            raise Error(
                f"Triton batches every input, but {fixed[0].name!r} is {fixed[0].dims}, with no dynamic first axis. "
                "Leave out --batch."
            )
    kind = {"auto": "KIND_AUTO", "cpu": "KIND_CPU", "cuda": "KIND_GPU"}[settings.device]
    lines = [
        f"name: {_quoted(settings.name)}",
        'backend: "python"',
        f"max_batch_size: {rows}",
        *(_tensor("input", slot, settings.batch) for slot in signature.inputs),
        *(_tensor("output", slot, settings.batch) for slot in signature.outputs),
        f"instance_group {{ count: {settings.replicas} kind: {kind} }}",
    ]
    if settings.batch:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {round(settings.batch_wait_ms * 1000)} }}")
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def new_model(repository: Path, name: str) -> Iterator[Path]:
    """A folder to fill, which then joins the repository under that name, whole or not at all."""
    if (folder := repository / name).exists():
        raise Error(f"{str(folder)!r} already exists. Remove it, or choose another --name.")
    with os_errors(f"cannot write {str(folder)!r}"):
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=repository) as hidden:  # Triton passes over hidden folders.
            (draft := Path(hidden, "model").absolute()).joinpath("1").mkdir(parents=True)
            yield draft
            draft.rename(folder)


def write(path: Path, repository: Path, settings: Settings) -> Path:
    """Add the model to a repository, and give its folder."""
    text = config(tactica.load(path, "cpu" if settings.device == "cpu" else "auto"), settings)
    with new_model(repository := repository.expanduser(), settings.name) as draft:
        (draft / "config.pbtxt").write_text(text)
        (draft / "1" / "model.py").write_text(_MODEL_PY)
        shutil.copy(path, draft / "1" / ENGINE_FILE)
    return repository / settings.name
