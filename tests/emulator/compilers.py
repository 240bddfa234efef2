"""Has NVRTC and Triton give PTX where they would give a cubin, since the emulator runs no machine code."""

import ctypes
import hashlib
import os
import threading
import zlib

from .building import cache_folder


def as_cubin(ptx, toolkit):
    """With its toolkit's major version, so that the driver can refuse it as it would the real one."""
    return b"\x7fELF emulated, CUDA %d\n%s\0" % (toolkit, ptx.rstrip(b"\0"))


def adapt_nvrtc(nvrtc, machine):
    """What it compiles is kept on disk, since each test run starts with an empty cache of tactica's own."""
    create, compile_program = nvrtc.nvrtcCreateProgram, nvrtc.nvrtcCompileProgram
    destroy, success = nvrtc.nvrtcDestroyProgram, nvrtc.nvrtcResult.NVRTC_SUCCESS
    sources, cubins = {}, {}

    def created(*arguments):
        status, program = create(*arguments)
        sources[int(program)] = arguments
        return status, program

    def compiled(program, count, options):
        if not any(b"=sm_" in option for option in options):
            return compile_program(program, count, options)
        options = options if machine.ptxas else [option.replace(b"=sm_", b"=compute_") for option in options]
        version = nvrtc.nvrtcVersion()[1:]
        key = hashlib.sha256(repr((sources[int(program)], options, version)).encode()).hexdigest()[:32]
        path = cache_folder() / "ptx" / key
        if not path.exists():
            if (outcome := compile_program(program, count, options))[0]:
                return outcome
            ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
            nvrtc.nvrtcGetPTX(program, ptx)
            path.parent.mkdir(exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            partial.write_bytes(zlib.compress(ptx))
            partial.replace(path)
        cubins[int(program)] = as_cubin(zlib.decompress(path.read_bytes()), version[0])
        return (success,)

    def get_cubin(program, room):
        ctypes.memmove(room, cubins[int(program)], len(room))
        return (success,)

    def destroyed(program):
        sources.pop(int(program), None)
        cubins.pop(int(program), None)
        return destroy(program)

    nvrtc.nvrtcCreateProgram, nvrtc.nvrtcCompileProgram, nvrtc.nvrtcDestroyProgram = created, compiled, destroyed
    nvrtc.nvrtcGetCUBINSize = lambda program: (success, len(cubins[int(program)]))
    nvrtc.nvrtcGetCUBIN = get_cubin


def adapt_triton(compiler, machine):
    assemble = compiler.CUDABackend.make_cubin

    def make_cubin(backend, ptx, *arguments):
        if machine.ptxas:
            assemble(backend, ptx, *arguments)
        return as_cubin(ptx.encode(), int(compiler.get_ptxas(backend.target.arch).version.partition(".")[0]))

    compiler.CUDABackend.make_cubin = make_cubin
