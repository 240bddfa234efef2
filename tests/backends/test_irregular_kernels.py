"""Each GPU tactic for sorts, scans, NMS, scatters and sampling, forced in turn, at sizes that take all its paths."""

import dataclasses

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica import tools
from tactica.backends.cuda.backend import CudaBackend


def whole(*shape, below, dtype=np.int64):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def forced(monkeypatch, tactic, made, opt):
    """An engine for any shapes, made for those of `opt`, whose steps take the tactic that starts with these words."""
    usual, offered = CudaBackend.candidates, []

    def candidates(backend, spec, options):
        found = usual(backend, spec, dataclasses.replace(options, effort=5))
        found = [one for one in found if one.settings.startswith(tactic)]
        offered.extend(found)
        return found[:1]

    monkeypatch.setattr(CudaBackend, "candidates", candidates)
    dims = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in made.graph.input}
    profile = {
        name: (
            [n or 0 for n in dims[name]],
            shape,
            [n or max(4 * m, 10**5) for n, m in zip(dims[name], shape, strict=True)],
        )
        for name, shape in opt.items()
    }
    engine = tactica.build(made, [profile], "cuda", "fp32", effort=0)
    assert (offered or tactic == "generic") and engine.report.passed_over == []
    return engine


def top_k(element="float"):
    return model(f"({element}[b,n] x, int64[1] k) => (int64[b,?] at) {{ y, at = TopK(x, k) }}")


