# ruff: noqa: E501
import gzip
import io
import json
import re
import shlex
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model

import tactica
from tactica import tools

STAMP = "[01/02/2025-10:00:00] "
NO_TACTIC = (
    "[E] Error[10]: [optimizer.cpp::computeCosts::3869] Error Code 10: Internal Error "
    "(Could not find any implementation for node {ForeignNode[/a/Relu.../a/Neg]}.)"
)
RUNNING = (
    "&&&& RUNNING TensorRT.trtexec [TensorRT v8601] # trtexec --onnx=m.onnx --fp16 --saveEngine=m.plan "
    "--minShapes='x':1x8 --optShapes='x':2x8 --maxShapes='x':4x8 --memPoolSize=workspace:16"
)
TOO_SMALL = "[W] [TRT] Skipping tactic 0 due to insufficient workspace: it needs 64 MiB"
ASSUMED = (
    "[W] Dynamic dimensions required for input: x, but no shapes were provided. Automatically overriding shape to: "
)
EMPTIED = "[E] Error Code 4: Miscellaneous (IShuffleLayer r: reshape of empty tensor to non-empty tensor.)"


def log(*lines):
    return "".join(("" if line.startswith(("&", "ERROR", "WARN", "0:")) else STAMP) + line + "\n" for line in lines)


WORKSPACE = log(RUNNING, "[I] [TRT] Local timing cache in use.", TOO_SMALL, NO_TACTIC, "[E] Building engine failed")
COMMAND = "tactica build m.onnx --output m.tactica.engine --min x:1x8 --opt x:2x8 --max x:4x8 --precision fp16 --workspace 16M"


def chain():
    made = model("""(float[batch,8] x) => (float[batch,8] y, float[batch,8] z) {
        a = Relu(x)  z = Abs(a)  b = Exp(a)  y = Neg(b) }""")
    for node in made.graph.node:
        node.name = f"/a/{node.op_type}"
    return made


