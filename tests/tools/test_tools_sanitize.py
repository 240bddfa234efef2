# ruff: noqa: E501
import json
import os

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica import tools
from tactica.onnx_model import graphs, model_files
from tactica.tools import comparing
from tactica.tools.sanitizing import pruning


def ints(*values):
    return np.array(values, np.int64)


def operators(made):
    return [node.op_type for node in graphs.walk(made.graph.node)]


def sanitized(made, *runs, **options):
    """Also holds the result against the original, at inputs that sanitize has not seen."""
    before = made.SerializeToString()
    result = tools.sanitize(made, **options)
    assert made.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    for inputs in runs:
        assert_close(reference(result.model, inputs), reference(made, inputs))
    return result.model


def heads():
    """Splits an axis as exporters do."""
    return model(
        """(float[batch,length,8] x) => (float[batch,length,2,4] y) {
        s = Shape(x)  i = Constant<value=int64 {0}>()  j = Constant<value=int64 {1}>()
        b = Gather(s, i)  t = Shape(x)  n = Gather(t, j)  b1 = Unsqueeze(b, zero)  n1 = Unsqueeze(n, zero)
        target = Concat<axis=0>(b1, n1, tail)  r = Reshape(x, target)  same = Identity(r)  dead = Exp(x)
        two = Add(one, one)  y = Mul(same, two) }""",
        {"zero": ints(0), "tail": ints(2, 4), "one": np.float32(1)},
    )


def test_shape_arithmetic_goes_and_dynamic_dims_stay():
    result = sanitized(heads(), *({"x": noise(*shape, 8)} for shape in ((1, 1), (5, 7), (0, 3), (2, 0))))
    assert operators(result) == ["Reshape", "Mul"]
    assert graphs.declared_shape(result.graph.output[0]) == ("batch", "length", 2, 4)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Transpose<perm=[1,0]>(x)  b = Transpose<perm=[1,0]>(a)  y = Relu(b)", ["Relu"]),
        ("a = Cast<to=11>(x)  b = Cast<to=1>(a)  y = Relu(b)", ["Relu"]),
        ("a = Cast<to=6>(x)  y = Cast<to=1>(a)", ["Cast", "Cast"]),
        ("a = Mul(one, x)  b = Dropout(a)  y = Sub(nil, b)", ["Sub"]),
        ("a = Unsqueeze(x, zero)  b = Squeeze(a, zero)  y = Relu(b)", ["Relu"]),
        ("a = Relu(x)  b = Relu(x)  y = Add(a, b)", ["Relu", "Add"]),
        ("s = Shape(x)  a = Expand(x, s)  y = Relu(a)", ["Relu"]),
        ("y = Slice(x, last, before, zero, last)", ["Slice"]),
        ("a = Slice(x, zero, end, zero)  y = Relu(a)", ["Relu"]),
        ("a = Concat<axis=0>(x, x)  y = Concat<axis=0>(a, x)", ["Concat"]),
        ("a = MatMul(x, w)  y = Add(bias, a)", ["Gemm"]),
        ("y = Identity(x)", ["Identity"]),
        ("y = Add(w, w)", ["Identity"]),
        ("c = Less(nil, one)  y = If<then_branch = t () => (float[?,4] r) { r = Relu(x) }, else_branch = e () => (float[?,4] r) { r = Neg(x) }>(c)", ["Relu"]),
    ],
)  # fmt: skip
def test_each_rule_keeps_the_result(body, left):
    weights = {"one": np.float32(1), "nil": np.float32(0), "w": noise(4, 4), "bias": noise(4)}
    weights |= {"zero": ints(0), "last": ints(-1), "end": ints(2**63 - 1), "before": ints(-(2**63))}
    made = model(f"(float[n,4] x) => (float[?,4] y) {{ {body} }}", weights)
    assert operators(sanitized(made, {"x": 3 * noise(7, 4)})) == left


