"""Joining requests in a server, and cutting batches in a job."""

from unittest import mock

import numpy as np
import pytest
from serving_support import MAX_ROWS, TABLE, assert_looked_up, ids, lookup_engine
from support import model, noise

import tactica
from tactica.serving import Predictor
from tactica.serving.batching import BatchRunner


@pytest.fixture(scope="module")
def engine(device):
    return lookup_engine(device)


def built(text, device, *profiles):
    return tactica.build(model(text), list(profiles) or None, device, effort=0)


def shared_by(runner, requests):
    results = runner.run([{"ids": sent} for sent in requests])
    for result, sent in zip(results, requests, strict=True):
        assert_looked_up(result.outputs, sent)
    return [result.shared_by for result in results]


def test_requests_join_up_to_the_profiles_max(engine):
    requests = [ids(rows, seed=seed) for seed, rows in enumerate([1, 7, 8, 1, 2, MAX_ROWS])]
    assert shared_by(BatchRunner(engine), requests) == [3, 3, 3, 2, 2, 1]
    assert shared_by(BatchRunner(engine, max_rows=8), requests) == [2, 2, 1, 2, 2, 1]


def test_only_requests_of_one_length_join(engine):
    requests = [ids(1, length, seed) for seed, length in enumerate([2, 5, 2, 6, 5, 2])]
    assert shared_by(BatchRunner(engine), requests) == [3, 2, 3, 1, 2, 3]


def test_each_profile_has_its_own_max(device):
    engine = lookup_engine(device, [{"ids": ((1, 1), (2, 2), (4, 2))}, {"ids": ((1, 3), (2, 3), (2, 9))}])
    requests = [ids(1, length, seed) for seed, length in enumerate([2] * 4 + [9] * 4)]
    assert shared_by(BatchRunner(engine), requests) == [4] * 4 + [2] * 4


@pytest.mark.parametrize("bad", [np.full((1, 3), 777), ids(0), ids(MAX_ROWS + 1), ids(1, 7), ids(1)[0], np.array(1)])
def test_bad_request_harms_no_other_in_its_batch(engine, bad):
    before, after = ids(2, seed=1), ids(3, seed=2)
    first, failed, last = BatchRunner(engine).run([{"ids": before}, {"ids": bad}, {"ids": after}])
    assert failed.is_callers_fault and failed.error and not failed.outputs
    assert_looked_up(first.outputs, before)
    assert_looked_up(last.outputs, after)


def test_requests_join_only_where_their_shared_inputs_are_equal(device):
    runner = BatchRunner(built("(float[N,2] x, float k) => (float[N,2] y) { y = Mul(x, k) }", device))
    requests = [{"x": noise(1, 2, seed=seed), "k": np.array(k, "f")} for seed, k in enumerate([2, 4, 2])]
    results = runner.run(requests)
    assert [result.shared_by for result in results] == [2, 1, 2]
    for result, request in zip(results, requests, strict=True):
        np.testing.assert_array_equal(result.outputs["y"], request["x"] * request["k"], strict=True)


HITS = "(float[N,2] x) => (float[M] y) { f = Reshape(x, flat) k = Greater(f, zero) y = Compress(f, k) }"
SCALED = "(float[N,2] x) => (float[N,2] y) { m = ReduceMax(x) y = Div(x, m) }"
ROWS = np.array([[4, 8], [-1, -2]], "f")
ALONE = [(HITS, [[4, 8], []]), (SCALED, [[0.5, 1], [1, 2]])]


def with_constants(text, device, *profiles):
    made = model(text, {"flat": [-1], "zero": np.float32(0)})
    return tactica.build(made, list(profiles) or None, device, effort=0)


@pytest.mark.parametrize(("text", "alone"), ALONE)
def test_requests_that_may_affect_each_other_run_one_by_one(device, caplog, text, alone):
    results = BatchRunner(with_constants(text, device)).run([{"x": row[None]} for row in ROWS])
    assert [result.outputs["y"].ravel().tolist() for result in results] == alone
    assert "not joined" in caplog.text


@pytest.mark.parametrize(("text", "alone"), ALONE)
def test_predictor_gives_each_row_what_it_gives_alone(device, text, alone):
    column = Predictor(with_constants(text, device).to_bytes(), device)({"x": ROWS})["y"]
    assert [row.tolist() for row in column] == alone


def test_predictor_refuses_rows_that_mix_and_cannot_run_alone(device):
    predict = Predictor(with_constants(SCALED.replace("N", "2"), device).to_bytes(), device)
    with pytest.raises(tactica.ShapeError, match="at least 2 rows at once, and node"):
        predict({"x": ROWS})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[1,2] x) => (float[1,2] y) { y = Relu(x) }", "dynamic first axis"),
        ("(float[N,2] x) => (float[1,1] y) { y = ReduceSum(x) }", "cannot be split"),
    ],
)
def test_model_with_no_batch_is_refused(device, text, cause):
    with pytest.raises(tactica.Error, match=cause):
        BatchRunner(built(text, device))


def test_max_batch_beyond_the_profile_is_refused(engine):
    with pytest.raises(tactica.Error, match=f"ends at a batch of {MAX_ROWS}"):
        BatchRunner(engine, MAX_ROWS + 1)


def test_predictor_loads_once_and_cuts_batches_to_the_profile(engine, device):
    with mock.patch.object(tactica, "load", wraps=tactica.load) as load:
        predict = Predictor(engine.to_bytes(), device, columns={"ids": "tokens"})
        for rows in (1, 2 * MAX_ROWS + 3):
            result = predict({"tokens": ids(rows), "line": np.arange(rows)})
            assert_looked_up(result, ids(rows))
            assert list(result) == ["line", "rows", "twice"] and result["line"].tolist() == list(range(rows))
    assert load.call_count == 1


def test_predictor_fills_a_fixed_batch(device):
    predict = Predictor(built("(float[4,2] x) => (float[4,2] y) { y = Neg(x) }", device).to_bytes(), device)
    np.testing.assert_array_equal(predict({"x": noise(6, 2)})["y"], -noise(6, 2), strict=True)


def test_predictor_keeps_the_order_of_ragged_rows(engine, device):
    rows = [ids(1, length, seed)[0] for seed, length in enumerate([2, 4, 2, 1])]
    result = Predictor(engine.to_bytes(), device)({"ids": np.fromiter(rows, object)})
    assert [row.tolist() for row in result["rows"]] == [TABLE[row].tolist() for row in rows]


@pytest.mark.parametrize(
    ("batch", "cause"),
    [({"x": ids(1)}, "no column 'ids'"), ({"ids": ids(1), "rows": ids(1)}, "would replace"), ({"ids": ids(2, 7)}, "7")],
)
def test_predictor_names_what_is_wrong_with_a_batch(engine, device, batch, cause):
    with pytest.raises(tactica.ShapeError, match=cause):
        Predictor(engine.to_bytes(), device)(batch)
