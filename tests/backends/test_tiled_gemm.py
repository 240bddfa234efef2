"""The CPU's own GEMM, at the edges of its tiles, panels and blocks."""

from dataclasses import replace

import numpy as np
import pytest
from support import check, model, noise

import tactica
from tactica.backends.cpu import backend
from tactica.engine import plans_of
from tactica.runtime.cpu import instruction_set

pytestmark = pytest.mark.skipif(instruction_set() not in ("x86-64-v3", "x86-64-v4"), reason="needs AVX2")
FOR_ANY_ROWS = ["c gemv few rows", "c tiled", "generic"]


@pytest.fixture(autouse=True, params=sorted({"x86-64-v3", instruction_set()}))
def vector_width(request, monkeypatch):
    found = backend.find_compiler()
    if found is None:
        pytest.skip("needs a C compiler")
    command = tuple(word.replace("x86-64-v4", request.param) for word in found.command)
    monkeypatch.setattr(backend, "find_compiler", lambda: replace(found, command=command))


def tactics(engine):
    (plan,) = plans_of(engine).planned.plans
    return [[tactic.name for tactic in step.tactics] for step in plan.steps() if step.kind != "loop"]


@pytest.mark.parametrize(("depth", "columns"), [(8, 8), (19, 16), (13, 275), (2051, 41)])
def test_a_product_holds_at_any_number_of_rows(depth, columns):
    made = model(
        f"""(float[n,{depth}] x, float[n,{columns}] skip) => (y) {{
        p = MatMul(x, w) q = Sum(p, bias, skip) y = Relu(q) }}""",
        {"w": noise(depth, columns), "bias": noise(columns)},
    )
    runs = [{"x": noise(n, depth), "skip": noise(n, columns, seed=1)} for n in (0, 1, 7, 8, 12, 49, 391)]
    profile = {"x": ((0, depth), (49, depth), (400, depth))}
    assert tactics(check(made, *runs, profiles=[profile], tolerance=1e-5)) == [FOR_ANY_ROWS]


@pytest.mark.parametrize("rows", [25, 48, 49])
def test_a_tile_of_each_height_holds_for_a_whole_panel_and_half_of_one(rows):
    made = model(f"(float[{rows},37] x) => (y) {{ y = MatMul(x, w) }}", {"w": noise(37, 39)})
    assert tactics(check(made, {"x": noise(rows, 37)}, tolerance=1e-5)) == [["c tiled", "generic"]]


def test_each_matrix_of_a_batch_is_packed_and_the_columns_may_vary():
    made = model("(float[3,20,24] a, float[3,n,24] b) => (y) { t = Transpose<perm=[0,2,1]>(b) y = MatMul(a, t) }")
    runs = [{"a": noise(3, 20, 24), "b": noise(3, n, 24, seed=1)} for n in (0, 1, 17, 300)]
    profile = {"b": ((3, 0, 24), (3, 32, 24), (3, 300, 24))}
    assert tactics(check(made, *runs, profiles=[profile], tolerance=1e-5)) == [["c tiled", "generic"]]


@pytest.mark.parametrize(("depth", "columns"), [(5, 3), (64, 18), (9001, 7)])
def test_a_few_rows_are_multiplied_without_packing(depth, columns):
    made = model(f"(float[3,{depth}] x) => (y) {{ p = MatMul(x, w) y = Relu(p) }}", {"w": noise(depth, columns)})
    assert tactics(check(made, {"x": noise(3, depth)}, tolerance=1e-5)) == [["c gemv", "generic"]]


@pytest.mark.parametrize("head", [24, 64])
def test_attention_holds_at_any_length(head):
    made = model(
        f"""(float[2,3,n,{head}] q, float[2,3,n,{head}] k, float[2,3,n,{head}] v) => (y) {{
        t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v) }}"""
    )
    runs = [{name: noise(2, 3, n, head, seed=at) for at, name in enumerate("qkv")} for n in (1, 7, 8, 45, 130)]
    profile = dict.fromkeys("qkv", tuple((2, 3, n, head) for n in (1, 64, 130)))
    engine = check(made, *runs, profiles=[profile], tolerance=1e-5)
    assert tactics(engine) == [["blas attention few rows", "gemm attention", "generic"]]


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads=[1,1,1,1]", (20, 24, 3, 3)),
        ("pads=[2,0,1,3], strides=[2,3], dilations=[2,1]", (33, 24, 2, 3)),
        ("pads=[1,1,1,1], group=2", (36, 12, 3, 3)),
        ("strides=[2,2]", (16, 24, 1, 1)),
        ("pads=[1,1,1,1], group=6", (24, 4, 3, 3)),
        ("pads=[1,1,1,1], group=8", (32, 3, 3, 3)),
        ("pads=[1,1,1,1]", (1, 24, 3, 3)),
    ],
)
def test_a_convolution_holds_at_any_size(attributes, weights):
    made = model(
        f"""(float[n,3,h,w] x) => (y) {{
        a = Conv<pads=[1,1,1,1]>(x, stem) b = Relu(a) y = Conv<{attributes}>(b, k, bias) }}""",
        {"stem": noise(24, 3, 3, 3), "k": noise(*weights), "bias": noise(weights[0])},
    )
    runs = [{"x": noise(*shape)} for shape in ((1, 3, 1, 1), (2, 3, 9, 7), (3, 3, 23, 30))]
    profile = {"x": ((1, 3, 1, 1), (1, 3, 16, 16), (4, 3, 32, 32))}
    assert tactics(check(made, *runs, profiles=[profile], tolerance=1e-5)) == [["c tiled", "generic"]] * 2


@pytest.mark.parametrize("attributes", ["pads=[3,3,3,3], strides=[2,2]", "pads=[0,5,2,1], dilations=[1,2]"])
def test_a_stem_holds_where_its_window_is_inside_the_image_and_where_it_is_not(attributes):
    made = model(f"(float[2,3,20,31] x) => (y) {{ y = Conv<{attributes}>(x, w) }}", {"w": noise(40, 3, 7, 7)})
    assert tactics(check(made, {"x": noise(2, 3, 20, 31)}, tolerance=1e-5)) == [["c tiled", "generic"]]


def test_results_are_the_same_on_any_number_of_threads_and_an_infinity_stays_in_its_row(monkeypatch):
    made, x = model("(float[401,300] x) => (y) { y = MatMul(x, w) }", {"w": noise(300, 250)}), noise(401, 300)
    x[400, 7] = np.inf
    results = []
    for threads in "15":
        monkeypatch.setenv("TACTICA_THREADS", threads)
        results.append(tactica.build(made, device="cpu").run({"x": x})["y"])
    assert results[0].tobytes() == results[1].tobytes()
    assert np.isfinite(results[0]).all(1).tolist() == [True] * 400 + [False]
