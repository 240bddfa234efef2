"""Complex tensors through every operator that admits them, on each back end."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from one_node import Fixed, built, by_the_standard, floats, ints, one_node
from support import model, noise

import tactica
from tactica.onnx_model import graphs

TYPES = [np.complex64, np.complex128]


def waves(dtype, *shape, seed=0):
    return np.asarray(noise(*shape, seed=seed, dtype=float) + 1j * noise(*shape, seed=seed + 99, dtype=float), dtype)


def positions(limit, *shape):
    return np.random.default_rng(shape).integers(-limit, limit, shape)


def assert_same(got, wanted, tolerance=0):
    assert list(got) == list(wanted)
    for name, want in wanted.items():
        pairs = zip(got[name], want, strict=True) if isinstance(want, list) else [(got[name], want)]
        for a, b in ((np.asarray(a), np.asarray(b)) for a, b in pairs):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            np.testing.assert_allclose([a.real, a.imag], [b.real, b.imag], tolerance, tolerance, err_msg=name)


@pytest.fixture(params=["compiled", "numpy"])
def where(request, device, monkeypatch):
    """The device, once with its own kernels, and once as a CPU with no C compiler."""
    if request.param == "numpy":
        if device != "cpu":
            pytest.skip("the NumPy back end is the CPU's")
        monkeypatch.setenv("CC", "false")
    return device


def part_by_part(made, inputs):
    """ONNX's reference on the real parts and on the imaginary ones, where it would drop the latter."""

    def of(part):
        real = onnx.ModelProto()
        real.CopyFrom(made)
        for attribute in real.graph.node[0].attribute:
            if attribute.name == "extrapolation_value":
                attribute.f = part(attribute.f)
        return by_the_standard(real, {name: part(x) if np.iscomplexobj(x) else x for name, x in inputs.items()})["y"]

    return {"y": (of(np.real) + 1j * of(np.imag)).astype(inputs["x0"].dtype)}


def by(function):
    return lambda made, inputs: {"y": function(*inputs.values())}


def scatter_rows(combine):
    def scatter(data, indices, updates):
        result = data.copy()
        combine.at(result, indices[:, 0], updates)
        return result

    return by(scatter)


def unique(axis):
    def oracle(made, inputs):
        found = np.unique(inputs["x0"], True, True, True, axis)
        return dict(zip("yfic", (found[0], *(x.reshape(-1) for x in found[1:])), strict=True))

    return oracle


def few(z, *shape):
    """With repeats, zeros, and numbers that differ in one part only."""
    return np.round(z(*shape) * 0.7)


def case(op, inputs, oracle=by_the_standard, tolerance=0, sizes=(3, 0, 1, 37), **attributes):
    """`inputs(z, n)` lists the inputs for a dynamic size n, where `z(*shape)` makes a complex array."""
    label = "-".join([op, *(str(v) for v in attributes.values() if isinstance(v, (str, int)))])
    return pytest.param(op, inputs, oracle, tolerance, sizes, attributes, id=label)


