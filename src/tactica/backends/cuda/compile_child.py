"""Compiles one kernel to a cubin. As a program, it is the child that does so for `compiler`."""

from __future__ import annotations

import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

from tactica.backends import c_operations
from tactica.backends.tactics import Compiled, Source
from tactica.backends.worker import serve

from . import nvrtc, ptxas
from .target import Target

_MESSAGE_LENGTH = 600


@functools.cache
def prelude() -> str:
    before, after = (Path(__file__).with_name(f"{name}.cuh").read_text() for name in ("prelude", "eight_bits"))
    return before + c_operations.PRELUDE + after


def with_nvrtc(source: Source, target: Target) -> Compiled:
    compiler = nvrtc.choose(target.capability)
    architecture = "sm_90a" if target.capability == 90 and compiler.version >= (12, 0) else target.name
    kind = architecture.replace("sm", "compute") if target.as_ptx else architecture
    options = [f"--gpu-architecture={kind}", "--std=c++17", "--disable-warnings"]
    if compiler.version >= (12, 9):
        options.append("--no-cache")  # Its own cache would start the driver in every process.
    compiled = compiler.compile(prelude() + source.text, options, target.as_ptx)
    return Compiled(error=compiled.error[:_MESSAGE_LENGTH]) if compiled.error else compiled


def with_triton(source: Source, target: Target) -> Compiled:
    """`source.options` are the signature, the warps and the stages."""
    import triton

    signature, warps, stages = source.options
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{source.name}.py")  # Triton reads a kernel's text back from its file.
        path.write_text(source.text)
        described = importlib.util.spec_from_file_location(source.name, path)
        assert described and described.loader
        module = importlib.util.module_from_spec(described)
        described.loader.exec_module(module)
        aligned = {(at,): [["tt.divisibility", 16]] for at, (_, kind) in enumerate(signature) if kind[0] == "*"}
        tree = triton.compiler.ASTSource(getattr(module, source.name), dict(signature), {}, aligned)
        kernel, blob = ptxas.compile_triton(tree, target, num_warps=warps, num_stages=stages)
    if kernel.metadata.shared > target.shared_bytes:
        return Compiled(error=f"it needs {kernel.metadata.shared} bytes of shared memory, of {target.shared_bytes}")
    return Compiled(blob, shared=kernel.metadata.shared, threads=32 * kernel.metadata.num_warps)


def compile_one(source: Source, target: Target) -> Compiled:
    try:
        return (with_triton if source.language == "triton" else with_nvrtc)(source, target)
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return Compiled(error=f"{type(error).__name__}: {str(error).strip()[-_MESSAGE_LENGTH:]}")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    serve(lambda request: compile_one(*request))
