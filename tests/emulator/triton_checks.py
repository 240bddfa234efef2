"""Triton's code is known to be right on a card, so it checks forms of instruction that tactica's kernels do not use."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import noise

from tactica.backends.cuda import ptxas
from tactica.backends.cuda.target import Target
from tactica.runtime.cuda.driver import check

from .kernel_checks import downloaded, gpu, uploaded  # noqa: F401

triton, tl = pytest.importorskip("triton", "3.6"), pytest.importorskip("triton.language")
FLOAT16 = 6


@triton.jit
def product(a, b, c, TRANSPOSES_A: tl.constexpr):
    left = a.load([0, 0])
    c.store([0, 0], tl.dot(left.T if TRANSPOSES_A else left, b.load([0, 0])).to(tl.float16))


def tensor_map(address, shape, layout):
    """Its address. The bindings would not align it."""
    made = int(check(cu.cuMemHostAlloc(128, 0)))
    arrays = np.uint64(shape[::-1]), np.uint64([2 * shape[1]]), np.uint32(layout["block_size"][::-1]), np.uint32([1, 1])
    form = ctypes.c_void_p(made), FLOAT16, 2, ctypes.c_void_p(address), *(array.ctypes for array in arrays)
    assert ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(*form, 0, layout["swizzle"], 0, 0) == 0
    return made


@pytest.mark.parametrize(("transposes_a", "columns"), [(False, 128), (True, 32)])
def test_tma_stores_stmatrix_and_transposed_wgmma(transposes_a, columns):
    a, b = noise(60, 64, dtype=np.float16), noise(64, columns, dtype=np.float16)
    arrays = (
        np.ascontiguousarray(np.pad(a.T, [(0, 0), (0, 4)]) if transposes_a else a),
        b,
        np.zeros((60, columns), "f2"),
    )
    signature = {name: f"tensordesc<fp16[64,{array.shape[1]}]>" for name, array in zip("abc", arrays, strict=True)}
    tree = triton.compiler.ASTSource(product, signature | {"TRANSPOSES_A": "constexpr"}, {"TRANSPOSES_A": transposes_a})
    kernel, code = ptxas.compile_triton(tree, Target.named("sm_90"), num_warps=4)
    assert b"stmatrix" in code and b"wgmma" in code and b"global.shared::cta.bulk_group" in code
    function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(code)), b"product"))
    addresses = [uploaded(array) for array in arrays]
    maps = list(map(tensor_map, addresses, (array.shape for array in arrays), kernel.metadata.tensordesc_meta))
    # A map is followed by its shape and strides, and the last by two pointers. The kernel reads none of those.
    unread = ctypes.addressof(zero := ctypes.c_uint64())
    table = np.uint64([one for made in maps for one in (made, *[unread] * 4)] + [unread] * 2)
    check(cu.cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, kernel.metadata.shared, zero.value, table.ctypes.data, 0))
    np.testing.assert_allclose(downloaded(addresses[2], arrays[2]), a.astype("f8") @ b, 1e-3, 1e-3)