@pytest.mark.parametrize(
    ("cause", "confidence", "lines"),
    [
        ("workspace", "high", ["[W] Skipping tactic 0 due to Myelin error: myelinTargetSetPropertyMemorySize called with invalid memory size (0).", NO_TACTIC]),
        ("workspace", "medium", ["[W] Skipping tactic 3 due to insuficient memory on requested size of 99 detected for tactic 4.", NO_TACTIC]),
        ("workspace", "high", ["[E] [TRT] 1: [allocator.cpp::allocate::20] Error Code 1: Cuda Runtime (out of memory)"]),
        ("platform", "medium", ["[V] [TRT] Skipping tactic 0x00 due to exception cudaEventElapsedTime", NO_TACTIC]),
        ("platform", "high", ["[E] [TRT] 6: Error Code 6: Internal Error (CUDA initialization failure with error: 35)"]),
        ("shape-mismatch", "high", ["[W] Skipping tactic 0 due to Myelin error: Mismatched shape for tensor t, current shape:f32,[4]", NO_TACTIC]),
        ("shape-mismatch", "high", ["[E] Error[4]: kOPT values for profile 0 violate shape constraints: Add_1: dimensions not compatible"]),
        ("dynamic-shape", "low", ["[TRT] [E] Error Code: 9: Skipping tactic 0x00 due to exception No Myelin Error exists", NO_TACTIC]),
        ("dynamic-shape", "high", ['[E] [TRT] [8] Assertion failed: inputs.at(1).is_weights() && "K must be an initializer"']),
        ("unsupported-op", "high", ["[I] [TRT] No importer registered for op: Swirl.", "[E] [TRT] 3: getPluginCreator could not find plugin: Swirl version: 1"]),
        ("unsupported-type", "high", ['[E] [TRT] [8] Assertion failed: legalUINT8 && "TensorRT does not support UINT8 types for intermediate tensors!"']),
        ("version-mismatch", "high", ["[E] Error[6]: The engine plan file is generated on an incompatible device, expecting compute 8.6 got compute 7.5"]),
        ("profile", "high", ["[E] Error[4]: Network has dynamic or shape inputs, but no optimization profile has been defined."]),
        ("unknown", "none", [NO_TACTIC]),
        ("unknown", "none", ["[W] Skipping tactic 0 due to exception something new", NO_TACTIC]),
        ("unknown", "none", ["[E] Error[2]: Error Code 2: Internal Error (Assertion engine != nullptr failed. )"]),
        ("tensorrt-bug", "low", ["[E] Error[2]: Error Code 2: Internal Error (Assertion !mValueMapUndo failed. )"]),
        ("tensorrt-bug", "medium", ["[E] Skipping tactic 0x00 due to exception MyelinCheckException: CHECK(0) failed.", NO_TACTIC]),
        ("profile", "medium", [ASSUMED + "1x3x1x1", EMPTIED]),
        ("shape-mismatch", "high", [ASSUMED + "1x3x640x640", EMPTIED]),
        ("unsupported-type", "high", ["[E] Error[3]: dq: only activation types allowed as input to this layer."]),
        ("dynamic-shape", "high", ["[E] Error[4]: If_1_OutputLayer: IIfConditionalOutputLayer inputs must have the same shape."]),
        ("dynamic-shape", "high", ["[E:onnxruntime:, session.cc:1] FAIL : TensorRT input: t has no shape specified."]),
        ("quantization", "high", ["[E] Error Code 4: Internal Error (Calibration failure occurred with no scaling factors detected.)"]),
        ("api-usage", "medium", ["[E] IExecutionContext::enqueueV3: Error Code 1: Cuda Runtime (invalid resource handle)"]),
        ("invalid-model", "high", ["[E] [TRT] ERROR: Graph contains a cycle"]),
        ("bad-file", "high", ["[E] [TRT] Failed to read weights from external file: m.onnx.data"]),
        ("quantization", "low", ["[I] [TRT] Calibration completed in 15.6 seconds.", NO_TACTIC]),
        ("unknown", "none", ["[I] [TRT] Calibration completed in 15.6 seconds.", "[E] Something else"]),
        ("bad-file", "high", ["[E] [TRT] Parameter check failed at: Network.cpp::addScale::4, condition: shift.count > 0"]),
        ("quantization", "medium", ["[E] [weights.cpp::quantizeBiasCommon::3] Error Code 2: Internal Error (Assertion x failed. )"]),
        ("api-usage", "low", ["[E] IExecutionContext::enqueueV3: Error Code 1: Cuda Runtime (invalid argument)"]),
        ("platform", "medium", ["[E] IBuilder::buildSerializedNetwork: Error Code 1: Cuda Runtime (invalid argument)"]),
        ("tensorrt-bug", "low", ["[E] Error Code 2: Internal Error (Assertion rank == dims failed. )"]),
        ("shape-mismatch", "low", ["[error] [net.cpp:28] the ranks of its operands differ"]),
        ("unsupported-op", "medium", ["[W] Encountered known unsupported method torch.roll", "[E] Network must have at least one output"]),
        ("unsupported-op", "medium", ["[F] [TRT] Assertion failed: width > 0 plugin/swirl/swirlPlugin.cpp:28"]),
        ("api-usage", "low", ["[E] Parameter check failed at: a.cpp::setType::2, condition: type != half"]),
        ("tensorrt-bug", "low", ["[E] a.cpp:4: run(Context&, float*, int): Assertion `ok' failed."]),
        ("platform", "high", ["[E] EP Error Please install TensorRT libraries as mentioned in the GPU requirements page"]),
        ("api-usage", "medium", ["[E] unexpected datatype TYPE_FP16 for inference input 'x', expecting TYPE_FP32"]),
        ("api-usage", "medium", ["[E] Model missing or format not recognized"]),
        ("invalid-model", "high", ["[E] OneHot must have exactly 3 inputs. Number of inputs = 2."]),
        ("dynamic-shape", "high", ["[E] Requested IValue from Var, however Var type is nvinfer1::ITensor"]),
        ("version-mismatch", "low", ["[E] 'NoneType' object has no attribute 'create_execution_context'"]),
        ("unknown", "none", [NO_TACTIC, "[E] 'NoneType' object has no attribute 'create_execution_context'"]),
        ("workspace", "low", ["[E] 'NoneType' object has no attribute 'set_binding_shape'"]),
        ("unknown", "none", [NO_TACTIC.replace("/a/Relu", "onnx::MatMul_1")]),
        ("quantization", "low", ["[E] Could not find any implementation for node w + QuantizeLinear_4 + Conv_6."]),
        ("bad-file", "medium", ["[I] [TRT] ONNX IR version:  0.0.0", "[E] Network must have at least one output"]),
        # No rule has these phrases.
        ("unsupported-type", "low", ["[E] Error Code 4: Internal Error (/shape/dims_1: a Swirl cannot take Int64 here)"]),
        ("shape-mismatch", "low", ["[E] [typeCheck.cpp::run::12] Error Code 4: (/int8/Cast_2: the ranks of its operands differ)"]),
        ("unknown", "none", ["[W] The dimensions of the bias must be rounded", "[E] Something else"]),
    ],
)  # fmt: skip
def test_names_the_cause_and_how_sure_it_is(cause, confidence, lines):
    found = tools.explain(log(*lines).encode())
    assert (found.cause, found.confidence) == (cause, confidence)
    assert found.failed and found.fixes
    assert found.evidence and all(one.text in log(*lines).splitlines()[one.line - 1] for one in found.evidence)


