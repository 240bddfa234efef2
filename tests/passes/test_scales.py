import numpy as np
from optimizing import CARD, ON_CARD, optimized
from support import check, model, noise

from tactica.ir import scalars


def test_the_scales_of_input_and_weights_are_multiplied_at_load():
    body = "a = DequantizeLinear(x, s) b = DequantizeLinear<axis=1>(w, t) y = MatMul(a, b)"
    weights = {"s": np.float32(0.03), "w": (noise(32, 8) * 30).astype(np.int8), "t": abs(noise(8)) / 99}
    made = model(f"(int8[N,32] x) => (float[N,8] y) {{ {body} }}", weights)
    (gemm,) = optimized(made, **CARD).contractions()
    assert sum(node.op == "mul" for node in scalars.walk(gemm.epilogue)) == 1
    check(made, {"x": (noise(9, 32) * 30).astype(np.int8)}, **ON_CARD)