FULL = (3, 1, 5)
"""For where the reference fails on an empty tensor."""
BLENDED = {"oracle": part_by_part, "tolerance": 1e-5, "sizes": FULL}
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
CASES = [
    case("CenterCropPad", lambda z, n: [z(n, 5, 2), ints(3, 5)], axes=[1, 2]),
    case("Col2Im", lambda z, n: [z(n, 8, 6), ints(3, 4), ints(2, 2)], **BLENDED),
    case("Compress", lambda z, n: [z(n, 3), noise(n) > 0], axis=0),
    case("Concat", lambda z, n: [z(n, 3), Fixed(z(2, 3)), z(n + 1, 3)], axis=0),
    case("DepthToSpace", lambda z, n: [z(n, 8, 2, 3)], blocksize=2, opset=22, sizes=FULL),
    case("Expand", lambda z, n: [z(n, 1), ints(2, 1, 4)]),
    case("Flatten", lambda z, n: [z(2, n, 3)]),
    case("Gather", lambda z, n: [Fixed(z(5, 3)), positions(5, n, 2)], sizes=FULL),
    case("GatherElements", lambda z, n: [z(4, n), positions(4, 6, n)], by(lambda x, i: np.take_along_axis(x, i, 0))),
    case("GatherND", lambda z, n: [z(4, 4, 3), positions(4, n, 2)], by(lambda x, i: x[i[:, 0], i[:, 1]])),
    *(
        case("GridSample", lambda z, n: [z(n, 2, 4, 5), noise(n, 3, 2, 2)], mode=mode, **BLENDED)
        for mode in ("nearest", "linear", "cubic")
    ),
    case("Identity", lambda z, n: [z(n, 2)]),
    case("NonZero", lambda z, n: [few(z, n, 4)]),
    case(
        "OneHot",
        lambda z, n: [positions(4, n), ints(4), z(2)],
        by(lambda i, values: values[np.eye(4, dtype=int)[i]]),
    ),
    case("Pad", lambda z, n: [z(n, 3), ints(1, 2, 0, 1)], opset=21),
    case("Pad", lambda z, n: [z(n, 3), ints(1, 2, 0, 1), z()], mode="constant"),
    case("Pad", lambda z, n: [z(n, 3), ints(1, 2, 0, 1), Fixed(z())]),
    case("Pad", lambda z, n: [z(n, 3), ints(0, 2, 0, 1)], by(lambda x: x[:, [2, 1, 0, 1, 2, 1]]), mode="reflect"),
    case("Reshape", lambda z, n: [z(n, 6), ints(-1, 3)]),
    *(
        case("Resize", lambda z, n: [z(n, 4, 6), None, floats(1, 1.5, 0.5)], mode=mode, antialias=filters, **BLENDED)
        for mode, filters in (("nearest", 0), ("linear", 0), ("cubic", 0), ("linear", 1))
    ),
    case(
        "Resize",
        lambda z, n: [z(n, 6), floats(0, 0.3, 1, 1.6), floats(1, 2)],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
        **{**BLENDED, "sizes": (3, 5)},
    ),
    case("ReverseSequence", lambda z, n: [z(4, n), abs(positions(4, n))]),
    case("Scatter", lambda z, n: [z(n, 4), np.tile([3, 1], (n, 1)), z(n, 2)], by(
        lambda x, i, new: np.stack([x[:, 0], new[:, 1], x[:, 2], new[:, 0]], 1)), axis=1, opset=9),
    *(
        case(op, inputs, scatter_rows(combine), 1e-5, reduction=name)
        for name, combine in UFUNCS.items()
        for op, inputs in (
            ("ScatterND", lambda z, n: [few(z, 4, 3), positions(4, n, 1), few(z, n, 3)]),
            ("ScatterElements", lambda z, n: [z(4, 1), positions(4, n, 1), z(n, 1)]),
        )
    ),
    case("Shape", lambda z, n: [z(n, 2)]),
    case("Size", lambda z, n: [z(n, 2)]),
    case("Slice", lambda z, n: [z(n, 7), ints(5), ints(0), ints(1), ints(-2)]),
    case("SpaceToDepth", lambda z, n: [z(n, 2, 4, 6)], blocksize=2, sizes=FULL),
    case("Split", lambda z, n: [z(n, 5), ints(2, 3)], axis=1, outputs="ab"),
    case("Squeeze", lambda z, n: [z(n, 1), ints(1)]),
    case("TensorScatter", lambda z, n: [z(n, 5, 2), z(n, 2, 2), abs(positions(3, n))], opset=24),
    case("Tile", lambda z, n: [z(n, 2), ints(2, 3)]),
    case("Transpose", lambda z, n: [z(n, 64, 8)]),
    case("Trilu", lambda z, n: [z(n, 4)]),
    case("Unique", lambda z, n: [few(z, n, 3)], unique(None), outputs="yfic"),
    case("Unique", lambda z, n: [few(z, n, 2)], unique(0), outputs="yfic", axis=0, sizes=(3, 1, 200)),
    case("Unsqueeze", lambda z, n: [z(n, 2), ints(1)]),
    case("Upsample", lambda z, n: [z(n, 2), floats(1, 3)], by(lambda x: x.repeat(3, 1)), opset=9),
    case("Where", lambda z, n: [noise(n, 4) > 0, z(n, 1), Fixed(z())]),
]  # fmt: skip