@pytest.mark.parametrize(
    ("last", "cause", "advice"),
    [
        ("AttributeError: type object 'tensorrt_bindings.tensorrt.BuilderFlag' has no attribute 'FP16'", "version-mismatch", "float16"),
        ("AttributeError: 'tensorrt.tensorrt.ICudaEngine' object has no attribute 'num_bindings'", "version-mismatch", "num_io_tensors"),
        ("AttributeError: module 'tensorrt' has no attribute 'UffParser'", "version-mismatch", "migration guide"),
        ("ModuleNotFoundError: No module named 'tensorrt'", "platform", "Install TensorRT"),
        ("pycuda._driver.LogicError: cuMemcpyHtoDAsync failed: invalid argument", "api-usage", "Resize the input"),
        ("KeyError: 'images'", "unknown", "--verbose"),
    ],
)  # fmt: skip
def test_a_traceback_is_explained_by_its_exception_and_not_by_its_source_lines(last, cause, advice):
    frames = '  File "a.py", line 3, in main\n    check(deserialize_cuda_engine(b), "out of memory")\n' * 9
    found = tools.explain(f"Traceback (most recent call last):\n{frames}{last}\n")
    assert (found.failed, found.cause, advice in found.fixes[0]) == ("The program raised an exception", cause, True)
    assert (found.evidence[-1].line, found.evidence[-1].text) == (20, last)


BRANCHES = "then_branch = t () => (float[?] a) { a = Squeeze(x, one) }, else_branch = e () => (float[?,?] b) { b = Identity(x) }"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Det(x)", "unsupported-op"),
        ("t = Cast<to=2>(x)  y = Cast<to=1>(t)", "unsupported-type"),
        ("y = DequantizeLinear(bias, scale)", "unsupported-type"),
        ("y = Add(x, bias)", "unsupported-type"),
        ("y = Add(x, missing)", "invalid-model"),
        ("s = Shape<start=1>(x)  a = Min(s, one)  y = ReduceSum(x, a)", "dynamic-shape"),
        (f"s = Shape<start=1>(x)  c = Equal(s, one)  y = If<{BRANCHES}>(c)", "dynamic-shape"),
        ("y = Relu(x)", "unknown"),
    ],
)
def test_the_model_shows_the_cause_of_a_message_that_is_new(body, cause):
    weights = {"one": np.int64([1]), "bias": np.int32([3]), "scale": np.float32(1)}
    made = model(f"(float[n,m] x) => (y) {{ {body} }}", weights)
    next(node for node in made.graph.node if node.output[0] in "ty").name = "here"
    found = tools.explain(log("[E] [TRT] Invalid Node - here", "[E] Something new happened"), made)
    assert (found.cause, found.confidence) == (cause, "none" if cause == "unknown" else "medium")
    known = tools.explain(log("[E] [TRT] Invalid Node - here", "[E] Cuda Runtime (out of memory)"), made)
    assert known.cause == "workspace"


