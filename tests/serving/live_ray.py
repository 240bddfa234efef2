"""NVIDIA's client against real servers on loopback. `make test-serve` runs these."""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import psutil
import pyarrow.parquet
import pytest
from serving_support import MAX_ROWS, TABLE, assert_looked_up, ids, infer, infer_from_threads, lookup_engine
from support import model
from tritonclient.http import InferenceServerClient, InferRequestedOutput
from tritonclient.utils import InferenceServerException

import tactica
from tactica.serving.ray_session import confined
from tactica.serving.settings import Settings

pytestmark = pytest.mark.timeout(900)
SERVE = [sys.executable, "-m", "tactica", "serve"]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def descendants(pid=None):
    return alive(psutil.Process(pid).children(recursive=True))


def assert_on_loopback(processes):
    connections = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            connections += process.net_connections()
    assert sum(one.status == psutil.CONN_LISTEN for one in connections) > 3
    for host in {end.ip for one in connections for end in (one.laddr, one.raddr) if end}:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, host


@contextlib.contextmanager
def served(path, *flags, stop=signal.SIGTERM):
    command = [*SERVE, path, "--name", "m", "--port", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://(127\.0\.0\.1:\d+)", process.stdout.readline())[1]
            started = descendants(process.pid)
            with InferenceServerClient(address, network_timeout=200) as client:
                yield SimpleNamespace(address=address, client=client, process=psutil.Process(process.pid))
        finally:
            process.send_signal(stop)
            print(process.stdout.read())  # Ray may report a killed replica late, and a closed pipe would fail that.
    assert process.returncode == 0
    wait_for(lambda: not alive(started), 60)


def metric(server, name):
    with urllib.request.urlopen(f"http://{server.address}/metrics") as page:
        return float(re.search(rf'^tactica_{name}{{model="m"}} (\S+)', page.read().decode(), re.M)[1])


@pytest.fixture(scope="module")
def path(tmp_path_factory, device):
    path = tmp_path_factory.mktemp("live") / "m.engine"
    lookup_engine(device).save(path)
    return path


class TestOneMachine:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, path, device):
        limits = ("--max-request-mib", 1, "--max-queue", 12)
        with served(path, "--device", device, "--batch", "--batch-wait-ms", 300, *limits, stop=signal.SIGINT) as server:
            yield server

    def test_health_and_metadata(self, server):
        client = server.client
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["name"] == "tactica"
        assert client.get_model_metadata("m")["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"binary": False, "outputs": [InferRequestedOutput(name, False) for name in ("rows", "twice")]},
            {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
            {"request_compression_algorithm": "deflate", "model_version": "1"},
        ],
    )
    def test_inference(self, server, options):
        assert_looked_up(infer(server.client, "m", {"ids": ids(3)}, **options), ids(3))

    def test_requests_share_runs(self, server):
        def extra():
            return metric(server, "batch_requests_sum") - metric(server, "batch_requests_count")

        before, sent = extra(), [ids(1 + seed % 4, seed=seed) for seed in range(32)]
        for outputs, one in zip(infer_from_threads(server.address, "m", [{"ids": x} for x in sent]), sent, strict=True):
            assert_looked_up(outputs, one)
        assert extra() > before

    def test_bad_requests_harm_no_other(self, server):
        bad = {2: (np.full((1, 3), 777), "400"), 4: (ids(MAX_ROWS + 1), "400"), 6: (ids(1 << 18), "413")}
        sent = [bad[at][0] if at in bad else ids(1, seed=at) for at in range(8)]
        for at, answer in enumerate(infer_from_threads(server.address, "m", [{"ids": x} for x in sent])):
            if at in bad:
                assert answer.status() == bad[at][1], answer
            else:
                assert_looked_up(answer, sent[at])

    def test_full_queue_gets_503(self, server):
        host, port = server.address.split(":")
        with contextlib.ExitStack() as stack:
            for _ in range(12):  # Each holds its place until its body comes.
                slow = stack.enter_context(socket.create_connection((host, int(port))))
                slow.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nHost: m\r\nContent-Length: 9\r\n\r\n")
            wait_for(lambda: metric(server, "queued_requests") == 12)
            with pytest.raises(InferenceServerException, match=r"\[503\] the queue is full"):
                infer(server.client, "m", {"ids": ids(1)})
        wait_for(lambda: metric(server, "queued_requests") == 0)
        assert_looked_up(infer(server.client, "m", {"ids": ids(1)}), ids(1))

    def test_every_socket_is_on_loopback(self, server):
        assert_on_loopback([server.process, *descendants(server.process.pid)])

    def test_taken_port_is_an_error(self, server, path, cli):
        ended = cli("serve", path, "--port", server.address.split(":")[1])
        assert ended.status == 1 and "cannot listen" in ended.err


def test_request_in_hand_is_answered_before_the_server_stops(path, device):
    body = json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 1], "data": [21]}]}).encode()
    with served(path, "--device", device) as server, contextlib.closing(HTTPConnection(server.address)) as slow:
        slow.putrequest("POST", "/v2/models/m/infer")
        slow.putheader("Content-Length", len(body))
        slow.endheaders()
        wait_for(lambda: metric(server, "queued_requests") == 1)
        server.process.terminate()
        wait_for(lambda: slow.port not in [one.laddr.port for one in server.process.net_connections() if not one.raddr])
        slow.send(body)
        assert json.load(slow.getresponse())["outputs"][1]["data"] == [42]
        wait_for(lambda: not alive([server.process]))


