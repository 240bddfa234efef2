"""Files as people have them: those that build, and those that are refused with their cause."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, check, model, noise, reference

import tactica
from tactica.importer import convert, registry  # noqa: F401  (`convert` fills the registry)
from tactica.onnx_model import reader

X, W = noise(3, 40), noise(40, 40)


def dense():
    return model("(float[N,40] x) => (float[N,40] y) { h = MatMul(x, w) r = Relu(h) y = Add(r, x) }", {"w": W})


def assert_is_dense(made, device, rows=(3, 1), x="x", y="y"):
    engine = tactica.build(made, device=device, precision="fp32", effort=0)
    for given in (noise(count, 40) for count in rows):
        assert_close(engine.run({x: given}), {y: np.maximum(given @ W, 0) + given})
    return engine


def refusal(source):
    with pytest.raises(tactica.ModelError) as raised:
        tactica.build(source, device="cpu")
    return str(raised.value)


def test_nodes_may_come_in_any_order(device):
    made = dense()
    made.graph.node.reverse()
    assert_is_dense(made, device)


def test_recorded_shapes_and_types_are_not_believed(device):
    made = dense()
    made.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.INT8, [1, 7, 7]))
    made.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 1000]))
    assert assert_is_dense(made, device).outputs[0].shape == (None, 40)


@pytest.mark.parametrize("dim", [-1, 0, "?", "", None, "2*batch + 1"])
def test_a_dynamic_dim_may_be_written_in_any_way(dim, device):
    made = dense()
    made.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [dim, 40]))
    assert_is_dense(made, device)


def test_a_dim_written_as_0_may_really_have_to_be_0(device):
    made = model("(float[0,3] x) => (y) { y = MatMul(w, x) }", {"w": noise(2, 0)})
    got = tactica.build(made, device=device, effort=0).run({"x": noise(0, 3)})
    assert got["y"].tolist() == [[0, 0, 0]] * 2


def test_initializers_listed_as_inputs_are_weights(device):
    made = dense()
    made.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [40, 40]))
    assert [spec.name for spec in assert_is_dense(made, device).inputs] == ["x"]


@pytest.mark.parametrize(
    "name", ["/a.b/c:0", "0", " ", "入力 ✓", '"*/ #error\n{0} {', "%s\\", "s0", "a\0b", "n" * 5000]
)
def test_any_text_is_a_name(name, device, tmp_path):
    made = dense()
    graph = made.graph
    for node in graph.node:
        node.name = name
        node.input[:], node.output[:] = ([name + own for own in names] for names in (node.input, node.output))
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = name + item.name
    assert_is_dense(made, device, x=name + "x", y=name + "y").save(tmp_path / "engine")
    assert list(tactica.load(tmp_path / "engine", device).run({name + "x": X})) == [name + "y"]


def test_a_name_need_not_be_utf8(device):
    made = model("(float[N,40] xQQ) => (float[N,40] y) { hQQ = MatMul(xQQ, wQQ) r = Relu(hQQ) y = Add(r, xQQ) }")
    made.graph.initializer.append(helper.make_tensor("wQQ", TensorProto.FLOAT, W.shape, W.flatten()))
    content = made.SerializeToString()
    for name in (b"xQQ", b"hQQ", b"wQQ"):
        content = content.replace(b"\x03" + name, b"\x03" + name[:1] + b"\xe9\xff")
    assert_is_dense(content, device, x="x\\xe9\\xff")


def test_the_callers_model_is_left_as_it_was():
    made = model("(bool c) => (float[40,40] y) { y = If(c) <then_branch = a () => (p) { p = Neg(w) }, "
                 "else_branch = b () => (q) { q = Abs(w) }> }")  # fmt: skip
    for branch in made.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(W, "w"))
    before = made.SerializeToString()
    assert len(reader.read(made).weights) == 2
    assert made.SerializeToString() == before


def test_sparse_weights_are_read(device):
    made = model("(float[2,3] x) => (float[2,3] y) { h = Add(x, flat) y = Mul(h, paired) }")
    values = np.float32([5, 7])
    flat, paired = (
        helper.make_sparse_tensor(numpy_helper.from_array(values, name), numpy_helper.from_array(np.int64(at)), [2, 3])
        for name, at in (("flat", [1, 5]), ("paired", [[0, 1], [1, 0]]))
    )
    made.graph.sparse_initializer.append(flat)
    made.graph.node.insert(0, helper.make_node("Constant", [], ["paired"], sparse_value=paired))
    got = tactica.build(made, device=device, effort=0).run({"x": np.ones((2, 3), np.float32)})
    assert got["y"].tolist() == [[0, 30, 0], [7, 0, 0]]


def test_a_file_gives_the_same_as_its_proto(tmp_path, device):
    weights = {"a": np.float16([1, 2, 3]), "b": np.int8([4, 5, 6]), "c": np.float64([7, 8, 9]), "e": np.float32([])}
    made = model("(float[3] x) => (double[3] y, float[?] z) { p = Cast<to=11>(a) q = Cast<to=11>(b) "
                 "y = Sum(p, q, c) z = Concat<axis=0>(x, e) }", weights)  # fmt: skip
    onnx.save(made, tmp_path / "m.onnx")
    inputs = {"x": noise(3)}
    check(made, inputs, device=device)
    assert_close(tactica.build(tmp_path / "m.onnx", device=device, effort=0).run(inputs), reference(made, inputs))


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, "content")
    return content.getvalue()


def prefixed(form, header):
    text = json.dumps(header).encode()
    return struct.pack(form, len(text)) + text


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 102146206\n"
WRONG_FILES = {
    "pointer": (POINTER.encode(), "Git LFS pointer", "git lfs pull"),
    "pointer from Windows": (POINTER.replace("\n", "\r\n").encode("utf-8-sig"), "Git LFS pointer", "git lfs pull"),
    "page": (b"\n\n\n<!DOCTYPE html>\n<html lang='en'>", "HTML page", "/resolve/"),
    "bare page": (b"<HTML><HEAD><TITLE>302 Moved</TITLE>", "HTML page", "Download"),
    "server's text": (b"Entry not found", "'Entry not found'", "address"),
    "server's JSON": (b'{"error":"Invalid username or password."}', "Invalid username", "address"),
    "checkpoint": (zipped("best/data.pkl", "best/data/0"), "PyTorch checkpoint", "torch.onnx.export"),
    "old checkpoint": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint", "torch.onnx.export"),
    "safetensors": (prefixed("<Q", {"w": {"dtype": "F32"}}) + bytes(16), "safetensors", "Export"),
    "plan": (b"ftrt" + bytes(60), "TensorRT plan", "ONNX model that it was made from"),
    "old plan": (b"ptrt" + bytes(60), "TensorRT plan", "ONNX model that it was made from"),
    "Ultralytics' plan": (prefixed("<i", {"names": ["cat"] * 900}) + b"ftrt" + bytes(60), "TensorRT plan", "ONNX"),
    "engine": (b"TACTICA\0" + bytes(60), "tactica engine", "tactica.load"),
    "zip": (zipped("model.onnx"), "zip archive", "Unpack"),
    "gzip": (gzip.compress(dense().SerializeToString()), "compressed", "Unpack"),
    "text form": (onnx.printer.to_text(dense()).encode(), "text form", "onnx.save"),
    "empty": (b"", "empty", "again"),
    "zeros": (bytes(9000), "unfinished download", "again"),
    "filled with zeros": (dense().SerializeToString()[:3000].ljust(9000, b"\0"), "truncated", "again"),
    "copied as text": (dense().SerializeToString().replace(b"\n", b"\r\n"), "damaged", "again"),
    "a tensor": (numpy_helper.from_array(W).SerializeToString(), "no graph", "again"),
    "anything else": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not an ONNX model", "PNG"),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_wrong_file_is_refused_with_its_cause_and_remedy(kind, tmp_path):
    content, cause, remedy = WRONG_FILES[kind]
    (tmp_path / "m.onnx").write_bytes(content)
    from_file = refusal(tmp_path / "m.onnx")
    assert "m.onnx" in from_file
    for message in (from_file.replace(str(tmp_path), ""), refusal(content)):
        assert cause in message and remedy in message


def test_a_download_that_stops_anywhere_is_called_truncated():
    content = dense().SerializeToString()
    for length in (*range(1, 200), *range(200, len(content), 97), *range(len(content) - 80, len(content))):
        assert "truncated" in refusal(content[:length]), length
    graph_end = len(content) - len(onnx.ModelProto(opset_import=dense().opset_import).SerializeToString())
    assert f"3,000 bytes of at least {graph_end:,}" in refusal(content[:3000])


def test_a_folder_a_missing_file_and_a_wrong_object_are_refused(tmp_path):
    (tmp_path / "inside.onnx").touch()
    assert "'inside.onnx'" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "not dict" in refusal({})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"raw_data": bytes(12)}, "12 bytes, but its type and shape need 6,400"),
        ({"raw_data": b""}, "no data"),
        ({"data_type": 0}, "UNDEFINED"),
        ({"data_type": TensorProto.COMPLEX64}, "6,400 bytes, but its type and shape need 12,800"),
    ],
)
def test_a_broken_weight_is_named(change, cause):
    made = dense()
    for field, value in change.items():
        setattr(made.graph.initializer[0], field, value)
    for message in (refusal(made), refusal(made.SerializeToString())):
        assert "'w'" in message and cause in message


def test_what_a_model_leaves_undeclared_is_not_guessed():
    made = dense()
    made.opset_import[0].domain = "acme"
    assert "no opset of the default domain" in refusal(made)
    made = dense()
    made.graph.input[0].ClearField("type")
    assert "input 'x' has no type" in refusal(made)


def test_unknown_operators_are_listed_together_with_their_nodes(monkeypatch):
    monkeypatch.delitem(registry.LOWERINGS, ("", "Mish"), raising=False)
    made = model(
        """(float[2] x, bool c) => (float[2] y) {
            [first] a = acme.Swirl(x)
            [second] b = acme.Swirl(a)
            [too_new] g = Mish(b)
            [outer] y = If(c) <then_branch = t () => (p) { [inner] p = Twirl(g) },
                               else_branch = e () => (q) { q = acme.Wrapped(g) }>
        }
        <domain: "acme", opset_import: ["acme" : 1]> Wrapped (i) => (o) { [called] o = acme.Whirl(i) }""",
        opset=13,
        imports=', "acme" : 1',
    )
    assert refusal(made).splitlines()[1:5] == [
        "  acme::Swirl: 'first', 'second'",
        "  Mish (it needs a newer opset, and the model imports opset 13): 'too_new'",
        "  Twirl: 'inner'",
        "  acme::Whirl: 'called'",
    ]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, n)", "one type, but are float32 and int64"),
        ("y = And(x, x)", "takes bools, not float32"),
        ("y = Add(x)", "lacks its input B"),
        ("y = Relu(x, x)", "at most 1"),
        ("y, z = Relu(x)", "2 outputs"),
        ("y = Concat(x, x)", "lacks its attribute 'axis'"),
        ("y = Relu<slope = 2.0>(x)", "attribute 'slope'"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' is of type FLOAT, not INT"),
        ("y = Softmax<axis = 4>(x)", "axis 4 is out of range"),
        ("y = DepthToSpace<blocksize = 2>(x)", "rank"),
        ("y = MatMul(x, x)", "3 and 2"),
        ("y = Relu(ghost)", "reads 'ghost'"),
        ("y = Relu(x) y = Neg(x)", "produces 'y'"),
        ("x = Relu(n) y = Neg(x)", "produces 'x'"),
    ],
)
def test_an_invalid_node_is_refused_by_name(nodes, cause):
    message = refusal(model(f"(float[2,3] x, int64[2,3] n) => (y) {{ [culprit] {nodes} }}"))
    assert "'culprit'" in message and cause in message