def one_node_of(op, inputs, sizes, attributes, dtype):
    return one_node(op, *(inputs(lambda *shape: waves(dtype, *shape), n) for n in sizes), **attributes)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("op", "inputs", "oracle", "tolerance", "sizes", "attributes"), CASES)
def test_operators(where, dtype, op, inputs, oracle, tolerance, sizes, attributes):
    made, feeds = one_node_of(op, inputs, sizes, attributes, dtype)
    engine = built(made, where)
    for feed in feeds:
        assert_same(engine.run(feed), oracle(made, feed), tolerance)


GRAPHS = {
    "control": """(T[N,3] x, bool c, int64 n) => (T[N,3] y, T[?,?,3] rows, T[3] last, T[N,3] delayed) {
        k = Constant <value = T[3] {1, 2, 3, -4, 0.5, 6}> ()
        picked = If (c) <
            then_branch = a () => (T[N,3] p) { p = Identity(x) },
            else_branch = b () => (T[N,3] q) { s = Shape(x)  q = Expand(k, s) }>
        y, rows = Loop (n, , picked) <body = body (int64 i, bool go, T[N,3] z) => (bool on, T[N,3] next, T[N,3] row) {
            on = Identity(go)
            order = Constant <value_ints = [1, 2, 0]> ()
            next = Gather <axis = 1> (z, order)
            row = Identity(z)
        }>
        last, delayed = Scan (k, x) <num_scan_inputs = 1, body = step (T[3] old, T[3] new) => (T[3] kept, T[3] out) {
            kept = Identity(new)
            out = Identity(old)
        }>
    }""",
    "sequences": """(T[N,3] x, bool c, int64 n)
        => (seq(T[?,?]) all, T[?,3] item, T[?,3] joined, int64 count, bool has) {
        k = Constant <value = T[1,3] {1, 2, 3, -4, 0.5, 6}> ()
        none = SequenceEmpty <dtype = CODE> ()
        one = SequenceInsert(none, k)
        rows = SplitToSequence(x)
        more = SequenceInsert(rows, k)
        all = SequenceMap (more) <body = each (T[?,3] a) => (T[3,?] b) { b = Transpose(a) }>
        three = SequenceConstruct(k, x, k, x)
        fewer = SequenceErase(three)
        item = SequenceAt(fewer, n)
        together = ConcatFromSequence <axis = 0> (more)
        maybe = Optional(together)
        has = OptionalHasElement(maybe)
        joined = OptionalGetElement(maybe)
        count = SequenceLength(one)
    }""",
}


def typed(text, dtype, **options):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model(text.replace("T[", f"{np.dtype(dtype)}[").replace("CODE", str(code)), **options)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rows", [4, 0])
def test_control_flow_and_containers(where, dtype, rows):
    x, k = waves(dtype, rows, 3), np.array([1 + 2j, 3 - 4j, 0.5 + 6j], dtype)
    control, sequences = (built(typed(text, dtype), where) for text in GRAPHS.values())
    for c, n in ((True, 2), (False, 1)):
        inputs = {"x": x, "c": np.array(c), "n": np.array(n)}
        trips = np.stack([np.roll(x if c else np.broadcast_to(k, x.shape), -i, 1) for i in range(n + 1)])
        shifted, joined = np.concatenate([k[None], x]), np.concatenate([x, k[None]])
        wanted = {"y": trips[-1], "rows": trips[:-1], "last": shifted[-1], "delayed": shifted[:-1]}
        assert_same(control.run(inputs), wanted)
        wanted = {"all": list(joined[..., None]), "item": [k[None], x][n % 2], "joined": joined}
        assert_same(sequences.run(inputs), {**wanted, "count": np.int64(1), "has": np.array(True)})


