"""Bad input is safe: a quick refusal, bounded work, and no access outside a tensor."""

import ctypes
import mmap
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import check, model, noise

import tactica
from tactica.importer import convert
from tactica.ir.interface import Profile
from tactica.onnx_model import reader

ONE = {"x": np.float32([1])}


def refusal(source):
    with pytest.raises(tactica.ModelError) as raised:
        tactica.build(source, device="cpu")
    return str(raised.value)


def test_a_cycle_is_refused_with_the_nodes_on_it():
    message = refusal(model("(float[2] x) => (y) { [after] y = Neg(b) [one] a = Add(x, b) [two] b = Relu(a) }"))
    assert "cycle" in message and "'two', 'one'" in message and "after" not in message


def test_a_cycle_through_a_subgraph_is_refused():
    branches = "then_branch = t () => (p) { p = Neg(y) }, else_branch = e () => (q) { q = Neg(x) }"
    assert "cycle" in refusal(model(f"(float[2] x, bool c) => (y) {{ y = If(c) <{branches}> }}"))


def with_functions(*bodies):
    """The model calls F0."""
    head = '<domain: "acme", opset_import: ["" : 18, "acme" : 1]>'
    functions = "\n".join(f"{head} F{number} (i) => (o) {{ {body} }}" for number, body in enumerate(bodies))
    return model(f"(float[1] x) => (y) {{ y = acme.F0(x) }} {functions}", imports=', "acme" : 1')


def test_recursive_functions_are_refused_with_their_calls():
    message = refusal(with_functions("o = acme.F1(i)", "o = acme.F2(i)", "a = acme.F1(i) o = acme.F1(a)"))
    assert "recursive" in message and "'F1' calls 'F2' calls 'F1'" in message


def test_calls_that_double_at_each_level_are_refused_before_they_are_expanded():
    bodies = [f"a = acme.F{level + 1}(i) o = acme.F{level + 1}(a)" for level in range(50)]
    assert "the limit is 200,000" in refusal(with_functions(*bodies, "o = Neg(i)"))


def nested_calls(depth):
    return with_functions(*(f"o = acme.F{level}(i)" for level in range(1, depth)), "o = Neg(i)")


def nested_branches(depth):
    """Made in place, since protobuf's own helpers cannot copy what is this deep."""
    made = model("(float[1] x) => (y0) { zero = Constant<value_float = 0.0>() c = Greater(x, zero) }")
    graph = made.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other = helper.make_graph([helper.make_node("Abs", ["x"], ["z"])], "e", [], [onnx.ValueInfoProto(name="z")])
        node.attribute.append(helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return made


def nested_loops(depth, grows=False):
    made = model("(float[1] x) => (y0) { once = Constant<value_int = 1>() }")
    graph, carried = made.graph, "x"
    for level in range(depth):
        node = graph.node.add(op_type="Loop", input=["once", "", "x" if grows else carried], output=[f"y{level}"])
        graph, carried = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g, f"carried{level}"
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in (f"trip{level}", f"going{level}", carried))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in (f"going{level}", f"next{level}"))
        step = ("Concat", [carried, f"y{level + 1}"]) if grows else ("Identity", [f"y{level + 1}"])
        graph.node.append(helper.make_node(*step, [f"next{level}"], axis=0 if grows else None))
    graph.node.add(op_type="Neg", input=[carried], output=[f"y{depth}"])
    return made


@pytest.mark.parametrize("nested", [nested_calls, nested_branches, nested_loops])
def test_nesting_builds_to_a_depth_of_64_and_is_refused_beyond(nested, device, tmp_path):
    tactica.build(nested(64).SerializeToString(), device=device, effort=0).save(tmp_path / "engine")
    assert [y.tolist() for y in tactica.load(tmp_path / "engine", device).run(ONE).values()] == [[-1]]
    for source in (nested(65), nested(65).SerializeToString(), nested(1500), nested(1500).SerializeToString()):
        assert "nested more than 64 deep" in refusal(source)


