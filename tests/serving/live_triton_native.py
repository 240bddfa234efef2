"""Exported models in the real tritonserver, which is given no Python backend. `make test-serve` runs these."""

import subprocess
import sys

import numpy as np
import pytest
from live_triton import ODD_NAME, serve
from serving_support import MAX_ROWS, assert_looked_up, ids, infer, infer_from_threads, lookup_engine
from support import model, noise
from tritonclient.http import InferenceServerClient, InferRequestedOutput
from tritonclient.utils import InferenceServerException

import tactica

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def address(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("native")
    odd = model(
        "(float[N,2] x, float k) => (float[N,2] y, float total, int64[2,?] where) "
        "{ y = Mul(x, k) total = ReduceSum<keepdims=0>(x) where = NonZero(x) }"
    )
    odd.graph.output[0].name = odd.graph.node[0].output[0] = ODD_NAME
    engines = {"lookup": lookup_engine(device), "odd": tactica.build(odd, device=device, effort=0)}
    for name, operator in (("flat", "Neg"), ("mixing", "Softmax")):
        engines[name] = tactica.build(
            model(f"(float[N] x) => (float[N] y) {{ y = {operator}(x) }}"), None, device, effort=0
        )
    for name, engine in engines.items():
        engine.save(path := folder / f"{name}.engine")
        subprocess.run(
            [sys.executable, "-m", "tactica", "export", path, "--triton-repository", folder / "models"], check=True
        )
    config = folder / "models" / "lookup" / "config.pbtxt"  # With a longer wait, requests are sure to meet.
    config.write_text(config.read_text().replace("microseconds: 1000", "microseconds: 300000"))
    (folder / "backends").mkdir()
    yield from serve(folder)


@pytest.fixture
def client(address):
    with InferenceServerClient(address) as client:
        yield client


def test_only_independent_rows_are_batched(client):
    assert client.get_model_config("lookup")["max_batch_size"] == MAX_ROWS
    assert client.get_model_config("mixing")["max_batch_size"] == 0
    assert infer(client, "mixing", {"x": np.ones(4, "f")})["y"].tolist() == [0.25] * 4


def test_requests_share_runs_and_a_bad_one_harms_no_other(client, address):
    sent = [np.full((1, 3), 777) if at == 5 else ids(1 + at % 3, seed=at) for at in range(24)]
    for at, answer in enumerate(infer_from_threads(address, "lookup", [{"ids": x} for x in sent])):
        if at == 5:
            assert answer.status() == "400" and "range" in answer.message()
        else:
            assert_looked_up(answer, sent[at])
    assert client.get_inference_statistics("lookup")["model_stats"][0]["execution_count"] < len(sent) - 1


def test_a_shape_outside_the_profile_gets_400_with_the_cause(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*'ids'.*7"):
        infer(client, "lookup", {"ids": ids(1, 7)})


def test_scalars_odd_names_and_sizes_from_data(client):
    inputs = {"x": np.float32([[1, 0], [0, 0], [3, 4]]), "k": np.float32([2])}
    outputs = infer(client, "odd", inputs)
    np.testing.assert_array_equal(outputs[ODD_NAME], 2 * inputs["x"], strict=True)
    assert (outputs["total"].tolist(), outputs["where"].tolist()) == ([8], [[0, 2, 2], [0, 0, 1]])
    assert infer(client, "odd", inputs | {"x": np.zeros((1, 2), "f")})["where"].shape == (2, 0)
    assert list(infer(client, "odd", inputs, outputs=[InferRequestedOutput("total")])) == ["total"]


def test_rows_that_are_scalars(client):
    np.testing.assert_array_equal(infer(client, "flat", {"x": noise(3, 1)})["y"], -noise(3, 1), strict=True)
