"""Launches as tables, and the code that they call."""

from __future__ import annotations

from collections.abc import Mapping

from tactica.errors import ModelError
from tactica.ir.sizes import Size
from tactica.plan.launches import (
    Argument,
    BlasGemm,
    CKernel,
    CudaKernel,
    Divisor,
    Integer,
    Launch,
    Pointer,
    TmaDescriptor,
    View,
)

from .c_source import CSource, record, row, text
from .formulas import Formula
from .weights import WeightsFile


class Launches:
    def __init__(self, source: CSource, file: WeightsFile) -> None:
        self._source, self._file = source, file
        self.c_kernels: dict[str, str] = {}
        """The source of each, by name."""
        self._modules: dict[int, int] = {}
        self._functions: dict[tuple[str, str], tuple[int, str]] = {}

    def tables(self) -> dict[str, str]:
        """The fields of `tr_model` that list a GPU's code."""
        functions = self._source.array("tr_cuda_function", (entry for _, entry in self._functions.values()))
        return {"modules": self._source.array("int64_t", self._modules), "functions": functions}

    def launch(self, launch: Launch[Size], size: Formula, blobs: Mapping[str, bytes], node: str) -> str:
        if isinstance(launch, CKernel):
            return record(c=self._c_kernel(launch, size, blobs[launch.code]))
        if isinstance(launch, CudaKernel):
            return record(cuda=self._cuda_kernel(launch, size, blobs[launch.code]))
        if isinstance(launch, BlasGemm):
            a, b, c = (_view(view, size) for view in (launch.a, launch.b, launch.c))
            return record(gemm=self._source.pointer("tr_gemm", itemsize=launch.dtype.itemsize, a=a, b=b, c=c))
        raise ModelError(f"the engine cannot be exported: {node} needs a launch of the kind {launch.kind!r}.")

    def _c_kernel(self, kernel: CKernel[Size], size: Formula, code: bytes) -> str:
        if kernel.name not in self.c_kernels:
            self.c_kernels[kernel.name] = code.decode()
            self._source.definitions.append(f"tr_function {kernel.name};")
        return self._source.pointer(
            "tr_c_kernel",
            function=kernel.name,
            parameters=size.each(kernel.parameters),
            tasks=size(kernel.tasks),
            work=size(kernel.work),
        )

    def _cuda_kernel(self, kernel: CudaKernel[Size], size: Formula, code: bytes) -> str:
        if (key := (kernel.code, kernel.name)) not in self._functions:
            offset = self._file.add(kernel.code, memoryview(code + b"\0"))  # PTX is read as a C string.
            module = self._modules.setdefault(offset, len(self._modules))
            entry = row(text(kernel.name), module, kernel.dependent_launch and not kernel.prefers_l1)
            self._functions[key] = len(self._functions), entry
        return self._source.pointer(
            "tr_cuda_kernel",
            function=self._functions[key][0],
            threads=kernel.threads,
            shared=size(kernel.shared),
            dependent_launch=kernel.dependent_launch,
            cooperative=kernel.cooperative,
            grid=size.each(kernel.grid),
            arguments=self._source.array("tr_argument", (self._argument(one, size) for one in kernel.arguments)),
        )

    def _argument(self, argument: Argument[Size], size: Formula) -> str:
        if isinstance(argument, Pointer):
            return row("TR_POINTER", argument.slot)
        if isinstance(argument, (Integer, Divisor)):
            return row("TR_INTEGER" if isinstance(argument, Integer) else "TR_DIVISOR", size(argument.value))
        if isinstance(argument, TmaDescriptor):
            return row("TR_TENSOR_MAP", 0, self._tensor_map(argument, size))
        return row("TR_FLAG")

    def _tensor_map(self, described: TmaDescriptor[Size], size: Formula) -> str:
        from tactica.runtime.cuda.tensor_map import SWIZZLES, TYPES

        lower, upper = described.corners or ((), ())
        return self._source.pointer(
            "tr_tensor_map",
            slot=described.slot,
            offset=size(described.offset),
            dtype=TYPES.get(described.dtype.name, 0),
            swizzle=SWIZZLES[described.swizzle],
            dims=size.each(described.dims),
            strides=size.each(described.strides),
            lower=size.each(lower),
            upper=size.each(upper),
            box=self._source.array("uint32_t", described.box),
            element_strides=self._source.array("uint32_t", described.element_strides or [1] * len(described.dims)),
        )


def _view(view: View[Size], size: Formula) -> str:
    return row(view.slot, size(view.offset), size.each(view.shape), size.each(view.strides))