def test_loops_whose_work_doubles_at_each_level_are_refused(monkeypatch):
    monkeypatch.setattr(convert, "_SPARE_DEEP_NODES", 100)
    assert "too many nested loops" in refusal(nested_loops(40, grows=True))


HUGE = {"shape": np.int64([2**20, 2**20]), "at": np.int64([5, -1]), "zero": np.int64(0), "one": np.int64(1),
        "end": np.int64(2**40), "cell": np.float32([[3]]), "pads": np.int64([0, 0, 2**20, 2**20])}  # fmt: skip


@pytest.mark.parametrize(
    ("making", "total"),
    [
        ("big = ConstantOfShape<value = float[1] {2}>(shape)", 4),
        ("big = Expand(cell, shape)", 6),
        ("big = Tile(cell, shape)", 6),
        ("big = Pad(cell, pads)", 0),
        ("r = Range(zero, end, one) m = Reshape(r, shape) big = Cast<to = 1>(m)", 6 * 2**20 - 1 + 2**40 - 1),
    ],
)
def test_a_constant_of_terabytes_is_never_made_where_little_of_it_is_read(making, total, device):
    ending = "rows = Gather(big, at) last = Gather<axis = 1>(rows, minus) s = ReduceSum(last) y = Mul(s, x)"
    made = model(f"(float[1] x) => (y) {{ {making} {ending} }}", HUGE | {"minus": np.int64(-1)})
    engine = tactica.build(made, device=device, precision="fp32", effort=0)
    np.testing.assert_allclose(engine.run(ONE)["y"], [total], rtol=1e-6)
    assert engine.report.weight_bytes + engine.report.arena_bytes < 100e6


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(shape)",
        "a = ConstantOfShape(shape) y = MatMul(a, a)",
        "a = ConstantOfShape(shape) b = Softmax(a) c = MatMul(b, b) d = ReduceMax(c) y = Add(d, x)",
        "s = Concat<axis = 0>(shape, shape, shape) y = Expand(x, s)",
        "r = Range(zero, end, one) y = Reshape(x, r)",
        "r = Range(zero, end, one) y = ReduceSum(x, r)",
        "n = Unsqueeze(end, first) s = ConstantOfShape<value = int64[1] {1}>(n) y = Expand(x, s)",
    ],
)
def test_a_constant_too_large_to_hold_is_an_error_within_bounded_memory(nodes, device):
    made = model(f"(float[1] x) => (y) {{ {nodes} }}", HUGE | {"first": np.int64([0])})
    with pytest.raises(tactica.Error, match=r"memory|at most"):
        tactica.build(made, device=device, effort=0).run(ONE)


def test_a_sum_over_a_constant_of_terabytes_is_left_to_run_time():
    made = model("(float[1] x) => (y) { big = ConstantOfShape(shape) s = ReduceMax(big) y = Add(s, x) }", HUGE)
    assert tactica.build(made, device="cpu").report.weight_bytes == 0


