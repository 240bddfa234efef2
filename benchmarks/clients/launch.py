"""`python -m tactica.trt`, after host memory has taken CUDA's place if the engines are to run on the CPU.

Clients allocate and copy through PyTorch, PyCUDA, cuda-python or libcudart. None of their own code is changed.
"""

import ctypes
import functools
import os
import sys
from types import SimpleNamespace

import numpy as np

from tactica.trt.__main__ import main

_memory: dict[int, np.ndarray] = {}


def _number(value: object) -> int:
    return int(getattr(value, "value", value) or 0)


def allocate(nbytes: object) -> int:
    block = np.zeros(_number(nbytes) + 1, np.uint8)
    _memory[block.ctypes.data] = block
    return block.ctypes.data


def free(address: object) -> None:
    _memory.pop(_number(address), None)


def copy(target: object, source: object, nbytes: object, *_: object) -> None:
    ctypes.memmove(_number(target), _number(source), _number(nbytes))


def nothing(*_: object) -> None:
    pass


def replace_torch() -> None:
    import torch

    def on_cpu(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            if "cuda" in str(keywords.get("device")):
                keywords["device"] = "cpu"
            moved = ("cpu" if isinstance(one, (str, torch.device)) and "cuda" in str(one) else one for one in arguments)
            return function(*moved, **keywords)

        return call

    for name in ("empty", "zeros", "ones", "rand", "randn", "tensor"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.to, torch.nn.Module.to = on_cpu(torch.Tensor.to), on_cpu(torch.nn.Module.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_: self
    torch.cuda.current_stream = lambda: SimpleNamespace(cuda_stream=0)


def replace_pycuda() -> None:
    driver = SimpleNamespace(
        mem_alloc=allocate,
        pagelocked_empty=np.empty,
        Stream=lambda: SimpleNamespace(handle=0, synchronize=nothing),
        memcpy_htod_async=lambda target, array, _: copy(target, array.ctypes.data, array.nbytes),
        memcpy_dtoh_async=lambda array, source, _: copy(array.ctypes.data, source, array.nbytes),
    )
    package = SimpleNamespace(driver=driver, autoinit=SimpleNamespace())
    sys.modules.update({"pycuda": package, "pycuda.driver": driver, "pycuda.autoinit": package.autoinit})


_RUNTIME = {
    **dict.fromkeys(("cudaMalloc", "cudaMallocHost"), allocate),
    **dict.fromkeys(("cudaFree", "cudaFreeHost"), free),
    **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), copy),
    **dict.fromkeys(("cudaStreamDestroy", "cudaStreamSynchronize"), nothing),
    "cudaStreamCreate": lambda: 0,
}


def replace_cuda_python() -> None:
    from cuda.bindings import runtime

    for name, function in _RUNTIME.items():
        setattr(runtime, name, lambda *given, function=function: (runtime.cudaError_t.cudaSuccess, function(*given)))


def replace_libcudart() -> None:
    from polygraphy.cuda import cuda

    def call(name: str, *given: object) -> int:
        if name in ("cudaMalloc", "cudaStreamCreate"):
            given[0]._obj.value = _RUNTIME[name](*given[1:])
        else:
            _RUNTIME[name](*given)
        return 0

    cuda.G_CUDA = object.__new__(cuda.Cuda)
    cuda.G_CUDA.handle = SimpleNamespace(**{name: functools.partial(call, name) for name in _RUNTIME})


REPLACEMENTS = {
    "torch": replace_torch,
    "pycuda": replace_pycuda,
    "cuda": replace_cuda_python,
    "polygraphy": replace_libcudart,
}

if __name__ == "__main__":
    for library in sys.argv.pop(1).split(","):
        if os.environ.get("TACTICA_TRT_DEVICE") == "cpu":
            REPLACEMENTS[library]()
    main()
