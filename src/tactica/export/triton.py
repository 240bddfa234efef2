"""Builds an export as a native backend of Triton Inference Server, and adds it to a model repository."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from tactica.compiler.batching import analyze_rows
from tactica.compiler.refit import recipe_of
from tactica.errors import Error, log
from tactica.ir.interface import TensorSpec
from tactica.runtime import files
from tactica.runtime.cpu import thread_count
from tactica.serving.batching import ROWS_WITHOUT_PROFILE, has_batch_axis, row_range
from tactica.serving.tensors import DATATYPES
from tactica.serving.triton_repository import new_model

from .c_source import text
from .project import Export

_BATCH_WAIT_MICROSECONDS = 1000
_LOG_TAIL = 2000


def _max_rows(export: Export) -> int:
    """The most rows of a batch, or 0 where requests cannot be joined."""
    made, profiles = export.generated, export.options.profiles
    names = [spec.name for spec in made.inputs]
    if not any(map(has_batch_axis, made.inputs)):
        return 0
    most = max(row_range(profile, names)[1] or ROWS_WITHOUT_PROFILE for profile in profiles)
    if fixed := [spec.name for spec in (*made.inputs, *made.outputs) if not has_batch_axis(spec)]:
        reason: str | None = f"{fixed[0]!r} has no dynamic first axis"
    else:
        rows = analyze_rows(recipe_of(export.contents), profiles, names)
        unbatched = (f"the first axis of {name!r} is not the batch" for name in sorted(rows.unbatched_outputs))
        reason = rows.dependence or next(unbatched, None)
    if reason:
        log.warning("Requests are not joined, and run one by one: %s.", reason)
    return 0 if reason or most < 2 else most


def _tensor(role: str, spec: TensorSpec, is_batched: bool) -> str:
    if spec.shape is None:
        raise Error(f"the rank of {role} {spec.name!r} differs among the profiles, and Triton needs one.")
    if spec.dtype.numpy not in DATATYPES:
        raise Error(f"{role} {spec.name!r} is {spec.dtype}, which Triton lacks. Cast it in the model.")
    dims = [size or -1 for size in spec.shape[is_batched:]] or [1]  # Triton has no scalars, and no dims of size 0.
    return f"{role} {{ name: {text(spec.name)} data_type: TYPE_{DATATYPES[spec.dtype.numpy]} dims: {dims} }}"


def _config(export: Export, rows: int) -> str:
    lines = [
        f"backend: {text(export.library)}",
        f"max_batch_size: {rows}",
        *(_tensor("input", spec, rows > 0) for spec in export.generated.inputs),
        *(_tensor("output", spec, rows > 0) for spec in export.generated.outputs),
        f"instance_group {{ count: 1 kind: {'KIND_CPU' if export.target == 'cpu' else 'KIND_GPU'} }}",
        *[f"dynamic_batching {{ max_queue_delay_microseconds: {_BATCH_WAIT_MICROSECONDS} }}"] * (rows > 0),
    ]
    return "\n".join(lines) + "\n"


def _cmake(*arguments: object) -> None:
    if (program := shutil.which("cmake")) is None:
        raise Error("a Triton backend is compiled, which needs CMake. Install it, as with `pip install cmake`.")
    ended = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise Error(f"CMake could not build the Triton backend:\n{(ended.stderr or ended.stdout)[-_LOG_TAIL:]}")


def add_to_repository(export: Export, repository: Path) -> Path:
    """Adds the model whole or not at all, and gives its folder."""
    library, folder = export.library, repository / export.name
    if export.options.state:
        raise Error("an engine with state cannot be served, since requests would share it. Build it without.")
    config = _config(export, rows := _max_rows(export))
    with new_model(repository, export.name) as draft:
        project, build, version = draft.with_name("project"), draft.with_name("build"), draft / "1"
        export.write(project, {"triton.c": f"#define TACTICA_BATCHED {int(rows > 0)}\n"})
        _cmake("-S", project, "-B", build)
        _cmake("--build", build, "--target", library, "--parallel", thread_count())
        (draft / "config.pbtxt").write_text(config)
        (project / f"{library}.weights").rename(version / f"{library}.weights")
        code = (build / f"lib{library}.so").read_bytes()
        files.write_file(version / f"libtriton_{library}.so", code, export.sources)
    return folder