def test_a_sparse_weight_that_would_fill_the_memory_is_refused_unread():
    made = model("(float[1] x) => (y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    made.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**15, 2**15]))
    tracemalloc.start()
    try:
        assert "sparse weight 'w'" in refusal(made)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def chain(step, count, first="a0 = Identity(x)"):
    nodes = " ".join(step.format(a=f"a{k}", b=f"a{k + 1}", k=k) for k in range(count))
    ints = {"zero": [0], "one": [1], "two": [2], "three": [3], "end": [2**62], "cube": [-1, 4, 2], "flat": [-1, 8]}
    weights = {name: np.int64(value) for name, value in ints.items()} | {"w": np.eye(8, dtype=np.float32)[::-1]}
    return model(f"(float[N,8] x) => (a{count}) {{ {first} {nodes} }}", weights)


def calls_made(work):
    """A measure of time that does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_the_work_of_a_build_grows_with_the_graph():
    step = "m{k} = MatMul({a}, w) t{k} = Tanh(m{k}) n{k} = Neg(t{k}) {b} = Add(n{k}, x)"
    models = [chain(step, count) for count in (1, 25, 250)]
    _, short, long = (calls_made(lambda: tactica.build(made, device="cpu")) for made in models)  # noqa: B023
    assert long < 12 * short


def test_the_work_of_building_a_split_grows_with_its_width():
    def split(count):
        names = ", ".join(f"y{k}" for k in range(count))
        return model(f"(float[N] x) => ({names}) {{ {names} = Split<num_outputs={count}>(x) }}")

    _, short, long = (calls_made(lambda: tactica.build(split(n), device="cpu")) for n in (2, 8, 80))  # noqa: B023
    assert long < 12 * short


def test_a_chain_far_longer_than_the_recursion_limit_builds(device):
    engine = tactica.build(chain("{b} = Neg({a})", 2001), device=device, effort=0)
    np.testing.assert_array_equal(engine.run({"x": noise(3, 8)})["a2001"], -noise(3, 8))


LONG_FORMULAS = {
    "slices": ("{b} = Slice({a}, one, end, zero)", 100),
    "strided slices": ("c{k} = Concat<axis = 0>({a}, x, {a}) {b} = Slice(c{k}, one, end, zero, three)", 70),
    "views": ("c{k} = Reshape({a}, cube) t{k} = Transpose<perm = [2, 0, 1]>(c{k}) {b} = Reshape(t{k}, flat)", 12),
    "sizes": ("m{k} = Mul({a}, two) d{k} = Div(m{k}, three) {b} = Add(d{k}, s)", 200, "s = Shape(x) a0 = Abs(s)"),
    "floats of sizes": ("m{k} = Sqrt({a}) {b} = Add(m{k}, a0)", 200, "s = Shape(x) a0 = Cast<to = 1>(s)"),
}


@pytest.mark.parametrize("kind", LONG_FORMULAS)
def test_sizes_and_indices_with_long_formulas_are_right(kind, device, tmp_path):
    runs = [{"x": noise(rows, 8)} for rows in (131, 7)]
    check(chain(*LONG_FORMULAS[kind]), *runs, device=device).save(tmp_path / "engine")
    tactica.load(tmp_path / "engine", device).run(runs[0])


def test_many_inputs_of_equal_size_are_found_in_few_imports(monkeypatch):
    inputs = ", ".join(f"float[?,?] x{k}" for k in range(201))
    nodes = " ".join(f"a{k + 1} = Add(a{k}, x{k + 1})" for k in range(200))
    recipe = reader.read(model(f"({inputs}) => (a200) {{ a0 = Neg(x0) {nodes} }}"))
    lowered, lower = [], convert._lower_node
    monkeypatch.setattr(convert, "_lower_node", lambda *given: lowered.append(lower(*given)))
    assert len({tensor.shape for tensor in convert.convert(recipe, Profile()).graph.inputs}) == 1
    assert len(lowered) < 4 * 200


def fenced(array, end):
    """A copy that touches a page which cannot be read or written, at its end or at its start."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = 2 * page - array.nbytes if end else page
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


INDEXED = {
    "Gather": ("y = Gather(x, i)", (2,)),
    "Gather in an epilogue": ("g = Gather(x, i) m = MatMul(rows, w) y = Add(m, g)", (2,)),
    "Gather under a reduction": ("g = Gather(x, i) y = ReduceSum(g)", (2,)),
    "GatherElements": ("y = GatherElements(x, i)", (2, 4)),
    "GatherND": ("y = GatherND(x, i)", (2, 1)),
    "ScatterElements": ("y = ScatterElements(x, i, rows)", (2, 4)),
    "ScatterND": ('y = ScatterND<reduction = "add">(x, i, rows)', (2, 1)),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_an_index_out_of_range_is_reported_with_its_node_and_touches_nothing(kind, device):
    nodes, shape = INDEXED[kind]
    dims = ",".join("?" * len(shape))
    made = model(f"(float[N,4] x, float[2,4] rows, int64[{dims}] i) => (y) {{ [culprit] {nodes} }}")
    made.graph.initializer.append(numpy_helper.from_array(noise(4, 4), "w"))
    valid = np.zeros(shape, np.int64)
    valid[0] = -1
    inputs = {"x": noise(5, 4), "rows": noise(2, 4), "i": valid}
    engine = check(made, inputs, device=device)
    wanted = engine.run(inputs)["y"]
    for index in (5, -6, 2**31, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)):
        wrong = valid.copy()
        wrong.flat[-1] = index
        with pytest.raises(tactica.Error, match="culprit"):
            engine.run(inputs | {"x": fenced(inputs["x"], index > 0), "i": wrong})
    np.testing.assert_array_equal(engine.run(inputs)["y"], wanted)


@pytest.mark.parametrize("indices", [[7], list(range(-2, 98))])
def test_a_constant_index_out_of_range_is_reported_too(indices, device):
    made = model("(float[5] x) => (y) { [culprit] y = Gather(x, i) }", {"i": np.int64(indices)})
    with pytest.raises(tactica.Error, match="culprit"):
        tactica.build(made, device=device, effort=0).run({"x": fenced(noise(5), True)})


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("end", [False, True])
def test_padding_reads_nothing_around_its_input(rows, end):
    made = model("(float[N] x) => (y) { y = Pad(x, pads) }", {"pads": np.int64([40, 40])})
    engine = tactica.build(made, [{"x": ([0], [3], [9])}], "cpu")
    given = fenced(noise(rows), end)
    np.testing.assert_array_equal(engine.run({"x": given})["y"], np.pad(given, 40))


def test_a_tensor_of_more_than_two_to_the_31_elements_is_indexed_rightly(device):
    made = model(
        "(uint8[N,K] x, int64[2] i) => (picked, corner, column) {"
        " f = Reshape(x, flat) picked = Gather(f, i) corner = Slice(x, near, end) t = Transpose(x)"
        " column = Gather(t, last) }",
        {"flat": np.int64([-1]), "near": np.int64([-1, -2]), "end": np.int64([2**62] * 2), "last": np.int64(-1)},
    )
    x = np.zeros((3, 2**30 - 2**27), np.uint8)  # Pages that are never touched take no memory.
    x[:, -1], x[2, -2], x.flat[2**31 + 5] = [1, 2, 3], 4, 5
    got = tactica.build(made, device=device, effort=0).run({"x": x, "i": np.int64([2**31 + 5, -1])})
    assert [y.tolist() for y in got.values()] == [[5, 3], [[4, 3]], [1, 2, 3]]


def test_a_model_file_of_more_than_two_gigabytes_is_parsed(tmp_path):
    def field(number, length):
        sevens = [length >> shift & 0x7F for shift in range(0, 35, 7)]
        return bytes([number << 3 | 2, *(part | 0x80 for part in sevens[:-1]), sevens[-1]])

    size = 2**31 + 8
    tensor = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[size]).SerializeToString() + field(9, size)
    initializer = field(5, len(tensor) + size) + tensor
    with open(tmp_path / "m.onnx", "wb") as file:
        file.write(model("() => (y) { y = Shape(w) }").SerializeToString())
        file.write(field(7, len(initializer) + size) + initializer)
        file.seek(size - 3, 1)
        file.write(b"end")
    made, (raw,) = reader._parse(reader._mapped(tmp_path / "m.onnx", "it"), "it")
    assert (made.graph.initializer[0].dims, len(raw), bytes(raw[-3:])) == ([size], size, b"end")