def test_dims_are_not_taken_to_be_equal_for_their_names_or_for_meeting_in_a_broadcast():
    made = model("(float[n] a, float[n] b) => (float[?] y) { c = Add(a, b)  s = Shape(c)  y = Expand(a, s) }")
    assert "Expand" in operators(sanitized(made, {"a": noise(1), "b": noise(5)}))


def test_nothing_is_folded_from_a_rank_that_the_sizes_decide():
    made = model("(float[n,3] x) => (int64[?] y) { s = Squeeze(x)  y = Shape(s) }")
    assert "Shape" in operators(sanitized(made, {"x": noise(1, 3)}, {"x": noise(2, 3)}))


def test_padding_and_normalization_move_into_a_convolution():
    weights = {"w": noise(3, 2, 3, 3), "pads": ints(0, 0, 1, 2, 0, 0, 1, 0), "k": noise(3, 1, 1)}
    weights |= {name: noise(3, seed=at) ** 2 + 0.5 for at, name in enumerate("gbmv")}
    text = "p = Pad(x, pads)  c = Conv(p, w)  n = BatchNormalization(c, g, b, m, v)  y = Mul(k, n)"
    inputs = {"x": noise(2, 2, 5, 6)}
    assert operators(sanitized(model(f"(float[n,2,h,w] x) => (float[n,3,?,?] y) {{ {text} }}", weights), inputs)) == [
        "Conv"
    ]
    shared = model(f"(float[n,2,h,w] x) => (float[n,3,?,?] y, float[n,3,?,?] c) {{ {text} }}", weights)
    assert operators(sanitized(shared, inputs)) == ["Conv", "BatchNormalization", "Mul"]


def test_a_loops_body_is_simplified_and_may_shadow_names():
    made = model(
        """(float[3] x, int64 n) => (float[3] y) {
        alias = Identity(x)
        y = Loop<body = b (int64 i, bool go, float[3] alias) => (bool more, float[3] next) {
            more = Identity(go)  two = Add(one, one)  same = Identity(alias)  next = Mul(same, two) }>(n, , alias) }""",
        {"one": np.float32(1)},
    )
    assert sorted(operators(sanitized(made, {"x": noise(3), "n": np.array(3)}))) == ["Identity", "Loop", "Mul"]


def test_noise_quantizers_and_huge_constants_stay_nodes():
    made = model(
        """(float[4] x) => (float[4] y, float[?] big) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  w = DequantizeLinear(q, scale)
        y = Sum(a, b, w)  big = ConstantOfShape(count) }""",
        {"q": np.arange(4, dtype=np.int8), "scale": np.float32(0.5), "count": ints(1000)},
    )
    assert operators(sanitized(made, largest_fold=1024)) == operators(made)


def test_a_plugin_is_kept_and_what_feeds_it_is_simplified_and_checked():
    made = heads()
    made.opset_import.add(domain="trt", version=1)
    made.graph.node.append(onnx.helper.make_node("OwnNMS_TRT", ["y"], ["boxes"], "nms", domain="trt"))
    made.graph.output[0].name = "boxes"
    result = tools.sanitize(made)
    assert operators(result.model) == ["Reshape", "Mul", "OwnNMS_TRT"]
    assert result.verification.shapes
    assert "'boxes'" in result.verification.caveat


def test_order_recorded_shapes_and_misleading_names_are_repaired():
    made = model("""(float[1,1,h,8] x, float[1,1,h,4] half) => (float[9,9] y) <float[7] p> {
        y = Concat<axis=1>(p, half)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  }""")
    made.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    made.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 0
    graph = sanitized(made).graph
    assert [node.op_type for node in graph.node] == ["MaxPool", "Concat"]
    assert graphs.declared_shape(graph.input[1]) == ("half_dim0", 1, "half_dim2", 4)
    assert graphs.declared_shape(graph.output[0])[1::2] == (2, 4)
    assert len(graphs.declared_shape(graph.value_info[0])) == 4


