"""Written repositories in the real tritonserver. `make test-serve` runs these.

TACTICA_TRITON_VENV is a virtual environment of this Python version with tactica, NumPy below 2 and nvidia-pytriton.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
from serving_support import MAX_ROWS, assert_looked_up, ids, infer, infer_from_threads, lookup_engine
from support import model, noise
from tritonclient.http import InferenceServerClient
from tritonclient.utils import InferenceServerException

import tactica

pytestmark = pytest.mark.timeout(600)
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
ODD_NAME = 'say "é"'


def write_models(folder, device):
    odd = model(
        "(float[N,2] x, float k, string[M] words) => (float[N,2] y, float total, string[M] same) "
        "{ y = Mul(x, k) total = ReduceSum<keepdims=0>(x) same = Identity(words) }"
    )
    odd.graph.output[0].name = odd.graph.node[0].output[0] = ODD_NAME
    flat = model("(float[N] x) => (float[N] y) { y = Neg(x) }")
    for name, engine, flags in [
        ("lookup", lookup_engine(device), ["--batch", "--batch-wait-ms", "300"]),
        ("odd", tactica.build(odd, device=device, effort=0), []),
        ("flat", tactica.build(flat, device=device, effort=0), ["--batch"]),
    ]:
        engine.save(path := folder / f"{name}.engine")
        command = [sys.executable, "-m", "tactica", "serve", path, "--device", device, *flags]
        subprocess.run([*command, "--triton-repository", folder / "models"], check=True)


def installation():
    """The virtual environment, its packages, and the server's folder among them."""
    venv = Path(os.environ["TACTICA_TRITON_VENV"]).absolute()
    packages = venv / "lib" / f"python{VERSION}" / "site-packages"
    return venv, packages, packages / "pytriton" / "tritonserver"


@pytest.fixture(scope="module")
def address(tmp_path_factory, device):
    folder, home = tmp_path_factory.mktemp("triton"), installation()[2]
    write_models(folder, device)
    shutil.copytree(home / "backends", folder / "backends")
    shutil.copy(home / "python_backend_stubs" / VERSION / "triton_python_backend_stub", folder / "backends" / "python")
    yield from serve(folder)


def serve(folder):
    """Gives the address of a server for the folder's `models` and `backends`."""
    venv, packages, home = installation()
    environment = os.environ | {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        home / "bin" / "tritonserver",
        *(f"--model-repository={folder / 'models'}", f"--backend-directory={folder / 'backends'}"),
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
    ]
    with subprocess.Popen(command, env=environment) as server:
        try:
            while not is_ready(f"127.0.0.1:{port}"):
                assert server.poll() is None, "tritonserver ended"
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def is_ready(address):
    with contextlib.suppress(ConnectionError), InferenceServerClient(address) as client:
        return client.is_server_ready()


@pytest.fixture
def client(address):
    with InferenceServerClient(address) as client:
        yield client


def test_metadata_is_the_engines(client):
    assert client.get_server_metadata()["name"] == "triton"
    assert client.get_model_metadata("lookup")["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert client.get_model_config("lookup")["max_batch_size"] == MAX_ROWS


def test_requests_share_runs_and_a_bad_one_harms_no_other(client, address):
    sent = [np.full((1, 3), 777) if at == 5 else ids(1 + at % 3, seed=at) for at in range(24)]
    for at, answer in enumerate(infer_from_threads(address, "lookup", [{"ids": x} for x in sent])):
        if at == 5:
            assert answer.status() == "400" and "range" in answer.message()
        else:
            assert_looked_up(answer, sent[at])
    assert client.get_inference_statistics("lookup")["model_stats"][0]["execution_count"] < len(sent) - 1


def test_shape_outside_the_profile_gets_400_with_the_cause(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*'ids'.*7"):
        infer(client, "lookup", {"ids": ids(1, 7)})


def test_scalars_strings_and_odd_names(client):
    x, words = noise(3, 2), np.array(["é".encode(), b""], object)
    outputs = infer(client, "odd", {"x": x, "k": np.array([2], "f"), "words": words})
    np.testing.assert_array_equal(outputs[ODD_NAME], 2 * x, strict=True)
    assert outputs["total"].tolist() == [pytest.approx(x.sum(), abs=1e-5)]
    assert outputs["same"].tolist() == words.tolist()


def test_rows_that_are_scalars(client):
    np.testing.assert_array_equal(infer(client, "flat", {"x": noise(3, 1)})["y"], -noise(3, 1), strict=True)
