import ctypes
import itertools
import json
import re
import shlex
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import model, noise, reference
from trt_support import dense, filled, positions

import tactica
from tactica.cli.trtexec import flags, reports, specs
from tactica.cli.trtexec.settings import Settings
from tactica.errors import UsageError

MODEL = "model.onnx.poly.jetson"
QUICK = "--duration=0 --warmUp=0"


@pytest.fixture
def execute(cli, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICA_TRT_DEVICE", device)
    monkeypatch.chdir(tmp_path)

    def call(line, made=None, passes=True):
        onnx.save(made or dense(), MODEL, "protobuf")
        done = cli("exec", *shlex.split(line))
        lines = done.out.splitlines()
        assert lines[0].startswith("&&&& RUNNING tactica.exec [tactica v")
        assert lines[-1] == lines[0].replace("RUNNING", "PASSED" if passes else "FAILED"), done.err
        assert done.status == (not passes)
        assert all(re.match(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[[IV]\]", line) for line in lines[1:-1])
        assert all(re.match(r"\[.{19}\] \[[WE]\] ", line) for line in done.err.splitlines())
        return done

    return call


def read(path):
    return json.loads(Path(path).read_text())


def test_a_plugin_library_is_accepted_when_every_operator_is_built_in(execute):
    line = f"--onnx={MODEL} --plugins=libmmdeploy_tensorrt_ops.so --staticPlugins=a.so --staticPlugins=b.so --buildOnly"
    text = "(float[1,4] x) => (float[1,4] y) {{ y = {}<negSlope=0.1>(x) }}".format
    assert "C++ plugins are not loaded" in execute(line, model(text("LReLU_TRT"))).err
    assert "MyOwn_TRT" in execute(line, model(text("MyOwn_TRT")), passes=False).err


def test_a_pasted_command_builds_times_and_exports(execute):
    x = noise(3, 4)
    x.tofile("x:1.bin")
    done = execute(
        f"--onnx={MODEL} --saveEngine=m.trt --minShapes=x:1x4 --optShapes=\"'x':2x4\" --maxShapes=x:8x4 "
        "--shapes=x:3x4 --workspace=9999999 --noTF32 --loadInputs=x:x:1.bin --iterations=25 --duration=0 --warmUp=5 "
        "--percentile=50,99.9 --useCudaGraph --exportTimes=t.json --exportOutput=o.json --exportProfile=p.json "
        "--exportLayerInfo=l.json --dumpOutput --dumpProfile --dumpLayerInfo --dumpRawBindingsToFile --dumpRefit "
        "--dumpOptimizationProfile --tacticSources=-CUDNN --explicitBatch"
    )
    assert "--tacticSources has no effect" in done.err and "min=1x4, opt=2x4, max=8x4" in done.out
    y = reference(dense(), {"x": x})["y"].reshape(-1)
    (output,) = read("o.json")
    assert (output["name"], output["dimensions"]) == ("y", "3x3")
    np.testing.assert_allclose([output["values"], np.fromfile("y.output.3.3.fp32.raw", np.float32)], [y, y], atol=1e-5)

    times = read("t.json")
    assert len(times) == 25 and done.out.count("Average on 10 runs - GPU latency: ") == 2
    assert all(t["latencyMs"] == pytest.approx(t["h2dMs"] + t["computeMs"] + t["d2hMs"]) for t in times)
    assert all(t["startComputeMs"] < t["endComputeMs"] and t["startEnqMs"] >= 5 for t in times)
    pattern = r"min = (.+) ms, max = (.+) ms, mean = (.+) ms, median = (.+) ms, percentile\(50%\) = [0-9.]+ ms, perc"
    figures = dict.fromkeys(["Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"])
    for label in figures:
        figures[label] = list(map(float, re.search(rf"\] {label}: {pattern}", done.out).groups()))
    compute = [t["computeMs"] for t in times]
    assert figures["GPU Compute Time"] == pytest.approx([f(compute) for f in (min, max, np.mean, np.median)], 1e-5)
    seconds = (times[-1]["endD2hMs"] - times[0]["startH2dMs"]) / 1e3
    assert float(re.search(r"Throughput: ([0-9.]+) qps", done.out)[1]) == pytest.approx(25 / seconds, 1e-5)

    head, *layers = read("p.json")
    assert head["count"] > 0 and sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert read("l.json") == {"Layers": [layer["name"] for layer in layers], "Bindings": ["x", "y"]}

    done = execute(f"--loadEngine=m.trt {QUICK} --streams=2 --threads --noDataTransfers --exportTimes=t.json")
    assert "dimensions 2x3" in done.out and len(read("t.json")) == 20
    done = execute("--loadEngine=m.trt --shapes=x:9x4", passes=False)
    assert "9 is above the max of 8" in done.err


def test_percentiles_are_trtexec_s():
    assert [reports.percentile(range(100), share) for share in (0, 90, 99, 100)] == [0, 89, 98, 99]


@pytest.mark.parametrize(
    ("given", "profiles", "warning"),
    [
        ("", [(1, 1, 1)], "Automatically overriding shape to: 1x4"),
        ("--shapes=x:3x4", [(3, 3, 3)], ""),
        ("--maxShapes=*:8x4", [(8, 8, 8)], "missing from minShapes and optShapes"),
        ("--minShapes=x:1x4 --maxShapes=x:8x4", [(1, 8, 8)], "missing from optShapes"),
        ("--profile=0 --optShapes=x:2x4 --profile=1 --optShapes=x:5x4 --useProfile=1", [(2, 2, 2), (5, 5, 5)], ""),
    ],
)
def test_missing_shapes_are_filled_in(execute, given, profiles, warning):
    done = execute(f"--onnx={MODEL} --saveEngine=e {QUICK} {given}")
    engine = tactica.load("e", "cpu")
    assert [tuple(shape[0] for shape in one.shapes["x"]) for one in engine.profiles] == profiles
    assert warning in done.err and f"dimensions {profiles[-1][1]}x3" in done.out


def test_the_numbers_of_a_shape_tensor_are_its_values(execute):
    line = f"--onnx={MODEL} --minShapes=size:1x1 --optShapes=size:2x3 --maxShapes=size:9x9 {QUICK}"
    assert "for y with dimensions 2x3" in execute(line, filled()).out
    assert "for y with dimensions 4x5" in execute(f"{line} --shapes=size:4x5", filled()).out


def test_outputs_may_depend_on_the_data(execute):
    np.save("x.npy", np.float32([0, 1, 0, 1]))
    execute(f"--onnx={MODEL} --shapes=x:4 --loadInputs=x:x.npy --exportOutput=o --exposeDMA {QUICK}", positions())
    assert read("o")[0] == {"name": "at", "dimensions": "1x2", "values": [1, 3]}


@pytest.mark.parametrize(
    ("given", "precision", "note"),
    [
        ("--int8", "tf32", "no scales for int8"),
        ("--best", "fp16", "so the engine is built in fp16"),
        ("--int8 --bf16 --calib=absent", "bf16", "'absent' is missing"),
        ("--int8 --calib=cache", "int8", ""),
        ("--fp16=0 --workspace=1 --memPoolSize=workspace:2", "tf32", "--workspace has no effect"),
        ("--fp16=False --bf16=true --safe=false", "bf16", ""),
        ("--best --fp16=off", "tf32", "no scales for int8"),
        ("--fp16 --precisionConstraints=obey --layerPrecisions=product:int8", "fp16", "'product' have no effect"),
        ("--fp16 --stronglyTyped", "tf32", "strongly typed"),
    ],
)
def test_the_next_precision_permitted_is_taken(execute, given, precision, note):
    Path("cache").write_text(f"TRT-8602-EntropyCalibration2\nx: {struct.pack('>f', 0.03).hex()}\n")
    done = execute(f"--onnx={MODEL} --saveEngine=e --buildOnly {given}")
    assert tactica.load("e", "cpu").precision == precision and note in done.err and "Throughput" not in done.out


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--fp16=", "is a switch"),
        ("--fp16=half", "is a switch"),
        ("--fp16 --fp16=false", "as on and as off"),
        ("--layerPrecisions=squash:fp16,squash:fp32", "two types"),
        ("--loadInputs=x:a,x:b", "twice"),
    ],
)
def test_flags_that_could_mean_two_things_are_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        specs.files(Settings(flags.parse(["--onnx=m", *given.split()])).flags.get("loadInputs"), ["x"])


def test_io_formats_and_layer_precisions_reach_the_engine(execute):
    x = noise(2, 4, dtype=np.float16)
    execute(
        f"--onnx={MODEL} --saveEngine=e --skipInference --shapes=x:2x4 --bf16 --noTF32 --inputIOFormats=fp16:chw+chw2 "
        "--outputIOFormats=chw --precisionConstraints=obey --layerPrecisions=pro*:fp32,*:bf16,squash:fp32"
    )
    y = reference(dense(), {"x": x.astype(np.float32)})["y"]
    engine = tactica.load("e", "cpu")
    np.testing.assert_allclose(engine.run({"x": x})["y"], y, atol=1e-5)
    assert dict(engine._options.pins) == {"product": "fp32", "squash": "fp32"}


def test_a_timing_cache_is_written_but_tensorrt_s_own_is_kept(execute):
    line = f"--onnx={MODEL} --shapes=x:64x4 --skipInference --builderOptimizationLevel=1 --timingCacheFile="
    execute(f"{line}ours")
    execute(f"{line}ours --errorOnTimingCacheMiss")
    Path("theirs").write_bytes(b"\x00\x01")
    assert "neither used nor overwritten" in execute(f"{line}theirs").err
    assert Path("theirs").read_bytes() == b"\x00\x01" and read("ours")["times"]


def test_an_engine_is_refitted_from_a_model(execute):
    onnx.save(dense(1), "new.onnx")
    done = execute(
        f"--onnx={MODEL} --noTF32 --refit --refitFromOnnx=new.onnx --saveEngine=e --timeRefit --timeDeserialize"
    )
    inputs = {"x": noise(1, 4)}
    np.testing.assert_allclose(tactica.load("e", "cpu").run(inputs)["y"], reference(dense(1), inputs)["y"], atol=1e-5)
    assert done.out.count("Engine refitted in") == 2 and "Engine deserialized in" in done.out


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--useDLACore=0 --allowGPUFallback", "cannot use the DLA"),
        ("--layerDeviceTypes=product:DLA", "cannot use the DLA"),
        ("--safe", "safety"),
        ("--plugins=absent.py", "cannot load the plugin module 'absent.py'"),
        ("--FP16", "Unknown option: --FP16. Did you mean --fp16?"),
        ("stray", "Unknown option: stray"),
        ("--iterations=1 --iterations=2", "given twice"),
        ("--iterations=ten", "--iterations is a number"),
        ("--duration=nan", "--duration is a number"),
        ("--percentile=90,101", "from 0 to 100"),
        ("--saveEngine=", "needs a value"),
        (f"--saveEngine={MODEL}", "also a file that this command reads"),
        ("--loadInputs=x:short --exportOutput=short", "also a file that this command reads"),
        ("--saveEngine=no/where", "no folder"),
        ("--shapes=1x4", "malformed"),
        ("--shapes=images:1x4", 'Cannot find input tensor with name "images"'),
        ("--shapes=x:-1x4", "real size"),
        ("--minShapes=x:4x4 --optShapes=x:2x4", "in that order"),
        ("--optShapes=x:2x5", "the model fixes at 4"),
        ("--memPoolSize=workspace:lots", "not a size"),
        ("--inputIOFormats=fp16:hwc8", "row-major"),
        ("--inputIOFormats=fp16:chw,fp16:chw", "has 2 entries"),
        ("--layerPrecisions=absent:fp32", 'layer with name "absent"'),
        ("--loadInputs=x:short", "has 3 bytes, but input 'x' is float32 1x4, which is 16"),
        ("--loadInputs=x:absent", "cannot read"),
        ("--stronglyTyped --best", "contradict"),
        ("--useProfile=1", "the engine has 1"),
        ("--loadEngine=short", "not a tactica engine"),
    ],
)
def test_a_failure_names_its_cause(execute, given, cause):
    Path("short").write_bytes(b"abc")
    assert cause in execute(f"--onnx={MODEL} {given}", passes=False).err


