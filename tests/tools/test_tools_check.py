# ruff: noqa: E501
import json
import shlex

import numpy as np
import onnx
import pytest
from support import model, noise

import tactica
from tactica import tools
from tactica.importer import registry
from tactica.tools import comparing


def pyramid():
    return model("""(float[1,1,h,w] frame, float[1,1,h,w] grid) => (float[1,1,h,w] y) {
        small = AveragePool<kernel_shape=[8,8], strides=[8,8]>(frame)
        moved = Add(small, grid)
        scales = Constant<value=float[4] {1,1,8,8}>()
        large = Resize(moved, , scales)
        y = Concat<axis=1>(large, frame) }""")


def layers():
    """Tanh is in the middle, beside a branch that does not matter."""
    return model(
        """(float[n,4] x) => (float[n,4] y, float[n,4] z) {
        a = MatMul(x, w)  b = Relu(a)  z = Abs(b)  c = Add(b, x)  d = Tanh(c)  e = Mul(d, d)  y = MatMul(e, w) }""",
        {"w": noise(4, 4)},
    )


def break_operator(monkeypatch, name, lower):
    registry.find("", name, 18)
    monkeypatch.setitem(registry.LOWERINGS, ("", name), {1: lower})


def test_states_shapes_and_relations_in_the_models_names():
    report = tools.check(pyramid())
    assert report.ok
    assert [tensor.shape for tensor in report.inputs] == [(1, 1, "h", "w"), (1, 1, "h/8", "w/8")]
    assert report.outputs[0].shape == (1, 2, "h", "w")
    assert [relation.text for relation in report.relations] == [
        "`grid` must be 1/8 of `frame` on axes 2 and 3",
        "`frame` must be a multiple of 8 on axes 2 and 3",
    ]
    assert "Add" in report.relations[0].node
    assert sum("stands for" in note for note in report.notes) == 2
    assert any("records output 'y'" in note for note in report.notes)


@pytest.mark.parametrize(
    ("text", "relation"),
    [
        ("(float[a] p, float[b] q, float[c] r) => (float[?] y) { j = Concat<axis=0>(p, q)  y = Add(j, r) }", "`r` must be p.shape[0] + q.shape[0] on axis 0"),
        ("(float[m,k] p, float[j,n] q) => (float[m,n] y) { y = MatMul(p, q) }", "axis 0 of `q` must match axis 1 of `p`"),
        ("(float[n] p) => (float[?,6] y) { s = Constant<value=int64[2] {-1,6}>()  y = Reshape(p, s) }", "`p` must be a multiple of 6 on axis 0"),
        ("(float[n] p) => (float y) { i = Constant<value=int64 {9}>()  y = Gather(p, i) }", "`p` must be at least 10 on axis 0"),
    ],
)  # fmt: skip
def test_puts_each_kind_of_need_into_words(text, relation):
    assert [one.text for one in tools.check(model(text)).relations] == [relation]


@pytest.mark.parametrize("limit", [77, 512, 4000, 32768])
def test_finds_the_length_of_a_position_table(limit):
    text = """(float[n] x) => (float[n] y) {
        zero = Constant<value=int64[1] {0}>()  n = Shape(x)  p = Slice(table, zero, n)  y = Add(x, p) }"""
    report = tools.check(model(text, {"table": noise(limit)}))
    assert [one.text for one in report.relations] == [f"`x` must be at most {limit} on axis 0"]
    assert report.proposed_profile["x"][2] <= (limit,)


def test_the_proposed_profile_builds_and_runs_at_every_point(device):
    profile = tools.check(pyramid()).proposed_profile
    engine = tactica.build(pyramid(), [profile], device=device, effort=0)
    assert len({profile["frame"][at] for at in range(3)}) == 3
    for at in range(3):
        assert engine.run({name: noise(*three[at]) for name, three in profile.items()})["y"].shape[1] == 2


def test_a_profile_is_tested_at_min_opt_and_max(cli, tmp_path):
    onnx.save(pyramid(), path := tmp_path / "m.onnx")
    points = (
        "--min",
        "frame:1x1x12x8",
        "--opt",
        "frame:1x1x64x64,grid:1x1x8x8",
        "--max",
        "frame:1x1x64x64,grid:1x1x64x64",
    )
    result = cli("check", path, *points, "--min", "grid:1x1x1x1", "--json")
    verdicts = json.loads(result.out)["profiles"]
    assert result.status == 1
    assert [one["ok"] for one in verdicts] == [False, True, False]
    assert "`frame` must be a multiple of 8 on axes 2 and 3" in verdicts[0]["broken"]
    assert verdicts[2]["broken"] == ["`grid` must be 1/8 of `frame` on axes 2 and 3"]
    assert "must be 1/8" in cli("check", path, "--shape", "frame:1x1x16x16,grid:1x1x4x4").out


def test_a_size_that_broadcasts_is_accepted():
    assert tools.check(pyramid(), shapes={"frame": (1, 1, 16, 16), "grid": (1, 1, 1, 1)}).ok


@pytest.mark.parametrize(
    ("made", "options", "words"),
    [
        (model("(float[2,3] a, float[4,5] b) => (float[2,5] y) { y = MatMul(a, b) }"), {}, "MatMul"),
        (model("(float[2] a) => (float[2] y) { y = org.Swirl(a) }", imports=', "org" : 1'), {}, "org::Swirl"),
        (model("(float[] a) => (float[] y) { y = Relu(a) }"), {}, "rank of input 'a'"),
        (model("(float[2] a) => (float[2] y) { b = Add(a, y)  y = Relu(b) }"), {"run": True}, "cycle"),
        (layers(), {"shapes": {"q": (1, 4)}}, "'q', which is not an input"),
        (layers(), {"shapes": {"x": (1, 5)}}, "must be 4"),
        (layers(), {"profiles": [{"x": ((2, 4), (1, 4), (3, 4))}]}, "in that order"),
    ],
)
def test_a_fault_of_the_model_or_the_call_is_a_problem(made, options, words):
    report = tools.check(made, **options)
    assert not report.ok
    assert words in report.problems[0]


