"""The Gradient operator, against central differences of the same model."""

import numpy as np
import pytest
from support import assert_close, model, noise

import tactica

TRAINING = "ai.onnx.preview.training"


def differences(engine, inputs, name, of="y"):
    slopes = np.zeros_like(inputs[name])
    for at in np.ndindex(slopes.shape):
        for step in (1e-6, -1e-6):
            moved = inputs[name].copy()
            moved[at] += step
            slopes[at] += engine.run({**inputs, name: moved})[of].sum() / step / 2
    return slopes


@pytest.mark.parametrize(
    "nodes",
    [
        """c = Conv<pads=[1,0], strides=[2], group=2>(x, w) r = Tanh(c) p = MaxPool<kernel_shape=[2]>(r)
           f = Flatten(p) t = Transpose(f) y = MatMul(f, t)""",
        """s = Softmax(x) g = Gather<axis=2>(s, at) u = ScatterElements<axis=2>(x, spot, corner)
           top = ReduceProd(u) e = Erf(w) m = ReduceL2(e) l = Log(g) q = Mul(l, top) y = Div(q, m)""",
    ],
    ids=["products", "indexing"],
)
def test_gradients_match_differences(nodes, device):
    made = model(
        f"""(double[n,2,5] x, double[4,1,2] w) => (double y, double dx, double dw) {{ {nodes}
        dx, dw = {TRAINING}.Gradient<xs=["x", "w"], y="y">(x, w) }}""",
        {"at": np.int64([1, -1, 1]), "spot": np.int64([[[3]]]), "corner": np.float64([[[2]]])},
        imports=f', "{TRAINING}" : 1',
    )
    engine = tactica.build(made, device=device, effort=0)
    inputs = {"x": noise(2, 2, 5, dtype=np.float64), "w": noise(4, 1, 2, dtype=np.float64)}
    got = engine.run(inputs)
    assert_close({name: got[f"d{name}"] for name in inputs}, {n: differences(engine, inputs, n) for n in inputs}, 1e-6)


def test_a_gradient_may_start_inside_the_graph_be_taken_elsewhere_and_be_taken_again(device):
    made = model(
        f"""(double[3] x, double[3] elsewhere) => (double[3] first, double[3] second) {{
        h = Exp(x)
        y = Sin(h)
        first = {TRAINING}.Gradient<xs=["h"], y="y">(elsewhere)
        second = {TRAINING}.Gradient<xs=["elsewhere"], y="first">(x) }}""",
        imports=f', "{TRAINING}" : 1',
    )
    x, elsewhere = noise(2, 3, dtype=np.float64)
    got = tactica.build(made, device=device, effort=0).run({"x": x, "elsewhere": elsewhere})
    assert_close(got, {"first": np.cos(elsewhere), "second": -np.sin(x)}, 1e-12)