def test_no_operator_that_admits_complex_numbers_is_left_out():
    def admits(schema):
        return any("complex" in name for formal in schema.type_constraints for name in formal.allowed_type_strs)

    nodes = [node for text in GRAPHS.values() for node in graphs.walk(typed(text, np.complex64).graph.node)]
    tested = {param.values[0] for param in CASES} | {node.op_type for node in nodes}
    tested |= {"BitCast", "RandomNormalLike", "RandomUniformLike", "Gradient"}  # Each has a test below.
    assert {schema.name for schema in onnx.defs.get_all_schemas_with_history() if admits(schema)} <= tested


@pytest.mark.parametrize("other", [np.uint64, np.int64, np.float64, np.complex64])
def test_bit_casts_and_moves_keep_every_bit(where, other):
    words = [0x7FA00001, 0x80000000, 0x7F800000, 0xFFC12345, 1, 0xFF800000, 0x3F800000, 0x40000000]
    x, code = np.uint32(words).view(other), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(other))
    text = f"""({"double" if other is np.float64 else x.dtype}[N] x) => (complex64[?] z, y) {{
        a = BitCast <to = 14> (x)
        z = Concat <axis = 0> (a, a)
        y = BitCast <to = {code}> (z)
    }}"""
    engine = built(model(text, opset=26), where)
    for count in (4, 0):
        z, y = engine.run({"x": x[:count]}).values()
        assert (z.dtype, y.dtype) == (np.complex64, other)
        assert z.tobytes() == y.tobytes() == x[:count].tobytes() * 2


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike"])
def test_noise_takes_the_shape_of_a_complex_tensor(where, op):
    runs = (one_node(op, [waves(dtype, 5, 2)], dtype=1, seed=3.0) for dtype in (np.complex64, np.complex128))
    real, (feed,) = one_node(op, [noise(5, 2)], seed=3.0)
    for made, (inputs,) in runs:
        assert_same(built(made, where).run(inputs), built(real, where).run(feed))


def test_a_gradient_may_depend_on_a_complex_tensor(where):
    text = """(float[4] x, complex64[4] z) => (float[4] dx) {
        at = NonZero(z)
        y = Gather(x, at)
        dx = ai.onnx.preview.training.Gradient <xs = ["x"], zs = ["z"], y = "y"> (x, z)
    }"""
    engine = built(model(text, imports=', "ai.onnx.preview.training" : 1'), where)
    assert engine.run({"x": noise(4), "z": np.complex64([0, 1j, 0, 2])})["dx"].tolist() == [0, 1, 0, 1]


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("reduction", ["max", "min"])
def test_extremes_treat_nan_as_numpy_does(where, reduction):
    values = np.complex64([complex(a, b) for a in (-1, 1, np.nan, np.inf) for b in (-1, 1, np.nan)])
    data, updates = np.repeat(values, len(values)), np.tile(values, len(values))
    made, (inputs,) = one_node("ScatterElements", [data, np.arange(len(data)), updates], reduction=reduction)
    assert_same(built(made, where).run(inputs), {"y": UFUNCS[reduction](data, updates)})


def test_a_mean_is_that_of_each_part(where):
    inputs = [np.complex64([1j, 2, 3]), np.array([0, 2, 0]), np.complex64([3 + 1j, 1 - 4j, 6 + 4j])]
    made, (feed,) = one_node("ScatterElements", inputs, reduction="mean")
    assert_same(built(made, where).run(feed), {"y": np.complex64([3 + 2j, 2, 2 - 2j])})


