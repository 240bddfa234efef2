import numpy as np
from optimizing import kinds, optimized
from support import check, model, noise


def rolled(start):
    body = "p = MatMul(x, w) a = Slice(p, cut, end, axis) b = Slice(p, start, cut, axis) y = Concat<axis=0>(a, b)"
    bounds = {name: np.array([value]) for name, value in {"cut": 3, "end": 10, "start": start, "axis": 0}.items()}
    return model(f"(float[10,8] x) => (float[?,8] y) {{ {body} }}", {"w": noise(8, 8), **bounds})


def test_a_roll_joins_the_epilogue_before_it(device):
    assert kinds(optimized(rolled(0))) == ["MatMul"]
    check(rolled(0), {"x": noise(10, 8)}, device=device)


def test_a_roll_of_windows_joins_the_epilogue_too(device):
    body = """p = MatMul(x, w) r = Reshape(p, windows) t = Transpose<perm=[0,2,1,3,4]>(r) m = Reshape(t, flat)
        a = Slice(m, cut, end) b = Slice(m, start, cut) y = Concat<axis=0>(a, b)"""
    values = {"windows": [2, 2, 3, 3, 8], "flat": [6, 6, 8], "cut": [4], "end": [6], "start": [0]}
    weights = {"w": noise(8, 8)} | {name: np.array(value) for name, value in values.items()}
    made = model(f"(float[4,9,8] x) => (float[6,6,8] y) {{ {body} }}", weights)
    assert kinds(optimized(made)) == ["MatMul"]
    check(made, {"x": noise(4, 9, 8)}, device=device)


def test_slices_that_leave_a_gap_are_no_roll(device):
    check(rolled(1), {"x": noise(10, 8)}, device=device)
