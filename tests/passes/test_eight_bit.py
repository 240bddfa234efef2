import numpy as np
import pytest
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise


def dequantized_gemm(k, zero):
    weights = {"s": np.float32(0.02), "z": zero, "w": (noise(k, 8) * 30).astype(np.int8), "t": abs(noise(8)) / 99}
    body = "a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis=1>(w, t) y = MatMul(a, b)"
    return model(f"({zero.dtype}[N,{k}] x) => (float[N,8] y) {{ {body} }}", weights)


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(100)], ids=["symmetric", "with a zero point"])
def test_a_gemm_of_dequantized_tensors_reads_their_bytes(zero):
    made = dequantized_gemm(32, zero)
    (gemm,) = optimized(made, **CARD).contractions()
    assert [x.stored_as.name for x in gemm.operands()] == ["int8", "int8"]
    check(made, {"x": abs(noise(3, 32) * 30).astype(zero.dtype)}, **ON_CARD)


def test_a_gemm_that_stays_in_floats_is_reported():
    notes = []
    (gemm,) = optimized(dequantized_gemm(32, np.int8(0)), notes=notes).contractions()
    assert gemm.operand_type.name == "float32" and "no int8 kernels" in notes[0]
