"""Weights in other files are found beside the model, and never outside its folder."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, model, noise, reference

import tactica
from tactica.onnx_model import reader

W = noise(8, 8)


@pytest.fixture
def folder(tmp_path):
    """The model's folder, with its data. A copy of the data lies outside, for a model to try to reach."""
    (tmp_path / "model").mkdir()
    for path in (tmp_path / "model" / "w.bin", tmp_path / "outside.bin"):
        W.tofile(path)
    return tmp_path / "model"


def save(folder, location="w.bin", **entries):
    made = model("(float[8,8] x) => (float[8,8] y) { y = Add(x, w) }")
    weight = made.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=W.shape)
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(made.SerializeToString())
    return folder / "m.onnx"


def refusal(source):
    with pytest.raises(tactica.ModelError) as raised:
        tactica.build(source, device="cpu")
    assert "'w'" in str(raised.value)
    return str(raised.value)


def assert_reads(path):
    np.testing.assert_array_equal(reader.read(path).weights["w"], W, strict=True)


def test_every_kind_of_tensor_may_be_external_and_the_engine_needs_none_of_the_files(tmp_path, device):
    made = model(
        """(float[8,8] x, bool c) => (float[8,8] y) {
            a = MatMul(x, w)
            k = Constant<value = float {0}>()
            b = acme.Shift(a)
            y = If(c) <then_branch = t () => (p) { p = Add(b, own) }, else_branch = e () => (q) { q = Mul(k, own) }>
        }
        <domain: "acme", opset_import: ["" : 18]> Shift (i) => (o) { s = Constant<value = float {0}>() o = Sub(i, s) }
        """,
        {"w": W},
        imports=', "acme" : 1',
    )
    for seed, node in enumerate((made.graph.node[1], made.functions[0].node[0]), 1):
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(noise(8, 8, seed=seed), f"value{seed}"))
    for seed, branch in enumerate(made.graph.node[3].attribute, 3):
        branch.g.initializer.append(numpy_helper.from_array(noise(8, 8, seed=seed), "own"))
    runs = [{"x": noise(8, 8, seed=9), "c": np.array(taken)} for taken in (True, False)]
    wanted = [reference(made, inputs) for inputs in runs]
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, location="d", size_threshold=0,
              convert_attribute=True)  # fmt: skip
    assert (tmp_path / "d").stat().st_size >= 5 * W.nbytes
    engine = tactica.build(tmp_path / "m.onnx", device=device, precision="fp32", effort=0)
    (tmp_path / "d").unlink()
    engine.save(tmp_path / "engine")
    for inputs, outputs in zip(runs, wanted, strict=True):
        assert_close(tactica.load(tmp_path / "engine", device).run(inputs), outputs)
    onnx.checker.check_model(with_weights(reader.from_parts(engine._contents.graph, engine._contents.weights)))


def with_weights(recipe):
    recipe.model.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), n) for n, w in recipe.weights.items())
    return recipe.model


def test_packed_weights_may_be_external(tmp_path):
    values = np.array([-8, 7, 3], ml_dtypes.int4)
    made = model("() => (y) { y = Cast<to=1>(w) }", opset=21)
    made.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [3], b"\x78\x03", raw=True))
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(reader.read(tmp_path / "m.onnx").weights["w"], values, strict=True)


@pytest.mark.parametrize("location", ["./w.bin", "sub/w.bin", "sub\\w.bin", "sub/../w.bin", "link.bin"])
def test_data_may_lie_anywhere_inside_the_folder(folder, location, monkeypatch):
    (folder / "sub").mkdir()
    W.tofile(folder / "sub" / "w.bin")
    (folder / "link.bin").symlink_to("sub/w.bin")
    assert_reads(save(folder, location))
    monkeypatch.chdir(folder)
    assert_reads("m.onnx")


def test_data_may_lie_beyond_four_gigabytes_at_any_alignment(folder):
    offset = 2**32 + 3
    with open(folder / "sparse.bin", "wb") as file:
        file.seek(offset)
        file.write(W.tobytes())
    assert_reads(save(folder, "sparse.bin", offset=offset, length=W.nbytes))


def test_a_model_in_hugging_faces_cache_finds_its_data(folder, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(save(folder, "model.onnx_data"))
    (snapshot / "model.onnx_data").symlink_to("../model/w.bin")
    assert_reads(snapshot / "model.onnx")


@pytest.mark.parametrize(
    "location", ["../outside.bin", "..\\outside.bin", "sub/../../outside.bin", "{root}/outside.bin", "C:\\outside.bin"]
)
def test_a_path_cannot_leave_the_folder(folder, location):
    (folder / "sub").mkdir()
    assert "outside the model's folder" in refusal(save(folder, location.format(root=folder.parent)))


@pytest.mark.parametrize("location", ["file_link", "folder_link/outside.bin", "hard_link", "sibling_link"])
def test_a_link_cannot_leave_the_folder(folder, location):
    (folder / "file_link").symlink_to("../outside.bin")
    (folder / "folder_link").symlink_to("..")
    (folder.parent / "model2").mkdir()
    for path in (folder.parent / "model2" / "w.bin", folder.parent / "linked.bin"):
        W.tofile(path)
    (folder / "sibling_link").symlink_to("../model2/w.bin")
    os.link(folder.parent / "linked.bin", folder / "hard_link")
    assert "outside the model's folder" in refusal(save(folder, location))


def test_a_pipe_is_refused_and_not_waited_for(folder):
    os.mkfifo(folder / "pipe")
    assert "not a regular file" in refusal(save(folder, "pipe"))


def test_a_model_without_a_path_does_not_read_the_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    content = save(folder).read_bytes()
    assert "Give the model's path" in refusal(content)
    assert "Give the model's path" in refusal(onnx.ModelProto.FromString(content))
    np.testing.assert_array_equal(reader.read(content, folder / "m.onnx").weights["w"], W)


def test_missing_or_damaged_data_is_named_with_the_remedy(folder):
    message = refusal(save(folder, "model.onnx.data"))
    assert "'model.onnx.data', which is missing" in message and "beside the model" in message
    assert "truncated: it has 256 bytes, and the weight ends at 260" in refusal(save(folder, offset=4))
    assert "needs 256 bytes" in refusal(save(folder, length=2**60))
    assert "offset -4" in refusal(save(folder, offset=-4))
    (folder / "w.bin").write_text("version https://git-lfs.github.com/spec/v1\n".ljust(W.nbytes))
    assert "Git LFS pointer" in refusal(save(folder))
