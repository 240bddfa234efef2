"""The protocol, the limits and the metrics, called as an ASGI application with an engine in this process."""

import asyncio
import gzip
import json
import struct
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from serving_support import TABLE, lookup_engine
from support import model

import tactica
from tactica.serving import front, tensors
from tactica.serving.batching import Runner
from tactica.serving.protocol import JSON_LENGTH
from tactica.serving.settings import Settings

LIMIT = 4096
INFER = "/v2/models/m/infer"


class Local:
    def __init__(self, engine):
        self.signature, self.runner, self.ready = tensors.signature_of(engine), Runner(engine), True

    async def infer(self, inputs, outputs):
        return self.runner.run([inputs])[0]

    def is_ready(self):
        return self.ready


async def send(app, path, body=None, headers=()):
    sent, method = [], "GET" if body is None else "POST"
    body = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    listed = [(key.lower().encode(), str(value).encode()) for key, value in dict(headers).items()]

    async def receive():
        return {"type": "http.request", "body": body}

    async def keep(message):
        sent.append(message)

    await app({"type": "http", "method": method, "path": path, "headers": listed, "query_string": b""}, receive, keep)
    found, raw = {key.decode(): value.decode() for key, value in sent[0]["headers"]}, sent[1]["body"]
    end = int(found.get(JSON_LENGTH.lower(), len(raw)))
    content = raw.decode() if path == "/metrics" else json.loads(raw[:end], parse_constant=pytest.fail)
    return SimpleNamespace(status=sent[0]["status"], content=content, binary=raw[end:], headers=found)


def call(*arguments):
    return asyncio.run(send(*arguments))


def application(backend, queue=4, seconds=60):
    return front.application(backend, Settings("m", max_request_mib=LIMIT / 2**20, max_queue=queue, timeout=seconds))


def request(**changes):
    return {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [3, 4], **changes}]}


def with_binary(content, raw):
    header = json.dumps(content).encode()
    return header + raw, {JSON_LENGTH: len(header)}


def binary_request(raw, size):
    return with_binary(request(data=None, parameters={"binary_data_size": size}), raw)


@pytest.fixture(scope="module")
def engine(device):
    return lookup_engine(device)


@pytest.fixture
def backend(engine):
    return Local(engine)


@pytest.fixture
def app(backend):
    return application(backend)


def test_health_and_metadata(app, backend):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready", "/v2/models/m/versions/1/ready"):
        assert call(app, path).status == 200
    assert "binary_tensor_data" in call(app, "/v2").content["extensions"]
    about = call(app, "/v2/models/m").content
    assert about["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert about["outputs"][0] == {"name": "rows", "datatype": "FP32", "shape": [-1, -1, 8]}
    backend.ready = False
    assert (call(app, "/v2/health/ready").status, call(app, "/v2/health/live").status) == (400, 200)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/v2/models/x", "This server has 'm'"), ("/v2/models/m/versions/2", "no version '2'"), ("/v1", "no GET /v1")],
)
def test_what_is_not_there_gets_404(app, path, cause):
    answer = call(app, path)
    assert answer.status == 404 and cause in answer.content["error"]


@pytest.mark.parametrize("data", [[3, 4], [[3, 4]]])
def test_json_in_gives_json_out(app, data):
    answer = call(app, INFER, {**request(data=data), "id": "seven"}).content
    rows, twice = answer["outputs"]
    assert (answer["id"], rows["shape"], twice["data"]) == ("seven", [1, 2, 8], [6, 8])
    assert rows["data"] == TABLE[3:5].ravel().tolist()