@pytest.mark.parametrize("has_onnxruntime", [True, False])
def test_a_wrong_rewrite_is_caught_and_nothing_is_written(tmp_path, monkeypatch, has_onnxruntime):
    monkeypatch.setattr(comparing, "has_onnxruntime", lambda: has_onnxruntime)
    assert tools.sanitize(heads()).verification.runtime == ("onnxruntime" if has_onnxruntime else "tactica")
    monkeypatch.setitem(pruning._NEUTRAL, "Mul", 2)
    with pytest.raises(tactica.Error, match="would not compute the same"):
        tools.sanitize(heads(), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_given_inputs_are_never_left_out_of_the_comparison(tmp_path):
    made = model("(float[n] x, int64[m] at) => (float[m] y) { y = Gather(x, at) }")
    assert tools.sanitize(made, inputs={"x": noise(4), "at": ints(3)}).verification.shapes[0]["x"] == (4,)
    with pytest.raises(tactica.Error, match="cannot be checked on the given inputs"):
        tools.sanitize(made, tmp_path / "out.onnx", inputs={"x": noise(4), "at": ints(9)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = MatMul(x, x)", "inner sizes"),
        ("y = Add(x)", "lacks an input"),
        ("y = Add(x, q)", "which nothing gives"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
    ],
)
def test_a_model_that_is_not_valid_is_refused(body, words):
    with pytest.raises(tactica.ModelError, match=words):
        tools.sanitize(model(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}"))


@pytest.mark.parametrize("infer_shapes", [True, False])
def test_function_calls_past_the_limit_are_refused_before_any_is_inlined(infer_shapes):
    made = model("(float[2] x) => (float[2] y) { y = own.F20(x) }")
    made.opset_import.add(domain="own", version=1)
    for level in range(21):
        body = f"t = own.F{level - 1}(x)  y = own.F{level - 1}(t)" if level else "y = Neg(x)"
        text = f'<domain: "own", opset_import: ["" : 20, "own" : 1]> F{level} (x) => (y) {{ {body} }}'
        made.functions.append(onnx.parser.parse_function(text))
    with pytest.raises(tactica.ModelError, match="limit is 200,000"):
        tools.sanitize(made, infer_shapes=infer_shapes)


def test_forms_that_onnx_ir_lacks_come_through():
    branches = "then_branch = t () => (float[1,2] a) {}, else_branch = e () => (float[1,2] r) { r = Neg(x) }"
    made = model(
        f"""(float[1,2] x, bool c) => (seq(map(int64, float)) y, float[1,2] z, float[1,2] kept) {{
        a = Add(x, w)  z = If<{branches}>(c)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[3,4]>(z)  kept = trt.Plug(x) }}"""
    )
    made.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("trt", "ai.onnx.ml"))
    made.graph.node[-1].attribute.append(packed := onnx.helper.make_attribute("packed", b"\xff\x00"))
    parts = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(ints(1))
    made.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    result = tools.sanitize(made, verify=False).model
    assert result.graph.output[0] == made.graph.output[0]
    assert list(result.graph.node[-1].attribute) == [packed]
    known = tools.sanitize(result, outputs=["z"]).model
    assert reference(known, {"x": np.float32([[1, 2]]), "c": np.array(True)})["z"].tolist() == [[1, 7]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(heads(), "m.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("--fold-constants --output out.onnx --no-onnxruntime-shape-inference", ["batch", "length", 2, 4]),
        ("--cleanup --toposort --num-passes=3 --partitioning basic --fold-size-threshold 16M -o out.onnx", ["batch", "length", 2, 4]),
        ("--override-input-shapes x:[2,3,8] -o out.onnx", [2, 3, 2, 4]),
        ("--override-inputs x:[b,3,8] -o out.onnx", ["b", 3, 2, 4]),
        ("--override-input-shapes=x:2x3x8 -o out.onnx", [2, 3, 2, 4]),
        ("out.onnx --overwrite-input-shape 2,3,8", [2, 3, 2, 4]),
        ("--outputs s dead y --exclude-outputs y -o out.onnx", [3]),
    ],
)  # fmt: skip
def test_takes_polygraphys_flags(cli, folder, flags, shape):
    result = cli("sanitize", "m.onnx", *flags.split(), "--json")
    assert json.loads(result.out)["outputs"][0]["shape"] == shape
    onnx.checker.check_model("out.onnx", full_check=True)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("", 2, "--output"),
        ("-o m.onnx", 2, "also a file that this command reads"),
        ("-o link.onnx", 2, "also a file that this command reads"),
        ("-o out.onnx --save-external-data m.onnx --external-data-size-threshold 1", 1, "would be lost"),
        ("-o out.onnx --override-input-shapes q:[1]", 1, "inputs are: 'x'"),
        ("-o out.onnx --override-input-shapes x:[1,2]", 1, "has 3 dims"),
        ("-o out.onnx --override-input-shapes x:[1,2,7]", 1, "cannot take those"),
        ("-o out.onnx --override-input-shapes x:[1,,8]", 2, "a number is missing"),
        ("-o out.onnx --outputs nothing", 1, "no tensor of the model"),
    ],
)
def test_a_wrong_call_is_refused_and_harms_nothing(cli, folder, flags, status, words):
    os.link("m.onnx", "link.onnx")
    result = cli("sanitize", "m.onnx", *flags.split())
    assert (result.status, words in result.err) == (status, True), result.err
    assert onnx.load("m.onnx") == heads()
    assert sorted(os.listdir()) == ["link.onnx", "m.onnx"]


