"""Operators that users define, in each form. The examples are those of the manual."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small import needs_nvrtc
from support import assert_close, model, noise

import tactica
from tactica import ops
from tactica.importer.registry import LOWERINGS
from tactica.plan import codec
from tactica.plan.launches import Pointer
from tactica.plugins import registry
from tactica.runtime import engine_file

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "plugins"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def forget_plugins():
    for found in registry.PLUGINS.values():
        del LOWERINGS[found.domain, found.op_type]
    registry.PLUGINS.clear()
    for name in [name for name in sys.modules if name.startswith("_tactica_plugin_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def no_plugins_left():
    lowerings, plugins = dict(LOWERINGS), dict(registry.PLUGINS)
    registry.PLUGINS.clear()
    yield
    forget_plugins()
    LOWERINGS.update(lowerings)
    registry.PLUGINS.update(plugins)


def using(body, signature="(float[N,M] x) => (float[N,M] y)", weights=None):
    return model(f"{signature} {{ {body} }}", weights, imports=', "com.example" : 1')


SOFT_CAP = using(
    "p = MatMul(x, w)  y = com.example.SoftCap<cap = 2.0>(p)", "(float[N,8] x) => (float[N,8] y)", {"w": noise(8, 8)}
)
MEDIAN = using('r = Relu(x)  ["middle"] m = com.example.Median(r)  y = Neg(m)', "(float[N,M] x) => (float[N] y)")
SNAKE = using("r = Neg(x)  s = com.example.Snake<alpha = 3.0>(r)  y = Neg(s)")
SHRINK = using('["shrink"] y = com.example.HardShrink<limit = 0.25>(x)')


def build(made, device="cpu", **options):
    return tactica.build(made, device=device, precision="fp32", effort=0, **options)


def test_a_plugin_takes_the_place_of_a_built_in_one():
    made, x = using("y = com.example.LReLU_TRT<negSlope = 0.5>(x)"), np.float32([[-2, 2]])
    assert build(made).run({"x": x})["y"].tolist() == [[-1, 2]]
    tactica.plugin("com.example", "LReLU_TRT")(lambda x, negSlope: x * negSlope)
    engine = build(made)
    assert engine.run({"x": x})["y"].tolist() == [[-1, 1]] and len(engine.plugins) == 1


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_the_manual_shows_each_example_as_it_is_tested(example):
    assert (EXAMPLES / example).read_text() in (ROOT / "docs" / "plugins.md").read_text()


def test_a_composition_fuses_and_its_engine_needs_no_plugin(device):
    tactica.load_plugins(EXAMPLES / "composed.py")
    engine = build(SOFT_CAP, device)
    assert engine.report.steps == {"matmul": 1}
    assert engine.plugins == ("com.example::SoftCap",)
    forget_plugins()
    x = noise(5, 8)
    wanted = {"y": 2 * np.tanh(x @ noise(8, 8) / 2)}
    assert_close(tactica.load(engine.to_bytes(), device).run({"x": x}), wanted)


def test_a_numpy_plugin_runs_at_every_shape_and_is_named_as_a_host_step(device):
    tactica.load_plugins(EXAMPLES / "in_numpy.py")
    engine = build(MEDIAN, device)
    assert any("'middle'" in line and "host" in line for line in engine.report.fallbacks)
    loaded = tactica.load(engine.to_bytes(), device)
    for x in (noise(3, 5), noise(1, 8), noise(0, 3)):
        assert_close(loaded.run({"x": x}), {"y": -np.median(np.maximum(x, 0), -1)})


def test_the_cuda_example_is_right(device):
    tactica.load_plugins(EXAMPLES / "in_cuda.py")
    engine = tactica.load(build(SNAKE, device).to_bytes(), device)
    for x in (noise(3, 700), noise(3, 700, seed=1), noise(1, 1), noise(0, 4)):
        assert_close(engine.run({"x": x}), {"y": x - np.sin(3 * x) ** 2 / 3})
    assert ("plugin" in {step.tactic for step in engine.context().profile({"x": noise(2, 2)})}) == (device != "cpu")


@pytest.mark.gpu
@needs_triton
def test_the_triton_example_is_right():
    tactica.load_plugins(EXAMPLES / "in_triton.py")
    engine = tactica.load(build(SHRINK, "cuda").to_bytes(), "cuda")
    for x in (noise(3, 700), noise(3, 700, seed=1), noise(1, 1), noise(0, 4)):
        assert_close(engine.run({"x": x}), {"y": np.where(abs(x) > 0.25, x, 0)}, 0)


@pytest.mark.gpu
def test_a_kernel_may_have_a_grid_of_three_axes():
    source = """__global__ void where(int *y) {
      int at = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      y[at] = 100 * blockIdx.z + 10 * blockIdx.y + blockIdx.x;
    }"""

    @tactica.plugin("com.example", "Where", form="kernel")
    def where(x):
        y = ops.empty((2, *x.shape), np.int32)
        ops.launch(source, y, grid=y.shape[::-1], threads=1)
        return y

    engine = build(using("y = com.example.Where(x)", "(float[N,M] x) => (int32[2,N,M] y)"), "cuda")
    z, y, x = np.indices((2, 3, 4), np.int32)
    for _ in range(3):
        assert_close(engine.run({"x": noise(3, 4)}), {"y": 100 * z + 10 * y + x})


@needs_nvrtc
@pytest.mark.parametrize(
    ("example", "made"),
    [("in_cuda.py", SNAKE), pytest.param("in_triton.py", SHRINK, marks=needs_triton)],
    ids=["c", "triton"],
)
def test_kernels_compile_for_a_card_that_is_not_here(example, made):
    tactica.load_plugins(EXAMPLES / example)
    tactica.plugin("com.example", "HardShrink")(lambda x, limit: ops.Where(abs(x) > limit, x, 0))
    stored = build(made, targets=["sm_87"]).to_bytes()
    contents = engine_file.read(stored)
    _, (plan,) = codec.decode(contents.targets[1]["plans"], contents.blobs)
    (kernel,) = (one for step in plan.steps() if step.tactics[0].family == "plugin" for one in step.tactics[0].launches)
    assert kernel.arguments[:2] == (Pointer(1), Pointer(0))
    values = [argument.value for argument in kernel.arguments[2:]]
    assert np.uint32(values[1]).view(np.float32) == (3.0 if made is SNAKE else 0.25)
    assert values[2:] == ([] if made is SNAKE else [0, 0])
    assert bytes(EXAMPLES) not in stored
    assert stored == build(made, targets=["sm_87"]).to_bytes()


@needs_nvrtc
@pytest.mark.parametrize(
    ("parameters", "body", "complaint"),
    [
        ("const float *x, float *y", "", "has 2 parameters, but is given 3"),
        ("const double *x, float *y, int n", "", "'const double \\*x' is given a tensor of float32"),
        ("const float *x, float *y, int *n", "", "is given a number"),
        ("const float *x, float *y, float n", "", "dynamic dim needs an integer"),
        ("const float *x, float *y, int n", "no_such_call();", "(?s)does not compile.*no_such_call"),
    ],
)
def test_a_kernel_that_does_not_suit_its_arguments_is_refused(parameters, body, complaint):
    @tactica.plugin("com.example", "HardShrink", form="kernel")
    def kernel(x, limit):
        y = ops.empty(x.shape, x.dtype)
        ops.launch(f"__global__ void __launch_bounds__(128) f({parameters}) {{ {body} }}", x, y, x.size, grid=1)
        return y

    tactica.plugin("com.example", "HardShrink")(lambda x, limit: x)
    with pytest.raises(tactica.PluginError, match=complaint) as refusal:
        build(SHRINK, targets=["sm_87"])
    assert "'shrink'" in str(refusal.value)


def test_a_plugin_with_only_a_kernel_says_so_on_the_cpu():
    tactica.plugin("com.example", "HardShrink", form="kernel")(lambda x, limit: x)
    with pytest.raises(tactica.PluginError, match=r"'shrink'.*com\.example::HardShrink, which has only a GPU kernel"):
        build(SHRINK)


def test_a_composition_takes_dims_lists_arrays_and_several_results(device):
    @tactica.plugin("com.example", "Halves")
    def halves(x, missing, *, gains):
        assert missing is None
        left, right = ops.Split(ops.Reshape(x, [x.shape[0], 2, -1]), axis=1, num_outputs=2, outputs=2)
        mean = ops.ReduceSum(right, [-1], keepdims=0) / ops.constant(x.shape[1] // 2, x.dtype)
        return np.float32(gains[0]) * left - gains[1], (mean > 0).astype(np.int64)

    tactica.plugin("com.example", "Both")(lambda x, missing, again, **named: halves(x, missing, **named))
    made = using(
        'y, z = com.example.Both<gains = [2.0, 0.5]>(x, "", x)', "(float[N,M] x) => (float[N,1,K] y, int64[N,1] z)"
    )
    engine = build(made, device)
    for x in (noise(3, 8), noise(2, 2)):
        left, right = np.split(x[:, None], 2, -1)
        assert_close(engine.run({"x": x}), {"y": 2 * left - 0.5, "z": (right.mean(-1) > 0).astype(np.int64)})


def test_a_numpy_plugin_may_decide_its_own_size(device):
    @tactica.plugin("com.example", "Over", form="numpy", outputs=lambda x, **_: ops.empty([None], x.dtype))
    def over(x, *, limits, mode):
        assert (type(limits), mode) == (list, "first")
        return x[x > limits[0]]

    body = 'k = com.example.Over<limits = [0.5], mode = "first", plugin_version = "1">(x)  y = Neg(k)'
    engine = tactica.load(build(using(body, "(float[N,M] x) => (float[K] y)"), device).to_bytes(), device)
    for x in (noise(4, 5), -abs(noise(2, 2))):
        assert_close(engine.run({"x": x}), {"y": -x[x > 0.5]})


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x[:1, 0], "shape 1, where 3 was expected"),
        (lambda x: (x[:, 0], x), "gave 2 results"),
        (lambda x: x[:, 0] * 1j, "Cannot cast"),
        (lambda x: 1 // 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_result_of_a_numpy_plugin_is_an_error_that_names_the_node(function, complaint, device):
    tactica.plugin("com.example", "Median", form="numpy", outputs=lambda x: ops.empty(x.shape[:1], x.dtype))(function)
    with pytest.raises(tactica.Error, match=f"'middle'.*{complaint}"):
        build(MEDIAN, device).run({"x": noise(3, 4)})


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x, "unexpected keyword argument 'limit'"),
        (lambda x, limit: x if x > limit else -x, "use ops.Where"),
        (lambda x, limit: np.median(x), "form='numpy'"),
        (lambda x, limit: ops.Shrunk(x), "no operator 'Shrunk'"),
        (lambda x, limit: x.astype(np.int32) * limit, "cannot hold it"),
        (lambda x, limit: ops.empty(x.shape, x.dtype), "no kernel has filled"),
        (lambda x, limit: ops.launch("", x, grid=1), "needs form='kernel'"),
        (lambda x, limit: None, "gives a NoneType"),
    ],
)
def test_a_fault_in_a_composition_names_the_plugin_and_the_node(function, complaint):
    tactica.plugin("com.example", "HardShrink")(function)
    with pytest.raises(tactica.PluginError, match=f"com.example::HardShrink failed for node 'shrink'.*{complaint}"):
        build(SHRINK)


def test_a_plugin_may_take_the_place_of_a_standard_operator():
    tactica.plugin("", "Relu")(lambda x: ops.Relu(x) + 1)
    assert_close(build(using("y = Relu(x)")).run({"x": noise(2, 3)}), {"y": np.maximum(noise(2, 3), 0) + 1})


def test_an_engine_says_which_plugin_it_lacks(device):
    tactica.load_plugins(EXAMPLES / "in_numpy.py", EXAMPLES / "composed.py")
    hosted, composed = build(MEDIAN, device).to_bytes(), build(SOFT_CAP, device)
    forget_plugins()
    with pytest.raises(tactica.PluginError, match=r"com\.example::Median.*--plugin in_numpy\.py"):
        tactica.load(hosted, device)
    with pytest.raises(tactica.PluginError, match=r"to build a plan.*com\.example::SoftCap"):
        tactica.load(composed.to_bytes(), device, tune=True)
    with pytest.raises(tactica.PluginError, match=r"to compile a plan.*com\.example::SoftCap"):
        composed.run({"x": noise(0, 8)})


def test_the_commands_load_plugins_by_file_and_by_module(cli, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(MEDIAN.SerializeToString())
    monkeypatch.chdir(EXAMPLES)
    refused = cli("build", tmp_path / "m.onnx")
    assert (refused.status, "com.example::Median" in refused.err, "--plugin" in refused.err) == (1, True, True)
    assert cli("build", tmp_path / "m.onnx", "--plugin", EXAMPLES / "in_numpy.py").status == 0
    forget_plugins()
    assert "com.example::Median" in cli("run", tmp_path / "m.engine", "--random").err
    assert cli("run", tmp_path / "m.engine", "--random", "--plugin", "in_numpy").status == 0


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("no_such_module", "No module named"), ("gone.py", "No such file"), ("libx.so", "native library")],
)
def test_a_module_that_cannot_be_loaded_is_named(name, complaint):
    with pytest.raises(tactica.PluginError, match=f"{name}.*{complaint}"):
        tactica.load_plugins(name)


def test_installed_packages_give_their_plugins_through_entry_points(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MEDIAN.SerializeToString())
    (package := tmp_path / "acme-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[tactica.plugins]\nbroken = acme_gone\nacme = in_numpy\n")
    script = (
        f"import sys; sys.path += [{str(tmp_path)!r}, {str(EXAMPLES)!r}]; import tactica, numpy\n"
        f"engine = tactica.build({str(tmp_path / 'm.onnx')!r}, device='cpu')\n"
        "print(engine.run({'x': numpy.float32([[1, 2, 9]])})['y'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[-2.]\n"
    assert "'acme_gone' cannot be loaded" in done.stderr