def test_harmless_warnings_are_not_the_cause():
    noise = [
        "[W] [TRT] Your ONNX model has been generated with INT64 weights, while TensorRT does not natively support INT64.",
        "[W] [TRT] Skipping tactic 2 due to insufficient memory on requested size of 4 detected for tactic 0x04.",
    ]
    passed = tools.explain(log(RUNNING, *noise, "&&&& PASSED TensorRT.trtexec [TensorRT v8601]"))
    assert (passed.failed, passed.cause, passed.evidence) == (None, "unknown", [])
    failed = tools.explain(log(*noise, "[E] Error[3]: Supplied binding dimension [9,8] exceed min ~ max range"))
    assert failed.cause == "profile"
    assert any("9x8" in note for note in failed.notes)
    last = "[TRT] [E] Error Code: 9: Skipping tactic 0x00 due to exception No Myelin Error exists"
    assert (
        tools.explain(log(*noise, "[W] [TRT] Linked against another cuDNN", last, NO_TACTIC)).cause == "dynamic-shape"
    )


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "coloured": lambda text: "".join(f"\x1b[1;31m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
    "forum": lambda text: (
        text.replace("...", "\u2026").replace("'x'", "\u2018x\u2019").replace("--", "\u2013").encode()
    ),
    "windows-1252": lambda text: text.replace("...", "\u2026").encode("cp1252"),
    "quoted": lambda text: textwrap.indent(text, "> ").encode(),
    "from a container": lambda text: textwrap.indent(text, "builder-1  | ").encode(),
    "compressed": lambda text: gzip.compress(text.encode()),
    "markdown": lambda text: text.replace("[", "\\[").replace("]", "\\]").encode(),
    "stored by docker": lambda text: "".join(
        json.dumps({"log": line}) + "\n" for line in text.splitlines(True)
    ).encode(),
    "cut off": lambda text: text[: text.index("]}") + 1].encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_reads_a_log_however_it_was_saved(form):
    found = tools.explain(FORMS[form](WORKSPACE))
    assert (found.cause, found.layer, found.command) == ("workspace", "{ForeignNode[/a/Relu.../a/Neg]}", COMMAND)
    assert [one.line for one in found.evidence] == [3, 4]
    assert found.tensorrt_version == "8.6.1"


@pytest.mark.parametrize("joined", [lambda lines: " ".join(lines), lambda lines: "\n".join(map(textwrap.fill, lines))])
def test_reads_lines_that_were_joined_or_wrapped(joined):
    found = tools.explain(joined(WORKSPACE.splitlines()).encode())
    assert (found.cause, found.layer, found.command) == ("workspace", "{ForeignNode[/a/Relu.../a/Neg]}", COMMAND)


@pytest.mark.parametrize("line", [STAMP + "[V] [TRT] Tactic: 0x01 Time: 0.5\n", "no line ever ends "])
def test_memory_does_not_grow_with_the_log(line):
    block = (line * ((1 << 20) // len(line))).encode()
    stream = io.BytesIO(block * 16 + b"\n" + WORKSPACE.encode())
    tracemalloc.start()
    found = tools.explain(stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.cause == "workspace"
    assert found.evidence[0].line == 16 * block.count(b"\n") + 4
    assert peak < 12 << 20


def test_finds_the_nodes_of_a_foreign_node():
    found = tools.explain(WORKSPACE, chain())
    assert [node.name for node in found.nodes] == ["/a/Relu", "/a/Exp", "/a/Neg"]
    assert found.nodes[1].outputs[0].shape == ("batch", 8)


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        ("{ForeignNode[a[Constant].../a/Exp + (Unnamed Layer* 3) [Shuffle]]}", ["/a/Relu", "/a/Exp"]),
        ("PWN(PWN(/a/Exp), /a/Neg)", ["/a/Exp", "/a/Neg"]),
        ("{ForeignNode[(Unnamed Layer* 7) [Shuffle].../a/Neg]}", ["/a/Neg"]),
        ("{ForeignNode[other...model]}", []),
    ],
)
def test_sees_through_the_names_that_tensorrt_makes(layer, names):
    found = tools.explain(log(f"[E] 10: Could not find any implementation for node {layer}."), chain())
    assert [node.name for node in found.nodes] == names


def test_deepstream_gives_its_batch_and_its_later_failure():
    found = tools.explain(
        log(
            "ERROR: [TRT]: 1: Error Code 1: Serialization (Version tag does not match.)",
            "0:00:01.2 WARN nvinfer deserialize engine from file :/m/y.onnx_b4_gpu0_fp16.engine failed",
            "0:00:01.3 INFO nvinfer NvDsInferContextImpl::buildModel() [UID = 1]: Trying to create engine from model files",
            "ERROR: [TRT]: 3: getPluginCreator could not find plugin: Swirl version: 1",
            "0:00:02.0 ERROR nvinfer NvDsInferContextImpl::buildModel() [UID = 1]: build engine file failed",
        ),
        chain(),
    )
    assert found.cause == "unsupported-op"
    assert found.command == "tactica build /m/y.onnx --min x:1x8 --opt x:4x8 --max x:4x8 --precision fp16"
    assert any("earlier attempt" in note for note in found.notes)


def test_the_command_that_it_gives_builds(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "my model; ls.onnx")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(WORKSPACE.encode("utf-16"))))
    found = json.loads(cli("explain", "-", "my model; ls.onnx", "--json").out)
    assert cli(*shlex.split(found["command"])[1:], "--device", "cpu").status == 0
    engine = tactica.load("m.tactica.engine", "cpu")
    assert (engine.precision, engine.profiles[0].shapes) == ("fp16", {"x": ((1, 8), (2, 8), (4, 8))})


