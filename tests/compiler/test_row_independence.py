"""Each verdict is held against what onnxruntime gives for a batch and for its rows alone."""

import demo
import exported
import numpy as np
import pytest
from support import model, noise, reference

from tactica.compiler.batching import analyze_rows
from tactica.ir.interface import Profile
from tactica.onnx_model import reader

CONSTANTS = {
    **{"z": [0], "one": [1], "two": [2], "longer": [1, 100, 1], "last": [-1], "start": [-(2**62)]},
    **{"s0": np.array(0), "s1": np.array(1), "s3": np.array(3), "tokens": np.array([-1, 4]), "half": np.float32(0.5)},
    **{"back": np.array([-1, 3, 4]), "by_step": np.array([3, -1, 4]), "w": noise(4, 4), "k": noise(3, 3, 2)},
    **{"gates": noise(1, 16, 4), "loops": noise(1, 16, 4, seed=1), "at": np.array([[0]])},
}
ROW_NUMBERS = "s = Shape(x)  n = Gather(s, s0)  r = Range(s0, n, s1)"
STEP = "body = b (int64 i, bool c, float[?,?,?] a) => (bool d, float[?,?,?] e) { d = Identity(c)"
BRANCHES = "then_branch = t () => (float[?,?,?] p) { p = Neg(x) }, else_branch = e () => (float[?,?,?] q) { q = %s }"
INDEPENDENT = [
    "y = Softmax<axis=1>(x)",
    "y = Conv(x, k)",
    "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)",
    "t = Transpose<perm=[1,0,2]>(x)  f = Reshape(t, tokens)  m = MatMul(f, w)  u = Reshape(m, by_step) "
    "y = Transpose<perm=[1,0,2]>(u)",
    "c = Concat<axis=0>(x, x)  m = MatMul(c, w)  a, b = Split<axis=0, num_outputs=2>(m)  y = Add(a, b)",
    f"{ROW_NUMBERS}  o = Mul(r, s3)  f = Reshape(x, tokens)  y = Gather(f, o)",
    "t = Tile(x, longer)  y = CumSum(t, s1)",
    "t = Tile(x, longer)  y, i = TopK<axis=1>(t, two)",
    "e = Slice(x, z, z, one)  f = Flatten(e)  g = Flatten(x)  y = Concat<axis=1>(f, g)",
    "i = ArgMax<axis=1>(x)  y = GatherElements<axis=1>(x, i)",
    "i = ArgMax<axis=1>(x)  m = ReduceMin(x, one)  y = ScatterElements<axis=1>(x, i, m)",
    "t = Transpose<perm=[1,0,2]>(x)  a, h = LSTM<hidden_size=4>(t, gates, loops)  y = Squeeze(h, z)",
    f'y = Loop(s3, "", x) <{STEP}  e = MatMul(a, w) }}>',
    f"m = ReduceMax<keepdims=0>(w)  c = Less(m, half)  y = If(c) <{BRANCHES % 'Relu(x)'}>",
    "t = Cast<to=8>(x)  u = Transpose<perm=[0,2,1]>(t)  y = Cast<to=1>(u)",
]
DEPENDENT = [
    "y = Softmax<axis=0>(x)",
    "y = CumSum(x, s0)",
    "y = Slice(x, last, start, z, last)",
    "f = Gather(x, z)  y = Sub(x, f)",
    "s = Shape(x)  n = Gather(s, s0)  c = Cast<to=1>(n)  y = Div(x, c)",
    f"{ROW_NUMBERS}  y = Cast<to=1>(r)",
    f"{ROW_NUMBERS}  f = Reshape(x, tokens)  y = Gather(f, r)",
    "t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, back)",
    "f = Flatten(x)  g = Gemm<transB=1>(f, f)  y = MatMul(g, f)",
    "a, h = LSTM<hidden_size=4>(x, gates, loops)  y = Squeeze(a, one)",
    "s = Shape<end=1>(x)  y, i = TopK<axis=0>(x, s)",
    "q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)",
    "f = Gather(x, z)  u = Neg(f)  y = ScatterND(x, at, u)",
    "c = Greater(x, half)  i = NonZero(c)  n = Size(i)  m = Cast<to=1>(n)  y = Mul(x, m)",
    f'y = Loop(s3, "", x) <{STEP}  m = ReduceMean(a, z)  e = Add(a, m) }}>',
    f's = Shape(x)  n = Gather(s, s0)  y = Loop(n, "", x) <{STEP}  e = Add(a, a) }}>',
    f"m = ReduceMax<keepdims=0>(w)  c = Less(m, half)  y = If(c) <{BRANCHES % 'Softmax<axis=0>(x)'}>",
    f"m = ReduceMax<keepdims=0>(x)  c = Less(m, half)  y = If(c) <{BRANCHES % 'Relu(x)'}>",
]


def dependence(made, *profiles):
    return analyze_rows(reader.read(made), profiles, [value.name for value in made.graph.input]).dependence


def graph(nodes, rows="N"):
    return model(f"(float[{rows},3,4] x) => (float[] y) {{ {nodes} }}", CONSTANTS)


@pytest.mark.parametrize("nodes", INDEPENDENT + DEPENDENT)
def test_rows_are_proved_independent_just_where_they_are(nodes):
    made, x = graph(nodes), noise(3, 3, 4) * np.float32([0.1, 1, 3]).reshape(3, 1, 1)
    alone = np.concatenate([reference(made, {"x": row[None]})["y"] for row in x])
    is_independent = np.allclose(reference(made, {"x": x})["y"], alone, 1e-4, 1e-4)
    assert is_independent == (nodes in INDEPENDENT) == (dependence(made) is None)


@pytest.mark.parametrize("nodes", INDEPENDENT[:4] + DEPENDENT[:4] + DEPENDENT[5:9])
def test_a_fixed_batch_and_a_profile_that_starts_above_one_row(nodes):
    ranged = Profile({"x": ((2, 3, 4), (4, 3, 4), (4, 3, 4))})
    assert (dependence(graph(nodes, 4)) is None) == (dependence(graph(nodes), ranged) is None) == (nodes in INDEPENDENT)


def test_inputs_that_meet_across_rows_are_dependent():
    crossed = model("(float[N,4] a, float[M,4] b) => (float[N,M] y) { [pairs] y = Gemm<transB=1>(a, b) }")
    assert "'pairs'" in dependence(crossed)
    assert "another dim" in dependence(model("(float[N] a, float[N,M] b) => (float[N,M] y) { y = Add(a, b) }"))


@pytest.mark.parametrize("make", [lambda: exported.bert(1), demo.detector])
def test_exported_models_are_proved_independent(make):
    assert dependence(make()) is None
