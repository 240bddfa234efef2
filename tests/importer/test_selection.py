"""Operators that sort, scan or pick, at sizes that take each of their paths."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, check, model, noise

import tactica


@pytest.fixture(params=["compiled", "numpy"])
def device(request, device, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setenv("CC", "false")
    return device if request.param == "compiled" else "cpu"


def build(made, device):
    return tactica.build(made, device=device, precision="fp32", effort=0)


def whole(*shape, below):
    return np.random.default_rng(shape).integers(-below, below, shape)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_k_from_an_input_and_breaks_ties_by_position(largest, device):
    made = model(
        f"(float[b,n] x, int64[1] k) => (float[b,?] y, int64[b,?] at) {{ y, at = TopK<largest={largest}>(x, k) }}"
    )
    engine = build(made, device)
    for b, n, k in [(2, 7, 3), (1, 1, 1), (3, 300, 300), (2, 5000, 0), (2, 5000, 2500), (1, 140_000, 100)]:
        x = whole(b, n, below=n).astype(np.float32)
        at = np.argsort(-x if largest else x, kind="stable")[:, :k]
        assert_close(engine.run({"x": x, "k": np.int64([k])}), {"y": np.take_along_axis(x, at, 1), "at": at}, 0)
    with pytest.raises(tactica.Error, match="K, 8, to be at most the size of axis 1, 7"):
        engine.run({"x": noise(2, 7), "k": np.int64([8])})


@pytest.mark.parametrize(("n", "k"), [(6, 1), (6, 5), (40, 40)])
def test_top_k_counts_nan_as_the_greatest_and_both_zeros_as_equal(n, k, device):
    made = model(f"(float[{n}] x) => (float[{k}] y, int64[{k}] at) {{ y, at = TopK(x, k) }}", {"k": np.int64([k])})
    x = np.float32([-0.0, np.nan, np.inf, 0, -1, -np.inf, *[-np.inf] * (n - 6)])
    assert_array_equal(build(made, device).run({"x": x})["at"], [1, 2, 0, 3, *range(4, n)][:k])


def test_running_sums_hold_over_long_rows(device):
    made = model(
        """(int64[n,b] x) => (int64[n,b] y, int64[n,b] z) {
        y = CumSum(x, axis) z = CumSum<exclusive=1, reverse=1>(x, axis) }""",
        {"axis": np.int64(0)},
    )
    engine = build(made, device)
    for n in (1, 9, 2049, 8192, 20_001):
        x = whole(n, 2, below=2**40)
        assert_close(engine.run({"x": x}), {"y": x.cumsum(0), "z": x[::-1].cumsum(0)[::-1] - x})


def test_picked_rows_are_gathered_and_scattered_back_even_when_there_are_none(device):
    made = model(
        """(float[n,3] x, float[n] score) => (float[n,3] y, int64[1,?] at) {
        keep = Greater(score, limit)
        at = NonZero(keep)
        where = Transpose(at)
        rows = GatherND(x, where)
        changed = MatMul(rows, w)
        y = ScatterND(x, where, changed) }""",
        {"limit": np.float32(0), "w": noise(3, 3)},
    )
    runs = [{"x": noise(n, 3), "score": noise(n) + shift} for n, shift in [(9, 0), (5, -9), (5, 9), (20_000, -1)]]
    check(made, *runs, device=device)


def test_nonzero_gives_every_axis(device):
    made = model("(float[a,b,3] x) => (int64[3,?] y) { y = NonZero(x) }")
    check(made, *({"x": np.maximum(noise(a, b, 3), 0)} for a, b in [(2, 5), (1, 1), (0, 2)]), device=device)


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "sorted=0, axis=0"])
def test_unique_gives_all_four_results(attributes, device):
    made = model(f"(int64[n,2] x) => (int64 y, int64 i, int64 j, int64 c) {{ y, i, j, c = Unique<{attributes}>(x) }}")
    for output in made.graph.output:
        output.type.tensor_type.ClearField("shape")
    check(made, *({"x": whole(n, 2, below=below)} for n, below in [(6, 2), (1, 1), (3000, 20)]), device=device)


@pytest.mark.parametrize("centered", [0, 1])
def test_suppression_keeps_any_number_of_boxes(centered, device):
    made = model(
        f"""(float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] floor) => (int64[?,3] kept) {{
        kept = NonMaxSuppression<center_point_box={centered}>(boxes, scores, most, overlap, floor) }}""",
        {"overlap": np.float32([0.4])},
    )

    def run(b, c, n, most, floor):
        boxes, scores = np.abs(noise(b, n, 4)) * np.float32([9, 9, 2, 2]), noise(b, c, n, seed=1)
        boxes[..., 2:] += 0 if centered else boxes[..., :2]
        return {"boxes": boxes, "scores": scores, "most": np.int64([most]), "floor": np.float32([floor])}

    runs = (
        run(2, 3, 50, 7, 0),
        run(1, 1, 50, 9, 99),
        run(1, 2, 1, 5, -9),
        run(1, 2, 1500, 2**62, -1),
        run(1, 1, 9, 0, 0),
    )
    check(made, *runs, device=device)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_take_repeated_indices_in_order(reduction, device):
    made = model(f"""(float[r,3] x, int64[n,3] i, int64[n,1] j, float[n,3] u) => (float[r,3] y, float[r,3] z) {{
        y = ScatterElements<reduction="{reduction}">(x, i, u)
        z = ScatterND<reduction="{reduction}">(x, j, u) }}""")
    runs = [
        {"x": noise(r, 3), "i": whole(n, 3, below=r), "j": whole(n, 1, below=r), "u": noise(n, 3, seed=1)}
        for r, n in [(4, 11), (1, 1), (700, 5000)]
    ]
    check(made, *runs, device=device)


def test_determinants_need_their_rows_swapped(device):
    made = model("(float[b,n,n] x) => (float[b] y) { y = Det(x) }")
    runs = [noise(2, 20, 20), noise(1, 1, 1), np.eye(5, dtype=np.float32)[None, [1, 0, 2, 3, 4]]]
    check(made, *({"x": x} for x in runs), device=device)


def test_a_scattered_mean_of_integers_is_floored_and_does_not_overflow(device):
    made = model("""(int64[3] x, int64[3] at, int64[3] u) => (int64[3] y) {
        y = ScatterElements<reduction="mean">(x, at, u) }""")
    top = 2**63 - 1
    inputs = {"x": np.int64([top, -3, 5]), "at": np.int64([0, 1, 0]), "u": np.int64([top, 0, top - 1])}
    assert build(made, device).run(inputs)["y"].tolist() == [top - 1, -2, 5]


@pytest.mark.parametrize("length", ["0", "N"])
@pytest.mark.parametrize(
    ("indices", "body", "shape"),
    [
        ("0", "y = Gather<axis=1>(x, at)", (3, 0)),
        ("3,0", "y = GatherElements<axis=1>(x, at)", (3, 0)),
        ("0,2", "y = GatherND(x, at)", (0,)),
        ("0,2", "u = GatherND(x, at) y = ScatterND(x, at, u)", (3, 0)),
    ],
)
def test_no_indices_at_all_suit_an_empty_axis(device, length, indices, body, shape):
    made = model(f"(float[3,{length}] x, int64[{indices}] at) => (float[] y) {{ {body} }}")
    inputs = {"x": noise(3, 0), "at": np.zeros([int(n) for n in indices.split(",")], np.int64)}
    assert tactica.build(made, device=device, effort=0).run(inputs)["y"].shape == shape


@pytest.mark.parametrize("tail", ["y = Pad(picked, ends)", "y = Concat<axis=0>(picked, w)"])
def test_nothing_gathered_from_nothing_may_be_padded(device, tail):
    made = model(
        f"(float[N] x, int64[K] at) => (float[?] y) {{ picked = Gather(x, at) {tail} }}",
        {"ends": [1, 2], "w": noise(2)},
    )
    runs = [{"x": noise(0), "at": np.int64([])}, {"x": noise(3), "at": np.int64([2, -3])}]
    engine = check(made, *runs, device=device, profiles=[dict.fromkeys(runs[0], ((0,), (3,), (9,)))])
    with pytest.raises(tactica.ShapeError, match="out of range"):
        engine.run({"x": noise(3), "at": np.int64([3])})


def test_an_empty_axis_takes_indices_whose_count_is_not_declared():
    made = model("(float[3,0] x, int64[?] at) => (float[3,?] y) { y = Gather<axis=1>(x, at) }")
    engine = tactica.build(made, device="cpu")
    assert engine.run({"x": np.zeros((3, 0), "f"), "at": np.zeros(0, np.int64)})["y"].shape == (3, 0)
    with pytest.raises(tactica.Error, match="empty axis"):
        engine.run({"x": np.zeros((3, 0), "f"), "at": np.zeros(2, np.int64)})


def test_a_dim_that_meets_a_count_may_be_1_whatever_a_later_node_needs():
    made = model(
        """(float[8] v, float[?] x, float[?,2] w) => (float[2] y) {
            at = NonZero(v) rows = Transpose(at) picked = GatherND(v, rows) m = Max(x, picked) y = MatMul(m, w) }"""
    )
    v, profile = np.float32([1, 0, 2, 3, 0, 0, 4, 5]), {"x": ((1,), (5,), (8,)), "w": ((1, 2), (5, 2), (8, 2))}
    check(made, *({"v": v, "x": noise(n), "w": noise(5, 2)} for n in (5, 1)), profiles=[profile])
