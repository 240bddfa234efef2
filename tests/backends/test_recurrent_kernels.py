"""The kernels that take RNN, GRU and LSTM through all their steps in one launch."""

import dataclasses

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cuda.backend import CudaBackend
from tactica.backends.cuda.recurrent import kernels
from tactica.backends.cuda.recurrent.partitions import partitions

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 3e-3, "bf16": 3e-2}
BOTH = 'direction="bidirectional"'


def layer(op, hidden, attributes):
    """With every optional input and output. Gives the model, and a function of the items' lengths for its inputs."""
    ways, rows = 1 + (BOTH in attributes), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    states = "hc" if op == "LSTM" else "h"
    weights = {"w": noise(ways, rows, 8) / 3, "r": noise(ways, rows, hidden) / (1.5 * hidden**0.5)}
    weights |= {"b": noise(ways, 2 * rows) / 4} | ({"p": noise(ways, 3 * hidden) / 2} if op == "LSTM" else {})
    given, ends = ([f"float[{ways},n,{hidden}] {name}{suffix}" for name in states] for suffix in ("", "_end"))
    made = model(
        f"""(float[t,n,8] x, int32[n] lengths, {", ".join(given)}) => (float[t,{ways},n,{hidden}] y, {", ".join(ends)})
        {{ y, {", ".join(f"{name}_end" for name in states)} = {op}<hidden_size={hidden}, {attributes}>
        (x, w, r, b, lengths, {"h, c, p" if op == "LSTM" else "h"}) }}""",
        weights,
    )

    def inputs(*lengths):
        found = {name: noise(ways, len(lengths), hidden, seed=ord(name)) for name in states}
        return found | {"x": noise(max(lengths), len(lengths), 8), "lengths": np.int32(lengths)}

    return made, inputs


def hold(made, inputs, precision, effort=0):
    engine = tactica.build(made, device="cuda", precision=precision, effort=effort)
    assert engine.report.passed_over == []
    assert engine.report.steps["recurrence"] == 1
    for given in (inputs(5, 0, 3), inputs(*[2, 3, 1] * 12)):
        wanted = reference(made, given)
        for _ in range(3):  # Later runs replay a graph, and find the last run's rounds in their scratch.
            assert_close(engine.run(given), wanted, TOLERANCES[precision])
    return engine


@pytest.mark.parametrize(
    ("op", "hidden", "attributes", "precision", "exchange", "shape"),
    [
        ("LSTM", 64, BOTH, "fp16", "cluster", (2, 1, 1)),
        ("LSTM", 50, "clip=0.9, input_forget=1", "fp16", "grid", (2, 2, 2)),
        ("LSTM", 20, BOTH, "fp32", "grid", (1, 2, 1)),
        ("LSTM", 168, 'direction="reverse"', "tf32", "grid", (8, 1, 1)),
        ("GRU", 37, BOTH, "tf32", "cluster", (1, 4, 4)),
        ("GRU", 24, f"{BOTH}, linear_before_reset=1", "bf16", "block", (4, 1, 1)),
        ("GRU", 40, 'direction="forward"', "fp16", "grid", (3, 1, 1)),
        ("RNN", 13, 'activations=["Softsign"]', "fp32", "block", (2, 2, 1)),
    ],
)
def test_each_partition_is_right(op, hidden, attributes, precision, exchange, shape, monkeypatch):
    def only(spec, request):
        # On so small a card a block group must take several runs of items in turn.
        request.target = dataclasses.replace(request.target, processors=8)
        ways = (one for one in partitions(spec, request) if one.exchange == exchange)
        found.extend(one for one in ways if (one.unit_tiles, one.split_k, one.item_tiles) == shape)
        return found[:1]

    found = []
    monkeypatch.setattr(kernels, "partitions", only)
    hold(*layer(op, hidden, attributes), precision)
    assert found or exchange == "cluster"


@pytest.mark.parametrize(("op", "attributes"), [("LSTM", BOTH), ("GRU", 'direction="reverse"')])
def test_the_generic_kernel_is_right(op, attributes, monkeypatch):
    monkeypatch.setattr(CudaBackend, "candidates", lambda *_: [])
    hold(*layer(op, 21, attributes), "fp32")


def test_the_tuner_finds_that_its_candidates_agree():
    made, inputs = layer("LSTM", 40, BOTH)
    shapes = {name: value.shape for name, value in inputs(6, 6, 6).items()}
    engine = tactica.build(made, [{name: (shape,) * 3 for name, shape in shapes.items()}], "cuda", "tf32", effort=1)
    assert engine.report.timed
    assert engine.report.passed_over == []
    assert_close(engine.run(inputs(6, 1, 4)), reference(made, inputs(6, 1, 4)), TOLERANCES["tf32"])


def test_a_float16_model_keeps_its_cell_in_float32():
    """The cell gains 2**-12 in each step, which float16 would drop once it holds 1."""
    bias = np.float16([20, 20, 20, 2**-12, 0, 0, 0, 0]).reshape(1, 8)
    made = model(
        "(float16[64,1,1] x) => (float16[1,1,1] end) { y, h, end = LSTM<hidden_size=1>(x, w, w, b, , , c) }",
        {"w": np.zeros((1, 4, 1), np.float16), "b": bias, "c": np.ones((1, 1, 1), np.float16)},
    )
    got = tactica.build(made, device="cuda", effort=0).run({"x": np.zeros((64, 1, 1), np.float16)})
    assert got["end"].item() == 1 + 2**-6


def test_a_state_that_outgrows_float16_is_still_right():
    made = model(
        '(float[20,1,2] x) => (float[1,1,2] h) { y, h = RNN<hidden_size=2, activations=["Relu"]>(x, w, r) }',
        {"w": np.eye(2, dtype=np.float32)[None], "r": 2 * np.eye(2, dtype=np.float32)[None]},
    )
    got = tactica.build(made, device="cuda", precision="fp16", effort=0).run({"x": np.ones((20, 1, 2), np.float32)})
    assert_close(got, {"h": np.full((1, 1, 2), 2**20 - 1, np.float32)}, 5e-3)
