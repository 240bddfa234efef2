import numpy as np
import pytest
from optimizing import CARD, kinds, ops, optimized
from support import model, noise

from tactica.ir import sizes
from tactica.ir.tensors import Phase

COLUMNS, DEPTH = 256, 512
WEIGHTS = {"gain": noise(DEPTH, dtype=np.float16)}
for name in "gu":
    WEIGHTS[f"w{name}"] = np.ones((COLUMNS, DEPTH // 32, 16), np.uint8)
    WEIGHTS[f"s{name}"] = noise(COLUMNS * DEPTH // 32, dtype=np.float16)
LAYER = f"com.microsoft.MatMulNBits<K={DEPTH}, N={COLUMNS}, bits=4, block_size=32>"
SWIGLU = f"""(float16[1,{DEPTH}] x) => (float16[1,{COLUMNS}] y) {{
    n = RMSNormalization(x, gain) g = {LAYER}(n, wg, sg) u = {LAYER}(n, wu, su)
    s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u) }}"""


def test_a_norm_and_a_swiglu_of_int4_weights_are_one_step_that_reads_four_and_a_half_bits_a_weight():
    graph = optimized(model(SWIGLU, WEIGHTS, 23, ', "com.microsoft" : 1'), **CARD, packs_weights=True)
    assert kinds(graph) == ["PackedMatMul"]
    kept = [tensor for tensor in ops(graph)[0].inputs() if tensor.phase is Phase.WEIGHTS]
    assert sum(sizes.hi(tensor.numel) * tensor.stored_as.itemsize * 8 for tensor in kept) < 4.6 * 2 * COLUMNS * DEPTH
    assert max(sizes.hi(op.output.numel) for op in ops(graph, Phase.WEIGHTS)) < COLUMNS * DEPTH


@pytest.mark.parametrize(
    ("block", "settings", "reason"), [(8, CARD, "multiple of 16"), (32, {"tensor_cores": True}, "computed in float32")]
)
def test_weights_that_cannot_stay_packed_are_named(block, settings, reason):
    text = f"""(float[1,64] x) => (float[1,32] y) {{
        d = DequantizeLinear<axis=0, block_size={block}>(w, s) y = MatMul(x, d) }}"""
    made, notes = model(text, {"w": np.ones((64, 32), np.int8), "s": noise(64 // block, 32)}, 21), []
    assert "PackedMatMul" not in kinds(optimized(made, **settings, packs_weights=True, notes=notes))
    (note,) = notes
    assert reason in note and "MatMul" in note