def test_outputs_are_chosen_and_encoded_one_by_one(app):
    content = request(data=None, parameters={"binary_data_size": 16})
    content["outputs"] = [{"name": "twice"}, {"name": "rows", "parameters": {"binary_data": True}}]
    answer = call(app, INFER, *with_binary(content, struct.pack("<2q", 3, 4)))
    twice, rows = answer.content["outputs"]
    assert (twice["data"], rows["parameters"]) == ([6, 8], {"binary_data_size": 64})
    assert answer.binary == TABLE[3:5].tobytes()


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b"{", {}, "not JSON"),
        (b"[" * 4000, {}, "not JSON"),
        (b"[]", {}, "must be a JSON object"),
        ({}, {}, "'ids' is missing"),
        ({"inputs": 3}, {}, "must be a list"),
        ({"inputs": request()["inputs"] * 2}, {}, "listed twice"),
        ({**request(), "outputs": [{"name": "z"}]}, {}, "'z' is not an output"),
        (request(name="x"), {}, "Its inputs are ['ids']"),
        (request(datatype="FP32"), {}, "INT64, not 'FP32'"),
        (request(shape=[-1, 2]), {}, "a list of its sizes"),
        (request(shape=[1, 3]), {}, "3 elements, but 2"),
        (request(shape=[0, 2**62], data=[]), {}, "too large"),
        (request(shape=[2]), {}, "ids"),
        (request(shape=[17, 1], data=[0] * 17), {}, "17"),
        (request(data=[[3], [4]]), {}, "nested as [2, 1]"),
        (request(data=[3, 4.5]), {}, "holds 4.5"),
        (request(data=[3, 2**63]), {}, "outside INT64's range"),
        (request(data=[3, 777]), {}, "range"),
        (request(parameters={"shared_memory_region": "r"}), {}, "shared memory"),
        (*binary_request(bytes(8), 8), "takes 16 bytes"),
        (*binary_request(bytes(8), 16), "8 bytes are left"),
        (*binary_request(bytes(20), 16), "4 bytes more"),
        (request(), {JSON_LENGTH: 9999}, "but the body has"),
        (request(), {"Content-Encoding": "gzip"}, "not gzip"),
        (request(), {"Content-Encoding": "br"}, "Use gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_gets_400_with_the_cause_and_the_next_is_answered(app, body, headers, cause):
    answer = call(app, INFER, body, headers)
    assert answer.status == 400 and cause in answer.content["error"]
    assert call(app, INFER, request()).content["outputs"][1]["data"] == [6, 8]


def test_size_limit_holds_whether_declared_streamed_or_compressed(app):
    fitting = json.dumps(request()).encode().ljust(LIMIT)
    packed = {"Content-Encoding": "gzip"}
    assert [call(app, INFER, *one).status for one in [(fitting,), (gzip.compress(fitting), packed)]] == [200, 200]
    for one in [(b"", {"Content-Length": LIMIT + 1}), (fitting + b" ",), (gzip.compress(fitting + b" "), packed)]:
        answer = call(app, INFER, *one)
        assert answer.status == 413 and str(LIMIT) in answer.content["error"]


def echo(device, declared, *profiles):
    made = model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    backend = Local(tactica.build(made, list(profiles) or None, device, effort=0))
    return front.application(backend, Settings("m", max_request_mib=64, max_queue=4, timeout=60))


@pytest.mark.parametrize("item", [b"0,", b"[],", b'"ab",'])
@pytest.mark.parametrize(
    ("declared", "most_mib", "cause"),
    [("float[4,8]", 1, "at most 'x' [4, 8]"), ("string[2]", 50, "at most 'x' [2]"), ("float[N]", 50, "in binary")],
)
def test_small_body_cannot_take_much_memory(device, item, declared, most_mib, cause):
    app, packed = echo(device, declared), gzip.compress(b'{"inputs": [' + item * ((12 << 20) // len(item)) + b"0]}", 1)
    tracemalloc.start()
    answer = call(app, INFER, packed, {"Content-Encoding": "gzip"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer.status == 413 and cause in answer.content["error"] and peak < most_mib << 20


def test_largest_input_fits_however_its_json_is_laid_out(device):
    x = np.random.default_rng(0).standard_normal((3000, 3, 1))
    app = echo(device, "double[N,3,1]", {"x": ((1, 3, 1), (1, 3, 1), x.shape)})
    entry = {"name": "x", "datatype": "FP64", "shape": x.shape, "data": x.tolist()}
    answer = call(app, INFER, json.dumps({"inputs": [entry]}, indent=4).encode())
    assert answer.content["outputs"][0]["data"] == x.ravel().tolist()
    texts = ['\\",[{' * 9000, "\\"]
    entry = {"name": "x", "datatype": "BYTES", "shape": [2], "data": texts}
    assert call(echo(device, "string[2]"), INFER, {"inputs": [entry]}).content["outputs"][0]["data"] == texts


@pytest.mark.parametrize(
    ("declared", "shape"), [("float[2,3]", [2, 3]), ("float[N,2]", [3, 2]), ("int32[N,S,2]", [1, 3, 2])]
)
def test_raw_request_takes_its_shape_from_its_length(device, declared, shape):
    app, raw = echo(device, declared), struct.pack("<6f", *range(6))
    answer = call(app, INFER, raw, {JSON_LENGTH: 0})
    assert (answer.content["outputs"][0]["shape"], answer.binary) == (shape, raw)
    assert "raw request has 20" in call(app, INFER, raw[:20], {JSON_LENGTH: 0}).content["error"]


def test_raw_request_is_one_string_and_needs_a_shape_that_follows(device):
    assert call(echo(device, "string[1]"), INFER, b"abc", {JSON_LENGTH: 0}).binary == b"\3\0\0\0abc"
    assert "cannot give its shape" in call(echo(device, "uint8[N,H,W]"), INFER, b"a", {JSON_LENGTH: 0}).content["error"]


def test_full_queue_gets_503_and_those_in_it_are_answered(backend):
    async def scenario():
        arrived, gate, infer = asyncio.Semaphore(0), asyncio.Event(), backend.infer

        async def held(*arguments):
            arrived.release()
            await gate.wait()
            return await infer(*arguments)

        backend.infer, app = held, application(backend, queue=2)
        waiting = [asyncio.create_task(send(app, INFER, request())) for _ in range(2)]
        for _ in waiting:
            await arrived.acquire()
        refused = await send(app, INFER, request())
        gate.set()
        return [refused, *await asyncio.gather(*waiting), await send(app, INFER, request())]

    answers = asyncio.run(scenario())
    assert [answer.status for answer in answers] == [503, 200, 200, 200]
    assert "--max-queue" in answers[0].content["error"] and "retry-after" in answers[0].headers


@pytest.mark.parametrize(("fault", "status"), [(None, 504), (front.Unavailable("gone"), 503), (KeyError("k"), 500)])
def test_failing_replica_gives_its_place_in_the_queue_back(backend, fault, status):
    async def failing(*_):
        if fault:
            raise fault
        await asyncio.Event().wait()

    backend.infer, app = failing, application(backend, queue=1, seconds=60 if fault else 0.01)
    answers = [call(app, INFER, request()) for _ in range(2)]
    assert [answer.status for answer in answers] == [status] * 2
    assert "queue" not in answers[1].content["error"]


def test_metrics_count_requests_errors_and_latency(app):
    for body in (request(), request(), request(name="x")):
        call(app, INFER, body)
    lines = call(app, "/metrics").content.splitlines()
    assert 'tactica_requests_total{model="m"} 3.0' in lines
    assert 'tactica_errors_total{code="400",model="m"} 1.0' in lines
    assert 'tactica_request_seconds_count{model="m"} 2.0' in lines
    assert 'tactica_queued_requests{model="m"} 0.0' in lines


@pytest.mark.parametrize(
    ("onnx_type", "datatype", "data", "raw"),
    [
        ("bool", "BOOL", [True, False], b"\1\0"),
        ("uint64", "UINT64", [2**64 - 1, 0], struct.pack("<2Q", 2**64 - 1, 0)),
        ("float16", "FP16", [0.5, "-Infinity"], struct.pack("<2e", 0.5, -np.inf)),
        ("float", "FP32", ["NaN", "Infinity"], struct.pack("<2f", np.nan, np.inf)),
        ("bfloat16", "BF16", [1.0, -2.0], b"\x80\x3f\x00\xc0"),
        ("string", "BYTES", ["é", ""], b"\2\0\0\0\xc3\xa9\0\0\0\0"),
    ],
)
def test_types_cross_from_each_encoding_to_the_other(device, onnx_type, datatype, data, raw):
    made = model(f"({onnx_type}[N] x) => ({onnx_type}[N] y) {{ y = Identity(x) }}")
    app = application(Local(tactica.build(made, device=device, effort=0)))
    entry = {"name": "x", "datatype": datatype, "shape": [2]}
    assert (
        call(app, INFER, {"inputs": [entry | {"data": data}], "parameters": {"binary_data_output": True}}).binary == raw
    )
    answer = call(app, INFER, *with_binary({"inputs": [entry | {"parameters": {"binary_data_size": len(raw)}}]}, raw))
    assert answer.content["outputs"] == [entry | {"name": "y", "data": data}]


@pytest.mark.parametrize(
    ("read", "datatype", "sent", "cause"),
    [
        (tensors.from_json, "FP16", [1e6], "outside FP16's range"),
        (tensors.from_json, "FP32", [10**400], "outside FP32's range"),
        (tensors.from_json, "BOOL", [1], "holds 1"),
        (tensors.from_json, "BYTES", ["\ud800"], "UTF-8"),
        (tensors.from_binary, "BYTES", b"\1\0\0\0\xff", "UTF-8"),
        (tensors.from_binary, "BYTES", b"\5\0\0\0a", "runs past the end"),
    ],
)
def test_value_that_its_type_cannot_hold_is_refused(read, datatype, sent, cause):
    with pytest.raises(tactica.ShapeError, match=cause):
        read(sent, tensors.Slot("x", datatype, (1,)), [1])