def test_says_when_the_logs_profile_breaks_the_model():
    added = model("(float[n,8] x, float[m,8] w) => (float[n,16] y) { y = Concat<axis=1>(x, w) }")
    found = tools.explain(log("&&&& FAILED TensorRT.trtexec # trtexec --onnx=m.onnx --shapes=x:2x8,w:3x8"), added)
    assert any("`w` must match `x` on axis 0" in note for note in found.notes)


def test_prints_for_people_and_refuses_what_is_no_log(cli, tmp_path):
    (tmp_path / "a.log").write_text(WORKSPACE)
    onnx.save(chain(), tmp_path / "m.onnx")
    shown = cli("explain", tmp_path / "a.log", tmp_path / "m.onnx")
    assert shown.status == 0
    assert all(part in shown.out for part in ("workspace (high", "line 3:", "/a/Exp", "--memPoolSize", "tactica build"))
    swapped = cli("explain", tmp_path / "m.onnx", tmp_path / "a.log")
    assert (swapped.status, "log first" in swapped.err) == (1, True)
    assert "cannot read the log" in cli("explain", tmp_path / "absent.log").err
    assert tools.explain(b"").failed is None


def test_the_troubleshooting_page_agrees_with_explain_and_the_source():
    root = Path(__file__).parents[2]
    theirs, ours = (root / "docs/troubleshooting.md").read_text().split("## tactica's errors")
    rows = re.findall(r"^\| `(.+?)` \| ([a-z-]+) \|", theirs, re.MULTILINE)
    assert len(rows) > 20
    assert [(text, tools.explain(log(f"[E] {text}", NO_TACTIC)).cause) for text, _ in rows] == rows
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text("utf-8") for file in (root / "src").rglob("*.py")))
    quoted = [text for cell in re.findall(r"^\| (`.+?`) \|", ours, re.MULTILINE) for text in cell[1:-1].split("`, `")]
    assert quoted and [text for text in quoted if text not in source] == []
