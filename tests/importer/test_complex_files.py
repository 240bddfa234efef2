"""Complex tensors at tactica's borders: model files, engine files, callers' tensors and the commands."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import model

import tactica
from tactica.ir import dtypes
from tactica.runtime import dlpack
from tactica.runtime.device import Array
from tactica.serving.tensors import signature_of
from tactica.tools.comparing import difference

pytestmark = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def table(dtype, rows=300):
    return (np.arange(rows * 2) / 3 * (1 - 2j) + 1j).reshape(rows, 2).astype(dtype)


def stacking(dtype):
    """The rows of x above those of a weight, turned."""
    name = np.dtype(dtype)
    text = f"""({name}[N,2] x) => ({name}[2,?] y) {{
        rows = Transpose(x)
        turned = Transpose(w)
        y = Concat <axis = 1> (rows, turned)
    }}"""
    return model(text, {"w": table(dtype)})


def assert_stacked(got, x, weight=None):
    wanted = np.concatenate([x, table(x.dtype) if weight is None else weight]).T
    np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


@pytest.mark.parametrize("form", ["raw", "listed", "sparse", "external"])
def test_weights_are_read_in_every_form_and_kept_in_the_engine_file(device, dtype, form, tmp_path):
    made, weight = stacking(dtype), table(dtype)
    stored = made.graph.initializer[0]
    if form == "listed":
        stored.ClearField("raw_data")
        getattr(stored, helper.tensor_dtype_to_field(stored.data_type)).extend(weight.view(weight.real.dtype).flat)
    elif form == "sparse":
        values, at = numpy_helper.from_array(weight.reshape(-1), "w"), numpy_helper.from_array(np.arange(weight.size))
        made.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, weight.shape))
        del made.graph.initializer[:]
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=form == "external", location="m.data")
    tactica.build(tmp_path / "m.onnx", device=device, effort=0).save(tmp_path / "m.tactica")
    engine, x = tactica.load(tmp_path / "m.tactica", device, rebuild=False), table(dtype, 5).conj()
    assert_stacked(engine.run({"x": x})["y"], x)
    engine.refit({"w": weight * 1j})
    assert_stacked(engine.run({"x": x})["y"], x, weight * 1j)


def test_a_context_takes_complex_tensors_of_every_kind(device, dtype):
    context, x = tactica.build(stacking(dtype), device=device, effort=0).context(), table(dtype, 6)
    for given in (x, np.asfortranarray(x), x.tolist(), context.to_device(x)):
        assert_stacked(context.run({"x": given})["y"], x)
    # NumPy aligns a complex array only as it does its parts.
    shifted = np.empty(2 * 306 * 2 + 1, x.real.dtype)[1:].view(dtype).reshape(2, 306)
    for buffer in (shifted, context.to_device(np.zeros_like(shifted))):
        context.run({"x": context.to_device(x)}, {"y": buffer})
        context.synchronize()
        assert_stacked(buffer, x)
    with pytest.raises(tactica.ShapeError, match=f"'x' must be {x.dtype}, but is {x.real.dtype}"):
        context.run({"x": x.real})


def test_python_complex_numbers_are_not_taken_for_floats(dtype):
    engine = tactica.build(model("(float[1] x) => (y) { y = Neg(x) }"), device="cpu")
    with pytest.raises(tactica.ShapeError, match="'x' must be float32, but is complex"):
        engine.run({"x": [dtype(1 + 2j)]})


def test_a_result_describes_itself_to_dlpack_as_numpy_does(dtype):
    x, card = table(dtype), type("Card", (), {"ordinal": 0})
    result = dlpack.DeviceArray(Array(x.ctypes.data, x.shape, dtypes.from_numpy(dtype), x), card, 0)
    ours, numpys = result.__dlpack__(), x.__dlpack__()
    assert dlpack.unpack(ours)[:3] == dlpack.unpack(numpys)[:3] == (x.ctypes.data, x.shape, x.dtype.name)


def test_pytorch_tensors_pass_but_not_conjugate_views(device, dtype):
    torch = pytest.importorskip("torch")
    context, x = tactica.build(stacking(dtype), device=device, effort=0).context(), table(dtype, 6)
    given = torch.from_numpy(x).to(device)
    y = torch.from_dlpack(context.run({"x": given})["y"])
    assert_stacked(y.cpu(), x)
    buffers = {"y": torch.empty_like(y)}
    context.run({"x": given}, buffers, 0)
    context.synchronize()
    assert_stacked(buffers["y"].cpu(), x)
    with pytest.raises(tactica.ShapeError, match="resolve_conj"):
        context.run({"x": given.conj()}, buffers, 0)


def test_the_commands_take_complex_models(device, dtype, cli, tmp_path):
    source, tidy, engine, given, result = (tmp_path / n for n in ("m.onnx", "t.onnx", "m.tactica", "x.npy", "y.npy"))
    onnx.save(stacking(dtype), source)
    np.save(given, x := table(dtype, 4))

    def output(*arguments):
        ended = cli(*arguments)
        assert ended.status == 0, ended.out + ended.err
        return ended.out + ended.err

    assert "y: its relative error is 0.0" in output("check", source, "--run", "--device", device)
    output("sanitize", source, "-o", tidy)
    assert [node.op_type for node in onnx.load(tidy).graph.node] == ["Transpose", "Concat"]
    output("build", tidy, "-o", engine, "--device", device)
    assert all(x.dtype.name in output("inspect", path) for path in (source, engine))
    assert "of the magnitudes" in output("run", engine, "--input", given, "-o", result, "--device", device)
    assert_stacked(np.load(result), x)
    (about,) = json.loads(cli("run", engine, "--random", "-o", result, "--json", "--device", device).out)["outputs"]
    assert np.load(result)[:, 0].imag.all()
    assert about["max"] == pytest.approx(abs(table(dtype)).max())
    output("bench", engine, "--device", device, "--duration", "0.05")


def test_a_reference_that_drops_imaginary_parts_is_not_believed(dtype, cli, tmp_path):
    made = model("() => (y) { y = Resize(w, , scales) }", {"w": table(dtype, 3), "scales": np.float32([1, 2])})
    source, tidy = tmp_path / "m.onnx", tmp_path / "t.onnx"
    onnx.save(made, source)
    assert "disagrees" not in cli("check", source, "--run", "--device", "cpu").out
    assert cli("sanitize", source, "-o", tidy).status == 0
    np.testing.assert_array_equal(tactica.build(tidy, device="cpu").run({})["y"], table(dtype, 3).repeat(2, 1))


def test_a_comparison_sees_both_parts(dtype):
    x = table(dtype)
    assert difference("y", x * dtype(1 + 1e-6), x, 1e-4).agrees
    assert not any(difference("y", wrong, x, 1e-4).agrees for wrong in (x.conj(), -x.conj()))


def test_interfaces_with_no_complex_type_say_so(dtype, cli, tmp_path):
    made, name = stacking(dtype), np.dtype(dtype).name
    engine = tactica.build(made, device="cpu")
    with pytest.raises(tactica.Error, match=f"'x' is {name}, which the inference protocol cannot carry"):
        signature_of(engine)
    onnx.save(made, tmp_path / "m.onnx")
    ended = cli("exec", f"--onnx={tmp_path / 'm.onnx'}")
    assert ended.status == 1 and f"'x' holds {name}, for which TensorRT's API has no type" in ended.out + ended.err
    engine.save(tmp_path / "m.tactica")
    ended = cli("exec", f"--loadEngine={tmp_path / 'm.tactica'}")
    assert ended.status == 1 and "'x' is not a tensor of real numbers" in ended.out + ended.err