def steered_by_a_product(dtype):
    text = """(float[N,64] a, T[N,64] x) => (T[N,64] y, int64[2,?] at) {
        p = MatMul(a, w)
        positive = Greater(p, zero)
        y = Where(positive, x, k)
        q = MatMul(p, w)
        negative = Less(q, zero)
        kept = Where(negative, x, nothing)
        at = NonZero(kept)
    }"""
    weights = {"w": np.eye(64, dtype=np.float32), "zero": np.float32(0), "k": waves(dtype, 64) * 1e9}
    return typed(text, dtype, weights={**weights, "nothing": dtype(0)})


@pytest.mark.parametrize("dtype", TYPES)
def test_a_tuned_fp16_engine_keeps_complex_numbers_whole(device, dtype):
    made = steered_by_a_product(dtype)
    inputs = {"a": np.sign(noise(48, 64)), "x": waves(dtype, 48, 64) * 1e-9}
    profile = dict.fromkeys(inputs, ((1, 64), (48, 64), (64, 64)))
    engine = tactica.build(made, [profile], device, "fp16", effort=2, sample_inputs=inputs)
    assert_same(engine.run(inputs), by_the_standard(made, inputs))
    assert engine.report.passed_over == []


@pytest.mark.parametrize("dtype", TYPES)
def test_every_kernel_compiles_for_a_gpu(dtype):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC; install the test-kernels extra")
    cases = (param.values for param in CASES)
    models = [one_node_of(op, inputs, sizes, attributes, dtype)[0] for op, inputs, _, _, sizes, attributes in cases]
    for made in (*models, steered_by_a_product(dtype), *(typed(text, dtype) for text in GRAPHS.values())):
        engine = tactica.build(made, device="cpu", precision="fp16", targets=["sm_90"])
        assert "sm_90" in engine.targets
        assert not [line for line in (*engine.report.passed_over, *engine.report.fallbacks) if "compile" in line]


def test_a_gpu_offers_the_tuner_nothing_that_it_cannot_compare(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC; install the test-kernels extra")
    from tactica.backends.cuda.backend import CudaBackend

    usual, offered = CudaBackend.candidates, {}

    def candidates(backend, spec, setting):
        offered[spec.store.slot.dtype.name] = usual(backend, spec, replace(setting, effort=3))
        return []

    monkeypatch.setattr(CudaBackend, "candidates", candidates)
    for x in (noise(256, 256), waves(np.complex64, 256, 256)):
        tactica.build(one_node("Transpose", [x])[0], device="cpu", targets=["sm_90"])
    assert offered["float32"] and not offered["complex64"]


def test_a_build_for_a_gpu_names_the_nodes_that_it_will_not_tune():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC; install the test-kernels extra")
    made = model("(complex64[4,8] x, float[4,8] real) => (y, z) { [turn] y = Transpose(x)  [clip] z = Relu(real) }")

    def said(**options):
        return [line for line in tactica.build(made, device="cpu", **options).report.fallbacks if "complex" in line]

    assert said(targets=["sm_90"]) == [
        "For sm_90: These nodes hold complex numbers, so their kernels are not tuned: 'turn'."
    ]
    assert said() == []


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Add(x, x)", "takes floats or integers, not complex64"),
        ("Equal(x, x)", "not complex64"),
        ("Cast <to = 1> (x)", "not complex64"),
        ("Cast <to = 14> (real)", "does not work with complex64"),
        ("Reshape(real, x)", "not complex64"),
        ("com.microsoft.Gelu(x)", "does not work with complex64"),
        ("com.microsoft.FusedMatMul(x, x)", "does not work with complex"),
    ],
)
def test_arithmetic_that_the_standard_lacks_is_refused(node, cause):
    made = model(f"(complex64[2,2] x, float[2] real) => (y) {{ y = {node} }}", imports=', "com.microsoft" : 1')
    with pytest.raises(tactica.ModelError, match=cause):
        built(made, "cpu")
