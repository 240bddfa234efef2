"""GEMMs through cuBLASLt."""

from __future__ import annotations

import copy
import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tactica.errors import DeviceError
from tactica.ir.dtypes import F64, DType
from tactica.plan.launches import CublasLtGemm, View, Workspace
from tactica.runtime.device import PreparedLaunch, Unsupported

from .stream import Stream

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_ANY_SIDE = 512
_SUM_IN_WORKSPACE = 2  # Split-K partial results are added in the compute type, in a fixed order.


def _set(setter: Any, handle: int, attribute: Any, value: Any) -> None:
    setter(handle, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def sample(like: CublasLtGemm[Any]) -> CublasLtGemm[int]:
    """A small GEMM of the same types. Planning it loads the library and its tables, which takes most of a second."""
    square = View(0, 0, (1, _ANY_SIDE, _ANY_SIDE), (0, _ANY_SIDE, 1))
    return replace(like, a=square, b=square, c=square, algorithm=0, workspace=Workspace())


class Gemm(PreparedLaunch):
    _owner: Gemm | None = None

    def __init__(self, queue: Stream, gemm: CublasLtGemm[int]) -> None:
        from nvmath.bindings import cublasLt

        self._queue, self._gemm, self._lt = queue, gemm, cublasLt
        self._plan()

    def _owned(self, handle: int, destroy: Any, owner: object = None) -> int:
        weakref.finalize(owner or self, destroy, handle).atexit = False
        return handle

    def _layout(self, matrix: View[int], dtype: DType) -> tuple[int, bool]:
        """cuBLAS is column-major, so it sees a row-major matrix transposed. Also says whether this one is such."""
        lt, (batch, rows, columns), (batch_stride, row_stride, column_stride) = self._lt, matrix.shape, matrix.strides
        by_rows = column_stride == 1 or columns == 1
        shape, leading = ((columns, rows), row_stride) if by_rows else ((rows, columns), column_stride)
        leading = shape[0] if shape[1] == 1 else leading
        layout = self._owned(lt.matrix_layout_create(_TYPES[dtype.name], *shape, leading), lt.matrix_layout_destroy)
        attributes = lt.MatrixLayoutAttribute
        _set(lt.matrix_layout_set_attribute, layout, attributes.BATCH_COUNT, ctypes.c_int32(batch))
        _set(lt.matrix_layout_set_attribute, layout, attributes.STRIDED_BATCH_OFFSET, ctypes.c_int64(batch_stride))
        return layout, by_rows

    def _plan(self) -> None:
        lt, gemm, libraries = self._lt, self._gemm, self._queue.libraries
        if "cublaslt" not in libraries:
            libraries["cublaslt"] = self._owned(lt.create(), lt.destroy, self._queue)
        matrices = (gemm.b, gemm.operand_type), (gemm.a, gemm.operand_type), (gemm.c, gemm.result_type)
        double = gemm.operand_type is F64
        compute = _COMPUTE_64F if double else _COMPUTE_TF32 if gemm.tf32 else _COMPUTE_32F
        scale = _TYPES["float64" if double else "float32"]
        self._operation = self._owned(lt.matmul_desc_create(compute, scale), lt.matmul_desc_destroy)
        (b, b_by_rows), (a, a_by_rows), (c, _) = (self._layout(*matrix) for matrix in matrices)
        for attribute, transposed in (("TRANSA", b_by_rows), ("TRANSB", not a_by_rows)):
            which = getattr(lt.MatmulDescAttribute, attribute)
            _set(lt.matmul_desc_set_attribute, self._operation, which, ctypes.c_int32(transposed))
        self._layouts = b, a, c
        self._offsets = [(matrix.slot, matrix.offset * dtype.itemsize) for matrix, dtype in matrices]
        self._scales = np.array([1, 0], np.float64 if double else np.float32)

        preference = self._owned(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        wishes: dict[str, Any] = {"MAX_WORKSPACE_BYTES": ctypes.c_uint64(gemm.workspace.nbytes)}
        wishes["REDUCTION_SCHEME_MASK"] = ctypes.c_uint32(_SUM_IN_WORKSPACE)
        for letter, (_, offset) in zip("ABCD", (*self._offsets, self._offsets[-1]), strict=True):
            wishes[f"MIN_ALIGNMENT_{letter}_BYTES"] = ctypes.c_uint32((offset | 16) & -(offset | 16))
        for name, value in wishes.items():
            _set(lt.matmul_preference_set_attribute, preference, getattr(lt.MatmulPreferenceAttribute, name), value)
        self._found, count = lt.MatmulHeuristicResult(gemm.algorithm + 1), ctypes.c_int()
        lt.matmul_algo_get_heuristic(
            libraries["cublaslt"], self._operation, b, a, c, c, preference,
            gemm.algorithm + 1, self._found.ptr, ctypes.addressof(count),
        )  # fmt: skip
        if not count.value:
            raise Unsupported("cuBLASLt has no algorithm for it")
        self._algorithm = self._found.ptr + (count.value - 1) * lt.matmul_heuristic_result_dtype.itemsize

    def clone(self) -> Gemm:
        made = copy.copy(self)
        made._owner = self  # Its descriptors go with it.
        return made

    def point_at(self, addresses: Sequence[int]) -> None:
        self._pointers = [addresses[slot] + offset for slot, offset in self._offsets]
        self._workspace = addresses[self._gemm.workspace.slot], self._gemm.workspace.nbytes

    def run(self) -> None:
        (first, second, result), layouts, one = self._pointers, self._layouts, self._scales.ctypes.data
        try:
            self._lt.matmul(
                self._queue.libraries["cublaslt"], self._operation, one, first, layouts[0], second, layouts[1],
                one + self._scales.itemsize, result, layouts[2], result, layouts[2],
                self._algorithm, *self._workspace, int(self._queue.stream),
            )  # fmt: skip
        except self._lt.cuBLASLtError as error:
            raise DeviceError(f"cuBLASLt failed: {error}. Build again with TACTICA_DISABLE=cublaslt.") from None
