import numpy as np
import pytest
from optimizing import CARD, kinds, ops, optimized
from support import assert_close, check, model, noise

import tactica
from tactica.ir.ops import Scatter


def assignment(rows, columns, reduction="none"):
    """x[rows, columns] = v, with the table of index pairs that an exporter folds."""
    pairs = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1)
    text = f"(float[40,12] x, float[{len(rows)},{len(columns)}] v) => (float[40,12] y) "
    text += f'{{ s = ScatterND<reduction="{reduction}">(x, pairs, v) y = Relu(s) }}'
    return model(text, {"pairs": pairs}), {"x": noise(40, 12), "v": noise(len(rows), len(columns), seed=1)}


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("rows", [range(40), range(1, 33), range(-20, 0)])
def test_a_slice_assignment_is_one_loop(rows, reduction):
    made, inputs = assignment(rows, range(2, 12), reduction)
    assert kinds(optimized(made)) == ["LoopNest"]
    check(made, inputs)


@pytest.mark.parametrize("rows", [[3] * 9, [0, 1, 2, 4, 8, 9], range(0, 40, 2), range(30, 4, -1), range(-3, 9)])
def test_other_tables_give_the_same_results(rows):
    check(*assignment(rows, range(12)))


def test_a_small_update_stays_a_scatter_with_no_order():
    made, inputs = assignment([5, 6], [1, 2, 3])
    (scatter,) = [op for op in ops(optimized(made)) if isinstance(op, Scatter)]
    assert (len(scatter.parallel), scatter.serial) == (2, ())
    check(made, inputs)


def test_indices_made_from_a_dynamic_shape():
    made = model(
        """(float[N,6] x) => (float[N,6] y) {
            n = Shape<end=1>(x) count = Squeeze(n) r = Range(zero, count, one) rows = Unsqueeze(r, last)
            v = Neg(x) y = ScatterND(x, rows, v) }""",
        {"zero": np.int64(0), "one": np.int64(1), "last": np.array([1])},
    )
    assert kinds(optimized(made)) == ["LoopNest"]
    check(made, *({"x": noise(n, 6)} for n in (5, 1, 0)))


def unfold(table):
    return model("(float[8,30] x) => (float[8,3,14] y) { y = Gather<axis=1>(x, table) }", {"table": table})


WINDOWS = np.arange(3)[:, None] + 2 * np.arange(14)


def test_an_unfold_looks_nothing_up():
    (op,) = ops(optimized(unfold(WINDOWS), **CARD))
    assert not op.body.checks
    check(unfold(WINDOWS), {"x": noise(8, 30)})


def test_a_table_that_leaves_the_axis_is_still_an_error():
    with pytest.raises(tactica.Error, match="Gather"):
        tactica.build(unfold(WINDOWS + 2), device="cpu").run({"x": noise(8, 30)})


def test_a_table_that_became_a_formula_is_frozen_and_another_is_not():
    assert "table" in tactica.build(unfold(WINDOWS), device="cpu").frozen_weights
    engine, x = tactica.build(unfold(WINDOWS**2 % 30), device="cpu"), noise(8, 30)
    engine.refit({"table": WINDOWS})
    assert_close(engine.run({"x": x}), {"y": x[:, WINDOWS]}, 0)
