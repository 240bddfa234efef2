"""Has NVRTC and Triton give PTX where they would give a cubin, since the emulator runs no machine code."""

import hashlib
import os
import threading
import zlib

from .building import cache_folder


def as_cubin(ptx, toolkit):
    """With its toolkit's major version, so that the driver can refuse it as it would the real one."""
    return b"\x7fELF emulated, CUDA %d\n%s\0" % (toolkit, ptx.rstrip(b"\0"))


def adapt_nvrtc(module, machine):
    """What it compiles is kept on disk, since each test run starts with an empty cache of tactica's own."""
    compile_for_real = module.Nvrtc.compile

    def compile_to_ptx(nvrtc, text, options, as_ptx):
        if not machine.ptxas:
            options = [option.replace("=sm_", "=compute_") for option in options]
        path = cache_folder() / "ptx" / hashlib.sha256(repr((text, options, nvrtc.version)).encode()).hexdigest()[:32]
        if not path.exists():
            if (compiled := compile_for_real(nvrtc, text, options, True)).error:
                return compiled
            path.parent.mkdir(exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            partial.write_bytes(zlib.compress(compiled.blob))
            partial.replace(path)
        ptx = zlib.decompress(path.read_bytes())
        return module.Compiled(ptx if as_ptx else as_cubin(ptx, nvrtc.version[0]))

    module.Nvrtc.compile = compile_to_ptx


def adapt_triton(compiler, machine):
    assemble = compiler.CUDABackend.make_cubin

    def make_cubin(backend, ptx, *arguments):
        if machine.ptxas:
            assemble(backend, ptx, *arguments)
        return as_cubin(ptx.encode(), int(compiler.get_ptxas(backend.target.arch).version.partition(".")[0]))

    compiler.CUDABackend.make_cubin = make_cubin
