import differential
import mutations
import pytest
import short_rows
from support import check, model, noise

import tactica
from tactica.backends import c_operations
from tactica.ir import sizes


@pytest.mark.parametrize("seed", range(80))
def test_a_random_graph_is_right_at_every_shape(seed, device):
    assert differential.check(seed, device) is None


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_over_short_rows_are_right(seed, device):
    assert short_rows.wrong_outputs(seed, device) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_graph_runs_or_is_refused_with_a_clear_error(seed):
    case = mutations.random_case(seed)
    assert [found for change in range(8) if (found := mutations.fault(case, 8 * seed + change))] == []


def test_a_read_outside_a_tensor_is_noticed(monkeypatch):
    monkeypatch.setattr(sizes, "inside", lambda position, extent: sizes.ge(position, 0))
    made = model("(float[3] x) => (y) { y = Pad(x, pads) }", {"pads": [1, 1]})
    with differential.in_checked_numpy(), pytest.raises(AssertionError, match="outside its tensor"):
        tactica.build(made, device="cpu").run({"x": noise(3)})


def test_a_wrong_answer_is_noticed(monkeypatch):
    monkeypatch.setitem(c_operations._INFIX, "add", "-")
    in_c = (differential.SEEDS_PER_C_BUILD * k for k in range(10))
    assert any("differs in" in (differential.check(seed) or "") for seed in in_c)


@pytest.mark.parametrize("tail", ["y = ReduceSum(e, zero)", "t = Transpose(e) y = MatMul(t, e)"])
def test_an_empty_sum_over_a_broadcast_reads_nothing(tail):
    body = f"s = Slice(x, zero, one, zero) n = Shape(x) e = Expand(s, n) {tail}"
    made = model(f"(float[N,5] x) => (float[?,?] y) {{ {body} }}", {"zero": [0], "one": [1]})
    with differential.in_checked_numpy():
        check(made, {"x": noise(0, 5)}, {"x": noise(3, 5)}, profiles=[{"x": ((0, 5), (3, 5), (9, 5))}])