@pytest.mark.parametrize("reference", comparing.REFERENCES)
def test_a_right_result_passes(device, reference):
    report = tools.check(layers(), run=True, device=device, reference=reference, effort=0)
    assert (report.ok, report.reference, report.departure) == (True, reference, None)
    assert [run.shapes["x"][0] for run in report.runs] == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "(seq(float[n]) s) => (float[?] y) { y = ConcatFromSequence<axis=0>(s) }",
        "(float[n,4] x) => (seq(float[?,4]) y) { y = SplitToSequence(x) }",
        "(optional(float[n]) x) => (bool y) { y = OptionalHasElement(x) }",
        "(float[1,1,h,w] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, , s) }",
        "(float[QQQQ] x) => (float[QQQQ] y) { QQQQ = Relu(x)  y = Abs(QQQQ) }",
    ],
)
def test_runs_containers_shape_inputs_and_names_that_are_not_utf8(text):
    report = tools.check(model(text).SerializeToString().replace(b"QQQQ", b"\xff\xfeab"), run=True, device="cpu")
    assert report.ok and report.runs, report.problems


def test_onnxs_reference_is_read_rightly_through_an_optional():
    made = model("(float[3] x) => (float[3] y) { o = Optional(x) e = OptionalGetElement(o) y = Neg(e) }")
    assert tools.check(made, run=True, reference="onnx").ok


def test_noise_is_held_still_so_that_what_follows_is_compared(monkeypatch):
    noisy = model("(float[8] x) => (float[8] y) { r = RandomNormalLike(x)  s = Add(x, r)  y = Tanh(s) }")
    assert tools.check(noisy, run=True, device="cpu").ok
    break_operator(monkeypatch, "Tanh", lambda g, x: x)
    assert tools.check(noisy, run=True, device="cpu").departure.operator == "Tanh"


@pytest.mark.parametrize("lower", [lambda g, x: g.map(lambda v: v * 0.5, x), lambda g, x: {}["crash"]])
def test_names_the_first_wrong_node_and_reduces_to_it(cli, tmp_path, monkeypatch, lower):
    onnx.save(layers(), path := tmp_path / "m.onnx")
    before = path.read_bytes()
    with monkeypatch.context() as broken:
        break_operator(broken, "Tanh", lower)
        result = cli("check", path, "--reduce", "--device", "cpu", "--opt", "x:3x4", "--json")
        report = json.loads(result.out)
        again = shlex.split(report["reduced"]["command"])[1:]
        assert (result.status, report["departure"]["operator"]) == (1, "Tanh")
        assert "The first node that departs" in cli(*again).out
    reduced = onnx.load(tmp_path / "m.reduced.onnx")
    onnx.checker.check_model(reduced)
    assert [node.op_type for node in reduced.graph.node] == ["Tanh"]
    assert cli(*again).status == 0
    assert path.read_bytes() == before


def test_reduce_never_writes_over_the_model(cli, tmp_path):
    onnx.save(layers(), path := tmp_path / "m.onnx")
    assert cli("check", path, "--reduce", "-o", path).status == 2
    assert "nothing was written" in cli("check", path, "--reduce", "--device", "cpu").out
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_inputs_that_no_reference_takes_are_not_a_pass():
    picked = model("(int64[2] i) => (float[2] y) { y = Gather(t, i) }", {"t": noise(3)})
    report = tools.check(picked, inputs={"i": np.array([0, 7])}, run=True, device="cpu")
    assert not report.ok
    assert "Nothing could be compared" in report.problems[0]


@pytest.mark.parametrize(
    ("got", "wanted", "agrees"),
    [
        ([1.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], True),
        ([1.0, np.nan], [1.0, 2.0], False),
        ([np.inf], [-np.inf], False),
        ([-3e38, 2.0], [-3e38, 1.0], False),
        ([1e-9], [0.0], True),
        ([1, 2], [1, 3], False),
        ([[1.0]], [1.0], False),
    ],
)
def test_what_counts_as_the_same_result(got, wanted, agrees):
    assert comparing.difference("y", np.array(got), np.array(wanted), 1e-4).agrees == agrees


def test_a_run_reaches_each_end_of_a_range_that_is_given_for_one_dim(device):
    made = model("(float[batch,n] x) => (float[batch,n] y) { y = Relu(x) }")
    found = tools.check(made, [{"batch": (1, 3, 8)}], run=True, device=device)
    assert found.ok and [run.shapes["x"][0] for run in found.runs][:3] == [3, 1, 8]


def test_a_run_is_built_for_the_profile_that_build_would_take(monkeypatch):
    made = model("(float[batch,n] x, float[m] z) => (float[batch,n] y, float[m] w) { y = Relu(x) w = Relu(z) }")
    profiles, build, built = [{"batch": (4, 6, 8), "z": (None, (7,), None)}], tactica.api.build, []
    monkeypatch.setattr(tactica.api, "build", lambda *args, **named: built.append(build(*args, **named)) or built[-1])
    assert tools.check(made, profiles, run=True, device="cpu", precision="fp32").ok
    assert [engine.profiles for engine in built] == [build(made, profiles, "cpu").profiles]