def test_replicas_must_fit_this_machines_gpus():
    from tactica.serving.deployment import placement

    machine = {"CPU": 8, "GPU": 2}
    assert placement(Settings("m", replicas=4, gpus_per_replica=0.5), machine)[1] == {"num_cpus": 2, "num_gpus": 0.5}
    with pytest.raises(tactica.DeviceError, match=r"3 x 0\.6 GPUs, but this machine has 2"):
        placement(Settings("m", replicas=3, gpus_per_replica=0.6), machine)


def test_accelerator_detection_asks_no_metadata_service():
    with mock.patch("requests.get") as get, confined():
        from ray._private.accelerators import TPUAcceleratorManager

        TPUAcceleratorManager.get_current_node_accelerator_labels()
    get.assert_not_called()


class TestCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        """Two nodes, each with room for one replica. The GPUs are only Ray's bookkeeping."""
        with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)), confined():
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                with mock.patch("ray._private.utils.write_ray_address"):  # Or `ray.init()` elsewhere would join it.
                    for _ in range(2):
                        cluster.add_node(num_cpus=1, num_gpus=1, include_dashboard=False)
                yield cluster
            finally:
                cluster.shutdown()

    @staticmethod
    def replicas():
        found = []
        for process in descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * " ".join(process.cmdline()).startswith("ray::ServeReplica")
        return found

    def test_service_goes_on_when_a_replica_is_killed(self, cluster, path, tmp_path):
        (copy := tmp_path / "copy.engine").write_bytes(path.read_bytes())
        with served(copy, "--address", cluster.address, "--replicas", 2, "--device", "cpu") as server:
            copy.unlink()  # The replica that takes over cannot get the engine from the disk.
            victim, survivor = self.replicas()
            assert victim.ppid() != survivor.ppid(), "they are on one node"
            assert_on_loopback(descendants())
            sent = [ids(2, seed=seed) for seed in range(400)]
            with ThreadPoolExecutor(1) as pool:
                load = pool.submit(infer_from_threads, server.address, "m", [{"ids": x} for x in sent])
                wait_for(lambda: metric(server, "requests_total") >= 40)
                victim.kill()
                assert not load.done()
            for answer, one in zip(load.result(), sent, strict=True):
                if isinstance(answer, InferenceServerException):
                    assert answer.status() == "503" and "replica" in answer.message()
                else:
                    assert_looked_up(answer, one)
            assert sum(isinstance(answer, Exception) for answer in load.result()) <= 40
            wait_for(lambda: set(self.replicas()) - {victim, survivor})
            survivor.kill()  # From here on, only a replacement can answer.
            wait_for(lambda: isinstance(infer_from_threads(server.address, "m", [{"ids": ids(1)}])[0], dict))
            assert_looked_up(infer(server.client, "m", {"ids": ids(5)}), ids(5))
        wait_for(lambda: not self.replicas(), 60)

    def test_each_replica_is_given_a_gpu(self, cluster, path):
        import ray

        with served(path, "--address", cluster.address, "--replicas", 2) as server:
            state = ray._private.state.GlobalState()
            state._initialize_global_state(cluster.global_state.gcs_options)
            try:
                wait_for(lambda: not any(node.get("GPU") for node in state.available_resources_per_node().values()), 60)
            finally:
                state.disconnect()
            assert_looked_up(infer(server.client, "m", {"ids": ids(2)}), ids(2))

    def test_replicas_error_reaches_the_terminal(self, cluster, tmp_path):
        fixed = tactica.build(model("(float[1,2] x) => (float[1,2] y) { y = Neg(x) }"), device="cpu")
        fixed.save(tmp_path / "m.engine")
        command = [*SERVE, tmp_path / "m.engine", "--port", "0", "--batch", "--address", cluster.address]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert ended.returncode == 1 and "Traceback" not in ended.stderr
        assert "error: batching needs an input with a dynamic first axis" in ended.stderr


def test_example_embeds_each_line_and_writes_parquet(tmp_path):
    inputs = ", ".join(f"int64[N,S] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    text = f"({inputs}) => (float[N,S,8] last_hidden_state) {{ last_hidden_state = Gather(table, input_ids) }}"
    onnx.save(model(text, {"table": TABLE}), tmp_path / "model.onnx")
    words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(len(TABLE))}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    lines = {" ".join(f"w{n}" for n in row): row for row in (ids(1, 2 + seed % 5, seed)[0] for seed in range(70))}
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    example = Path(__file__).parents[2] / "examples" / "embed.py"
    command = [sys.executable, example, "model.onnx", "tokenizer.json", "lines.txt", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows:
        mean = TABLE[lines[row["text"]]].mean(axis=0)
        np.testing.assert_allclose(row["embedding"], mean / np.linalg.norm(mean), atol=1e-6)