def test_a_name_can_neither_forge_a_verdict_nor_leave_the_folder(execute):
    made = model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    made.graph.output[0].name = made.graph.node[0].output[0] = "../y\n&&&& FAILED"
    execute(f"--onnx={MODEL} {QUICK} --dumpOutput --dumpRawBindingsToFile", made)
    assert len(list(Path().glob("*.raw"))) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["--onnx=a b.onnx", "--fp16"],
        ["/usr/src/tensorrt/bin/trtexec", "--onnx", "a b.onnx", "--fp16", "--fp16"],
        ["\u2013onnx=\u201ca b.onnx\u201d\u00a0\u2014fp16"],
        ["--onnx='a b.onnx'", "^", " --fp16\r", "--useDLACore=-1"],
    ],
)
def test_commands_are_read_as_people_paste_them(arguments):
    assert flags.parse(arguments) == {"onnx": "a b.onnx", "fp16": ""}


@pytest.mark.parametrize(
    ("plain", "pools", "mib"),
    [("1.5", None, 1.5), (None, "workspace:4096MiB", 4096), ("1", "workspace:2G,dlaSRAM:1", 2048), ("0", None, 0)],
)
def test_a_workspace_is_read_in_either_spelling(plain, pools, mib):
    assert specs.workspace(plain, pools)[0] == mib * 2**20


