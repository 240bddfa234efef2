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


def test_slices_that_leave_a_gap_are_no_roll(device):
    check(rolled(1), {"x": noise(10, 8)}, device=device)