def test_external_weights_are_read_and_written_beside_the_result(cli, folder):
    made = model("(float[n,32] x) => (float[n,32] y) { t = Transpose(w)  y = MatMul(x, t) }", {"w": noise(32, 32)})
    inputs = {"x": noise(2, 32)}
    wanted = reference(made, inputs)
    onnx.save(made, "big.onnx", save_as_external_data=True, location="out.onnx.data")
    weights = (folder / "out.onnx.data").read_bytes()
    assert "out.onnx.1.data" in cli("sanitize", "big.onnx", "-o", "out.onnx").out
    for _ in range(2):
        assert cli("sanitize", "big.onnx", "--save-external-data", "-o", "new.onnx").status == 0
    assert os.path.getsize("new.onnx.data") == len(weights)
    assert (folder / "out.onnx.data").read_bytes() == weights
    assert_close(reference(onnx.load("new.onnx"), inputs), wanted)


def test_a_model_too_large_for_one_file_is_checked_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "LARGEST_INLINE", 2000)
    made = model("(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", {"w": noise(32, 32)})
    result = tools.sanitize(made, tmp_path / "out.onnx")
    assert ([file.name for file in result.files], result.verification.runtime) == (
        ["out.onnx", "out.onnx.data"],
        "onnxruntime",
    )
    assert_close(reference(onnx.load(result.files[0]), {"x": noise(2, 32)}), reference(made, {"x": noise(2, 32)}))


def test_float16_inside_keeps_the_interface():
    made = model("(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w)  y = Relu(a) }", {"w": noise(4, 4)})
    result = sanitized(made, fp16=True)
    assert operators(result) == ["Cast", "MatMul", "Relu", "Cast"]
    assert [tensor.data_type for tensor in result.graph.initializer] == [onnx.TensorProto.FLOAT16]
    assert_close(reference(result, {"x": noise(3, 4)}), reference(made, {"x": noise(3, 4)}), 5e-3)


def test_a_size_that_data_decides_can_be_capped():
    made = model("(int64 n) => (int64[?] y) { y = Range(zero, n, one) }", {"zero": np.int64(0), "one": np.int64(1)})
    result = sanitized(made, {"n": np.array(3)}, size_bounds={"": 5})
    assert len(reference(result, {"n": np.array(9)})["y"]) == 5
