"""Sequences, optionals, maps and strings."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, check, model, needs_recent_reference, noise, reference

import tactica

ML = ', "ai.onnx.ml" : 3'
NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": np.int64(-1)}


def build(made, device):
    return tactica.load(tactica.build(made, device=device, precision="fp32", effort=0).to_bytes(), device=device)


def text(*items):
    return np.array(items, object)


def test_a_sequence_in_plain_sight_never_reaches_the_host(device):
    made = model(
        """(float[n,4] x) => (float[?,?,?] y, float[?,4] tail, int64 parts) {
        halves = SplitToSequence<axis=1>(x, two)
        left = SequenceAt(halves, zero)
        grown = Exp(left)
        three = SequenceInsert(halves, grown, one)
        rest = SequenceErase(three, zero)
        y = ConcatFromSequence<axis=-1, new_axis=1>(rest)
        pairs = SplitToSequence(x, two)
        tail = SequenceAt(pairs, last)
        parts = SequenceLength(pairs) }""",
        NUMBERS,
    )
    engine = check(made, *({"x": noise(n, 4)} for n in (1, 4, 7)), device=device)
    assert "host" not in engine.report.steps


def test_a_loop_collects_tensors_of_different_sizes(device):
    made = model(
        """(float[n,2] x) => (float[?,2] y) {
        size = Shape<end=1>(x)
        none = SequenceEmpty()
        all = Loop(size, , none) <body = step (int64 i, bool on, seq(float) a) => (bool go, seq(float) b) {
            go = Identity(on)
            start = Unsqueeze(i, axes)
            rest = Slice(x, start, size)
            b = SequenceInsert(a, rest) }>
        joined = ConcatFromSequence<axis=0>(all)
        y = Tanh(joined) }""".replace("seq(float)", "seq(float[?,2])"),
        {"axes": np.int64([0])},
    )
    engine = check(made, {"x": noise(4, 2)}, {"x": noise(1, 2)}, device=device)
    assert engine.report.steps["host"]


def test_a_sequence_may_mix_ranks_that_the_file_does_not_record(device):
    made = model(
        """(seq(float[]) xs) => (seq(float[]) ys) {
        ys = SequenceMap(xs) <body = each (float[] x) => (float[] y) { y = Neg(x) }> }"""
    )
    engine = build(made, device)
    for xs in ([noise(2)], [noise(2, 3), noise(4), noise(1, 1)], []):
        ys = engine.run({"xs": xs})["ys"]
        assert [y.tolist() for y in ys] == [(-x).tolist() for x in xs]


def test_a_wrong_sequence_is_refused_by_name(device):
    engine = build(model("(seq(float[n]) xs, int64 at) => (float[n] y) { [pick] y = SequenceAt(xs, at) }"), device)
    for xs, at, cause in [
        (noise(2, 2), 0, "'xs' is a sequence, so it must be a list"),
        ([np.zeros(2)], 0, "'xs' must hold tensors of float32, but has one of float64"),
        (None, 0, "'xs' is None"),
        ([noise(2)], 1, "'pick'.*position, 1, is outside a sequence of 1"),
        ([noise(2, 3)], 0, "'pick' gave a result of shape 2x3"),
    ]:
        with pytest.raises(tactica.Error, match=cause):
            engine.run({"xs": xs, "at": np.int64(at)})


def test_an_optional_may_be_none_going_in_and_coming_out(device):
    made = model("""(optional(float[n]) x) => (optional(float[n]) y) {
        there = OptionalHasElement(x)
        y = If(there) <
            then_branch = a () => (optional(float[n]) u) { t = OptionalGetElement(x) s = Neg(t) u = Optional(s) },
            else_branch = b () => (optional(float[n]) v) { v = Optional() }> }""")
    empty = made.graph.node[1].attribute[1].g.node[0]
    empty.attribute.append(onnx.helper.make_attribute("type", made.graph.input[0].type.optional_type.elem_type))
    engine = build(made, device)
    assert engine.run({"x": None})["y"] is None
    assert_array_equal(engine.run({"x": noise(3)})["y"], -noise(3), strict=True)


def test_a_loop_carries_an_optional_sequence(device):
    made = model("""(int64 trips, optional(seq(int64[])) first) => (seq(int64[]) all) {
        all = Loop(trips, , first) <body = step (int64 i, bool on, optional(seq(int64[])) a)
                => (bool go, seq(int64[]) b) {
            go = Identity(on)
            there = OptionalHasElement(a)
            some = If(there) <then_branch = t () => (seq(int64[]) u) { u = OptionalGetElement(a) },
                              else_branch = e () => (seq(int64[]) v) { v = SequenceEmpty<dtype=7>() }>
            b = SequenceInsert(some, i) }> }""")
    engine = build(made, device)
    assert engine.run({"trips": np.int64(3), "first": None})["all"] == [0, 1, 2]
    assert engine.run({"trips": np.int64(1), "first": [np.int64(9)]})["all"] == [9, 0]


def test_strings_are_moved_compared_and_cast(device):
    made = model(
        """(string[n] words, string[n] digits) => (string[?] y, string[?] kinds, bool[n] hit, float[n] x, string[n] s) {
        hit = Equal(words, wanted)
        swapped = Where(hit, digits, words)
        both = Concat<axis=0>(swapped, wanted)
        y = Slice(both, start, end)
        kinds = Unique(words)
        x = Cast<to=1>(digits)
        whole = Cast<to=7>(x)
        s = Cast<to=8>(whole) }""",
        {"wanted": text("é\n'"), "start": np.int64([1]), "end": np.int64([99])},
        opset=19,
    )
    inputs = {"words": text("b", "é\n'", "", "b"), "digits": text("1e3", "-2.5", "7", "0")}
    assert_close(build(made, device).run(inputs), reference(made, inputs))


def test_arithmetic_on_strings_is_refused():
    with pytest.raises(tactica.Error, match="does not take strings"):
        tactica.build(model("(string[2] x) => (string[2] y) { y = Add(x, x) }"), device="cpu")


def test_maps_go_in_and_come_out(device):
    made = model(
        """(map(string, float) x) => (string[1] label, seq(map(string, float)) odds) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x)
        scaled = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 2.0]>(row)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["p", "q", "r"], post_transform="SOFTMAX",
            coefficients=[1.0, 0.0, 0.0, 1.0, -1.0, 0.5], intercepts=[0.0, 0.1, 0.2]>(scaled)
        odds = ai.onnx.ml.ZipMap<classlabels_strings=["p", "q", "r"]>(scores) }""",
        imports=ML,
    )
    engine = build(made, device)
    for x in ({"b": 3.0}, {"a": 4.0, "b": 1.0}):
        got, wanted = engine.run({"x": x}), reference(made, {"x": x})
        assert_array_equal(got["label"], wanted["label"])
        assert got["odds"] == [pytest.approx(wanted["odds"][0], rel=1e-5)]


def numbers(*shape):
    return noise(*shape).reshape(-1).tolist()


def forest(prefix, targets, depth, positive=False):
    """Two trees, each a chain with a leaf at every level, that use every kind of comparison."""
    modes = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
    nodes = [(tree, node) for tree in (0, 1) for node in range(2 * depth + 1)]
    leaves = [(tree, node) for tree, node in nodes if node % 2 or node == 2 * depth]
    weights = noise(len(leaves))
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_modes": ["LEAF" if key in leaves else modes[(key[1] // 2 + key[0]) % 6] for key in nodes],
        "nodes_featureids": [node % 3 for _, node in nodes],
        "nodes_values": [float(node % 5 - 2) for _, node in nodes],
        "nodes_missing_value_tracks_true": [node // 2 % 2 for _, node in nodes],
        "nodes_truenodeids": [0 if (tree, node) in leaves else node + 2 - tree for tree, node in nodes],
        "nodes_falsenodeids": [0 if (tree, node) in leaves else node + 1 + tree for tree, node in nodes],
        f"{prefix}_treeids": [tree for tree, _ in leaves],
        f"{prefix}_nodeids": [node for _, node in leaves],
        f"{prefix}_ids": [k % targets for k in range(len(leaves))],
        f"{prefix}_weights": (np.abs(weights) / 5 if positive else weights).tolist(),
    }


SVM = {"support_vectors": numbers(5, 3), "kernel_params": [0.2, 0.5, 2.0]}
THREE_WAYS = {**SVM, "classlabels_ints": [4, 5, 6], "vectors_per_class": [2, 1, 2], "coefficients": numbers(2, 5)}
TWO_WAYS = {**SVM, "classlabels_ints": [4, 5], "vectors_per_class": [2, 3], "coefficients": numbers(5), "rho": [0.1]}
PREDICTORS = [
    ("TreeEnsembleRegressor", {**forest("target", 1, 6), "n_targets": 1, "base_values": [1.5]}),
    ("TreeEnsembleRegressor", {**forest("target", 2, 30), "n_targets": 2, "aggregate_function": "MAX"}),
    ("TreeEnsembleClassifier", {**forest("class", 1, 3, True), "classlabels_int64s": [0, 1]}),
    ("TreeEnsembleClassifier", {**forest("class", 1, 3), "classlabels_int64s": [3, 9], "post_transform": "LOGISTIC"}),
    ("TreeEnsembleClassifier", {**forest("class", 3, 3, True), "classlabels_strings": ["a", "b", "c"]}),
    ("LinearRegressor", {"coefficients": numbers(2, 3), "intercepts": numbers(2), "targets": 2}),
    ("SVMRegressor", {**SVM, "n_supports": 5, "coefficients": numbers(5), "rho": [0.3], "kernel_type": "POLY"}),
    ("SVMClassifier", {**TWO_WAYS, "kernel_type": "SIGMOID"}),
    ("SVMClassifier", {**THREE_WAYS, "rho": numbers(3), "kernel_type": "RBF"}),
    ("SVMClassifier", {**THREE_WAYS, "rho": numbers(3), "prob_a": [-1.0, -2.0, -0.5], "prob_b": numbers(3)}),
    ("Normalizer", {"norm": "L2"}),
    ("Imputer", {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": 1.0}),
    ("OneHotEncoder", {"cats_int64s": [2, 0, -1]}),
    ("FeatureVectorizer", {"inputdimensions": [4]}),
    ("LabelEncoder", {"keys_floats": [1.0, -2.0], "values_strings": ["a", "b"]}),
]


@pytest.mark.parametrize(("op", "attributes"), PREDICTORS, ids=[op for op, _ in PREDICTORS])
def test_classical_models_agree_with_onnxruntime(op, attributes, device):
    outputs = ["label", "y"][not op.endswith("Classifier") :]
    made = model("(float[n,3] x) => (float y) { y = Identity(x) }", imports=ML)
    made.graph.node[0].CopyFrom(onnx.helper.make_node(op, ["x"], outputs, domain="ai.onnx.ml", **attributes))
    made.graph.ClearField("output")
    made.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    x = np.round(noise(200, 3) * 2)
    x[::7, 1] = np.nan if op.startswith("Tree") else 0
    check(made, {"x": x}, {"x": x[:1]}, device=device)


@needs_recent_reference
def test_the_weights_of_n_grams_follow_the_pool_and_not_the_columns(device):
    made = model("""(string[n] x) => (float[3] y) {
        y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1, ngram_counts=[0,2],
            ngram_indexes=[2,0,1], pool_strings=["a","b","a","b"], weights=[1.0,2.0,3.0]>(x) }""")
    check(made, {"x": text(*"aabacb")}, device=device)