def test_help_passes_and_no_arguments_fail(cli):
    assert (cli("exec", "--help").status, cli("exec").status) == (0, 1)
    assert "--useDLACore" in cli("exec", "-h").out


@pytest.mark.gpu
@pytest.mark.parametrize("reading", [(0, 0.0), (0, float("nan")), (999, None)])
def test_a_broken_event_timer_gives_way_to_the_host_s_clock(execute, reading, monkeypatch):
    from tactica.runtime.cuda.driver import cu

    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cuda")
    monkeypatch.setattr(cu, "cuEventElapsedTime", lambda *_: (cu.CUresult(reading[0]), reading[1]))
    done = execute(f"--onnx={MODEL} {QUICK} --exportTimes=t")
    assert "Event timing is broken" in done.err and all(0 < row["computeMs"] < 1e3 for row in read("t"))


class Driver:
    """Stands in for the CUDA driver on the CPU. Its clock moves 1 ms at each event, and 2 ms at each copy."""

    CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    cuStreamDestroy = cuEventDestroy = cuMemFreeHost = None
    cuStreamSynchronize = cuEventSynchronize = cuStreamWaitEvent = staticmethod(lambda *_: (0,))

    def __init__(self, good_readings, bad_reading):
        self._handles, self._clock, self._marks, self._pinned = itertools.count(1000), 0, {}, []
        self._good_readings, self._bad_reading = good_readings, bad_reading

    def cuStreamCreate(self, flags):
        return 0, next(self._handles)

    cuEventCreate = cuStreamCreate

    def cuMemHostAlloc(self, nbytes, flags):
        self._pinned.append(np.zeros(nbytes, np.uint8))
        return 0, self._pinned[-1].ctypes.data

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._clock += 2
        ctypes.memmove(target, source, nbytes)
        return (0,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuEventRecord(self, event, stream):
        self._marks[event] = self._clock = self._clock + 1
        return (0,)

    def cuEventElapsedTime(self, first, second):
        self._good_readings -= 1
        return (0, self._marks[second] - self._marks[first]) if self._good_readings >= 0 else self._bad_reading


@pytest.mark.parametrize(
    ("given", "good_readings", "bad_reading", "lengths"),
    [
        ("--infStreams=2", 1e9, None, (3, 1, 3)),
        ("--noDataTransfers --exposeDMA", 1e9, None, (0, 1, 0)),
        ("", 0, (0, 0.0), None),
        ("", 0, (999, None), None),
        ("--noDataTransfers", 7, (0, float("nan")), None),
    ],
)
def test_queries_are_timed_by_events_or_else_by_the_host(
    execute, monkeypatch, given, good_readings, bad_reading, lengths
):
    pytest.importorskip("tactica.runtime.cuda.driver")
    from tactica.cli.trtexec import gpu_lane, session
    from tactica.runtime.cpu import CpuDevice

    monkeypatch.setenv("TACTICA_TRT_DEVICE", "cpu")
    monkeypatch.setattr(gpu_lane, "cu", Driver(good_readings, bad_reading))
    monkeypatch.setattr(gpu_lane, "describe", str)
    monkeypatch.setattr(session, "_lane", gpu_lane.GpuLane)
    for method in ("activate", "release"):
        monkeypatch.setattr(CpuDevice, method, lambda *_: None, raising=False)
    done = execute(f"--onnx={MODEL} {QUICK} --exportTimes=t {given}")
    rows = [(row["h2dMs"], row["computeMs"], row["d2hMs"]) for row in read("t")]
    assert len(rows) >= 10 and done.err.count("Event timing is broken") == (lengths is None)
    assert all(row == pytest.approx(lengths) if lengths else 0 < row[1] < np.inf for row in rows)