@pytest.mark.gpu
@pytest.mark.parametrize("element", ["float", "int64"])
@pytest.mark.parametrize("tactic", ["generic", "merge r512", "merge r2048", "radix i8"])
def test_sorts_are_stable(tactic, element, monkeypatch):
    engine = forced(monkeypatch, tactic, top_k(element), {"x": (1, 9000)})
    for b, n, k in [(3, 1, 1), (2, 70, 70), (2, 513, 0), (2, 2049, 2049), (1, 4700, 600), (0, 5, 2)]:
        x = (whole(b, n, below=n // 2 + 1) - n // 4) * (2**40 + 12345)
        x = x.astype(np.float32) if element == "float" else x
        wanted = np.argsort(-x, kind="stable")[:, :k]
        assert_close(engine.run({"x": x, "k": np.int64([k])}), {"at": wanted})


@pytest.mark.gpu
@pytest.mark.parametrize(("tactic", "k", "opt"), [("select s4096", 20, 9000), ("select s4096 twice", 300, 20_000)])
def test_a_select_settles_ties_by_position(tactic, k, opt, monkeypatch):
    made = model(f"(float[b,n] x) => (int64[b,{k}] at) {{ y, at = TopK(x, k) }}", {"k": np.int64([k])})
    engine = forced(monkeypatch, tactic, made, {"x": (1, opt)})
    for x in (noise(2, 4100), whole(1, 8500, below=3, dtype=np.float32), np.zeros((1, 700), np.float32), noise(2, k)):
        assert_close(engine.run({"x": x}), {"at": np.argsort(-x, kind="stable")[:, :k]})


@pytest.mark.gpu
def test_short_rows_share_a_block(monkeypatch):
    made = model("(float16[b,45] x) => (int64[b,7] at) { y, at = TopK<largest=0>(x, k) }", {"k": np.int64([7])})
    x = whole(19, 45, below=30, dtype=np.float16)
    x[::2, 3], x[1::2, :41] = -np.inf, np.nan
    got = forced(monkeypatch, "merge", made, {"x": (9, 45)}).run({"x": x})
    assert_close(got, {"at": np.argsort(x, kind="stable")[:, :7]})


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["generic", "merge r512"])
def test_keys_of_several_words(tactic, monkeypatch):
    made = model("(int64[n,3] x) => (int64[?,3] y, int64[?] i, int64[?] j) { y, i, j = Unique<axis=0>(x) }")
    inputs = {"x": whole(1100, 3, below=6) - 2}
    assert_close(forced(monkeypatch, tactic, made, {"x": (900, 3)}).run(inputs), reference(made, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["generic", "scan g1", "scan g32", "scan g256"])
def test_scans_along_a_middle_axis(tactic, monkeypatch):
    made = model(
        """(int64[a,n,b] x, float[a,n,b] signs) => (int64[a,n,b] y, float[a,n,b] z) {
        y = CumSum<exclusive=1, reverse=1>(x, axis) z = CumProd(signs, axis) }""",
        {"axis": np.int64(1)},
        opset=26,
    )
    engine = forced(monkeypatch, tactic, made, {"x": (2, 300, 4), "signs": (2, 300, 4)})
    for shape in [(2, 1, 3), (1, 0, 2), (2, 77, 3), (1, 8300, 2)]:
        x, signs = whole(*shape, below=2**60), 2 * whole(*shape, below=2, dtype=np.float32) - 1
        wanted = {"y": x[:, ::-1].cumsum(1)[:, ::-1] - x, "z": signs.cumprod(1)}
        assert_close(engine.run({"x": x, "signs": signs}), wanted, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["generic", "scan g1", "scan g32", "scan g256"])
def test_running_maxima(tactic, monkeypatch):
    made = model("(float[a,n,b] x) => (float[a,n,b] y, int64[a,n,b] at) { y, at = mmcv.cummax<dim=1>(x) }")
    engine = forced(monkeypatch, tactic, made, {"x": (2, 300, 4)})
    for shape in [(2, 1, 3), (1, 0, 2), (1, 8300, 2)]:
        y = np.maximum.accumulate(x := noise(*shape), 1)
        at = np.maximum.accumulate((x == y) * np.arange(shape[1])[:, None], 1)
        assert_close(engine.run({"x": x}), {"y": y, "at": at}, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("element", "dtype", "tolerance"), [("float", np.float32, 1e-6), ("float16", np.float16, 1e-3)]
)
def test_scans_by_vectors(element, dtype, tolerance, monkeypatch):
    made = model(f"({element}[b,20004] x) => ({element}[b,20004] y) {{ y = CumSum(x, axis) }}", {"axis": np.int64(1)})
    x = abs(noise(2, 20_004, dtype=dtype))
    got = forced(monkeypatch, "scan g256 i4 v4", made, {"x": x.shape}).run({"x": x})
    assert_close(got, {"y": x.cumsum(1, np.float64).astype(dtype)}, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("tactic", ["generic", "scan g32", "scan g256"])
def test_compaction(tactic, width, monkeypatch):
    made = model(f"(bool[n,{width}] x) => (int64[2,?] y) {{ y = NonZero(x) }}")
    engine = forced(monkeypatch, tactic, made, {"x": (900, width)})
    for n, below in [(0, 2), (1, 1), (300, 9), (17_000 // width, 2)]:
        x = whole(n, width, below=below) > 0
        assert_close(engine.run({"x": x}), {"y": np.int64(x.nonzero()).reshape(2, -1)})


SUPPRESSION = """(float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] floor) => (int64[?,3] kept) {
    kept = NonMaxSuppression(boxes, scores, most, overlap, floor) }"""


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["generic", "sweep g256 m0", "sweep g512 m", "radix", "merge r512", "outgrown"])
def test_suppression(tactic, monkeypatch):
    if tactic == "outgrown":  # The mask covers only the first 1,024 candidates.
        monkeypatch.setattr("tactica.backends.cuda.irregular.suppress._MASK_BITS", 1024**2)
        tactic = "sweep g256 m1024"
    made = model(SUPPRESSION, {"overlap": np.float32([0.3])})
    engine = forced(monkeypatch, tactic, made, {"boxes": (1, 9000, 4), "scores": (1, 1, 9000)})
    for b, c, n, most, floor in [(2, 2, 50, 7, 0), (1, 1, 50, 9, 99), (1, 2, 1400, 2**62, -1.5), (1, 1, 700, 150, -9)]:
        boxes = abs(noise(b, n, 4)) * np.float32([9, 9, 2, 2])
        boxes[..., 2:] += boxes[..., :2]
        scores = noise(b, c, n, seed=1).round(1)
        inputs = {"boxes": boxes, "scores": scores, "most": np.int64([most]), "floor": np.float32([floor])}
        assert_close(engine.run(inputs), reference(made, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("tactic", ["scatter merge", "scatter radix"])
def test_a_sorted_scatter_adds_in_order_bit_for_bit(tactic, element, dtype, monkeypatch):
    made = model(f"""({element}[300,8] x, int64[n,8] i, int64[n,1] j, {element}[n,8] u)
        => ({element}[300,8] y, {element}[300,8] z) {{
        y = ScatterElements<reduction="add">(x, i, u)
        z = ScatterND<reduction="add">(x, j, u) }}""")
    engine = forced(monkeypatch, tactic, made, {"i": (9000, 8), "j": (9000, 1), "u": (9000, 8)})
    for n, below in [(0, 1), (1, 1), (90, 2), (1100, 600)]:
        x, u = noise(300, 8, dtype=dtype), noise(n, 8, seed=1, dtype=dtype)
        i, j, y, z = whole(n, 8, below=below) - 300, whole(n, 1, below=below) - 300, x.copy(), x.copy()
        np.add.at(y, (i, np.arange(8)), u)
        np.add.at(z, j[:, 0], u)
        assert_close(engine.run({"x": x, "i": i, "j": j, "u": u}), {"y": y, "z": z}, 0)
    with pytest.raises(tactica.Error, match="out of range"):
        engine.run({"x": x, "i": i, "j": j + 1, "u": u})["z"].sum()


@pytest.mark.gpu
@pytest.mark.parametrize(("reduction", "element"), [("add", "int64"), ("max", "int32"), ("min", "int64")])
def test_integers_are_scattered_by_atomics(reduction, element, monkeypatch):
    made = model(f"""({element}[9,2] x, int64[n,2] at, {element}[n,2] u) => ({element}[9,2] y) {{
        y = ScatterElements<reduction="{reduction}">(x, at, u) }}""")
    x, u = (whole(n, 2, below=999, dtype=element) - 500 for n in (9, 300))
    inputs = {"x": x, "at": whole(300, 2, below=8), "u": u}
    engine = forced(monkeypatch, "scatter atomics", made, {"at": (300, 2), "u": (300, 2)})
    assert_close(engine.run(inputs), reference(made, inputs))


SAMPLING = "(float[b,32,h,w] x, float[b,r,12,2] grid) => (float[b,32,r,12] y) { y = GridSample(x, grid) }"


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["channels-last tiles v1", "channels-last tiles v4", "channels-last copy"])
def test_sampling_from_a_channels_last_copy(tactic, monkeypatch):
    made = model(SAMPLING)
    engine = forced(monkeypatch, tactic, made, {"x": (2, 32, 9, 9), "grid": (2, 900, 12, 2)})
    inputs = {"x": noise(2, 32, 5, 7), "grid": noise(2, 3, 12, 2)}
    assert_close(engine.run(inputs), reference(made, inputs))


TUNED = {
    "sort": ("(float[2,20000] x) => (int64[2,100] at) { y, at = TopK(x, k) }", {"k": np.int64([100])}),
    "scan": ("(float[3,9000] x) => (float[3,9000] y) { y = CumSum(x, axis) }", {"axis": np.int64(1)}),
    "suppress": (
        "(float[1,1500,4] b, float[1,2,1500] s) => (int64[?,3] y) { y = NonMaxSuppression(b, s, most, half, half) }",
        {"most": np.int64([1000]), "half": np.float32([0.5])},
    ),
    "scatter": (
        """(float[500,4] x, int64[9000,1] at, float[9000,4] u) => (float[500,4] y) {
        y = ScatterND<reduction="add">(x, at, u) }""",
        {},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TUNED)
def test_the_tuner_checks_and_times_them(name):
    engine = tactica.build(model(*TUNED[name]), device="cuda", effort=2)
    steps = tools.inspect(engine, measure=False).targets[0].plans[0].steps
    (step,) = [step for step in steps if step.kind == name]
    assert engine.report.passed_over == [] and step.tuned_ms and step.beaten


@pytest.mark.parametrize(("name", "card"), list(zip(TUNED, ["sm_75", "sm_90", "sm_75", "sm_120"], strict=True)))
def test_with_no_gpu_they_compile_and_are_taken(name, card):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC; install the test-kernels extra")
    engine = tactica.build(model(*TUNED[name]), device="cpu", targets=[card])
    (plan,) = next(one for one in tools.inspect(engine, measure=False).targets if one.architecture == card).plans
    assert engine.report.passed_over == []
    assert [step.tactic.split()[0] for step in plan.steps if step.kind == name] == ["cuda"]
