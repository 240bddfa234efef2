import numpy as np
import pytest
from optimizing import CARD, half_precision, kinds, optimized
from support import check, model, noise

VALUES = {"windows": [0, 2, 4, 2, 4, 32], "tokens": [-1, 16, 32], "cut": [2], "end": [8], "start": [0], "axis": [1]}
WEIGHTS = {"u": noise(32, 32) / 6, "w": noise(32, 32, seed=1) / 6, "g": noise(32)}
WEIGHTS |= {name: np.array(value) for name, value in VALUES.items()}
ROLL = "a = Slice(n, cut, end, axis) b = Slice(n, start, cut, axis) m = Concat<axis=1>(a, b)"


def windowed(before, batch):
    body = f"""x = MatMul(t, u) n = LayerNormalization(x, g, g) {before} r = Reshape(m, windows)
        s = Transpose<perm=[0,1,3,2,4,5]>(r) v = Reshape(s, tokens) p = MatMul(v, w) y = Add(p, g)"""
    return model(f"(float[{batch},8,8,32] t) => (float[?,16,32] y) {{ {body} }}", WEIGHTS)


@pytest.mark.parametrize("batch", [3, "N"])
@pytest.mark.parametrize("before", ["m = Identity(n)", ROLL], ids=["windows", "shifted"])
def test_windows_cost_no_step_and_their_norm_is_folded(before, batch, device):
    made = windowed(before, batch)
    assert kinds(optimized(made, **CARD)) == ["LoopNest", "MatMul", "MatMul"]
    check(made, {"t": noise(3, 8, 8, 32)}, **half_precision(device))


def test_rows_that_repeat_are_still_copied(device):
    made = windowed("h = Slice(n, start, cut, axis) m = Concat<axis=1>(h, h, h, h)", 3)
    check(made, {"t": noise(3, 8, 8, 32)}, **half_precision(device))
