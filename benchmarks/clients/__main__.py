"""Run programs written for TensorRT on tactica, unedited.

It needs PyTorch, transformers, timm, onnxruntime, polygraphy and ultralytics, and uses no network. The checks of
torch2trt, tensorrtx and TensorRT's repository need checkouts of those in --sources, pytest 8, onnx-graphsurgeon,
requests and, on a GPU, PyCUDA. Only they can run with --cpu.
"""

# docs/migrating.md has the results, for torch2trt 4e820ae and tensorrtx 3ff22bb. Of tensorrtx's Python builders, Wide
# ResNet and MobileNetV3 are not run, and TSM and CenterNet call TensorRT 7's build_cuda_engine.

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parents[2]
# An engine may use TF32, which keeps as many bits as float16.
TOLERANCE = 1e-2
SHAPES = "--trt-min-shapes x:[1,3,8,8] --trt-opt-shapes x:[2,3,32,32] --trt-max-shapes x:[4,3,64,64]"
TENSORRTX = (
    "lenet/lenet.py",
    "alexnet/alexnet.py",
    "resnet/resnet50.py",
    "densenet/densenet121.py",
    "mobilenet/mobilenetv2/mobilenet_v2.py",
)
WITH_SEEDED_MODELS = (
    "introductory_parser_samples",
    "simple_progress_monitor",
    "sample_weight_stripping",
    "refactored/1_run_onnx_with_tensorrt",
    "yolov3_onnx",
    "dds_faster_rcnn",
    "efficientdet",
    "engine_refit_onnx_bidaf",
)


class Check:
    """Commands that run in one folder, with one log and one deadline."""

    def __init__(self, folder: Path, deadline: float, sources: Path | None) -> None:
        self.folder, self._deadline, self.sources = folder, deadline, sources
        folder.mkdir(parents=True, exist_ok=True)

    def python(self, *arguments: object, log: str = "log") -> None:
        with (self.folder / log).open("a") as file:
            command, left = [sys.executable, "-u", *map(str, arguments)], self._deadline - time.monotonic()
            print("$", shlex.join(command), file=file, flush=True)
            subprocess.run(command, cwd=self.folder, stdout=file, stderr=file, timeout=max(left, 1), check=True)

    def launch(self, libraries: str, *arguments: object) -> None:
        """`libraries` are those through which the program reaches CUDA."""
        self.python("-m", "benchmarks.clients.launch", libraries, *arguments)

    def found(self, pattern: str) -> list[str]:
        return re.findall(pattern, (self.folder / "log").read_text(errors="replace"), re.MULTILINE)

    def tail(self, lines: int) -> str:
        logs = (path.read_text(errors="replace").splitlines()[-lines:] for path in sorted(self.folder.glob("log*")))
        return "\n".join(f"    {line[:240]}" for log in logs for line in log)


def dynamic_model() -> onnx.ModelProto:
    """Its last output has a size that the data decides."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        main (float[N,3,H,W] x) => (float[N,16] scores, int64[4,?] bright) {
            features = Conv<pads = [1, 1, 1, 1]>(x, w)
            active = Relu(features)
            pooled = GlobalAveragePool(active)
            flat = Flatten(pooled)
            scores = Softmax(flat)
            level = Constant<value_float = 0.9>()
            above = Greater(x, level)
            bright = NonZero(above)
        }""")
    weight = np.random.default_rng(0).standard_normal((16, 3, 3, 3), np.float32) / 5
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def polygraphy(check: Check) -> str:
    onnx.save(dynamic_model(), check.folder / "model.onnx")
    for line in (
        f"run model.onnx --trt --onnxrt {SHAPES} --input-shapes x:[3,3,20,44] --save-engine e.engine --iterations 3",
        "run e.engine --trt --input-shapes x:[4,3,64,64] --allocation-strategy runtime --validate",
        "inspect model e.engine --show layers",
    ):
        check.python("-m", "tactica.trt", "polygraphy", *line.split())
    return "run --trt --onnxrt passes, and a saved engine runs"


def ultralytics(check: Check, *options: str) -> str:
    check.python("-m", "benchmarks.clients.yolo", "export", *options)
    for api in (8, 10):
        check.python("-m", "benchmarks.clients.yolo", "predict", "--api", api, *options)
    lines = (check.folder / "log").read_text().splitlines()
    return "; ".join(line for line in lines if line.startswith("api "))


def examples(check: Check) -> str:
    import onnxruntime

    check.python("-m", "benchmarks.export", ".", "--only", "table_transformer")
    model, image = check.folder / "table_transformer.onnx", np.random.default_rng(0).random((3, 517, 733), np.float32)
    np.save(check.folder / "image.npy", image)

    def error_of(script: str) -> float:
        check.python(ROOT / f"examples/migrating/{script}.py", model, "image.npy", f"{script}.npz", log=f"log-{script}")
        with np.load(check.folder / f"{script}.npz") as got:
            wanted = onnxruntime.InferenceSession(str(model)).run(list(got), {"samples": image})
            pairs = zip(got.values(), wanted, strict=True)
            return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))

    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(error_of, ("version8", "version10")))
    found = f"relative errors against onnxruntime: {errors[0]:.1e} and {errors[1]:.1e}"
    if not all(error <= TOLERANCE for error in errors):
        raise AssertionError(found)
    return found


def suite(check: Check, libraries: str, least: int, *folders: str) -> str:
    """Some of a client's own tests need what tactica lacks, so the check is that no fewer pass than docs/ say.

    Those that would load TensorRT's own libraries are left out.
    """
    paths = [check.sources / folder for folder in folders]
    with contextlib.suppress(subprocess.CalledProcessError):
        check.launch(
            libraries,
            "-m",
            "pytest",
            "-q",
            "--tb=line",
            "-k",
            "not libnvinfer and not lean_runtime",
            "-p",
            "no:cacheprovider",
            *paths,
        )
    (summary,) = check.found(r"^(\d+ \w+(?:, \d+ \w+)*) in [\d.]+s")
    if int(re.search(r"(\d+) passed", summary)[1]) < least:
        raise AssertionError(f"{summary}, but at least {least} should pass")
    return summary


def tensorrtx(check: Check) -> str:
    scripts = [check.sources / "tensorrtx" / script for script in TENSORRTX]
    check.launch("pycuda", "-m", "benchmarks.clients.builders", "tensorrtx", *scripts)
    return "relative errors against PyTorch: " + ", ".join(check.found("^result: (.*)"))


def samples(check: Check) -> str:
    folder, driver = check.sources / "TensorRT/samples/python", ("-m", "benchmarks.clients.builders")
    check.launch("polygraphy", folder / "stream_writer/build.py")
    check.launch("cuda", *driver, "mnist", folder / "network_api_pytorch_mnist/sample.py")
    check.launch(
        "polygraphy", *driver, "notebook", folder / "refactored/2_construct_network_with_layer_apis/main.ipynb"
    )
    for name in WITH_SEEDED_MODELS:
        check.launch("cuda", "-m", "benchmarks.clients.samples", folder, name)
    return f"{3 + len(WITH_SEEDED_MODELS)} samples pass; relative errors: " + ", ".join(check.found("^result: (.*)"))


FROM_SOURCES: dict[str, Callable[[Check], str]] = {
    "torch2trt": lambda check: suite(
        check, "torch", 269, "torch2trt/tests/converter_tests", "torch2trt/tests/feature_tests"
    ),
    "tensorrtx": tensorrtx,
    "samples": samples,
    "polygraphy-tests": lambda check: suite(
        check, "torch,polygraphy", 277, "TensorRT/tools/Polygraphy/tests/backend/trt"
    ),
}
CHECKS: dict[str, Callable[[Check], str]] = {
    "polygraphy": polygraphy,
    "ultralytics": ultralytics,
    "ultralytics-dynamic-fp16": lambda check: ultralytics(check, "--dynamic", "--fp16"),
    "examples": examples,
    **FROM_SOURCES,
}


def attempt(name: str, folder: Path, deadline: float, sources: Path | None) -> bool:
    began, check = time.monotonic(), Check(folder / name, deadline, sources)
    try:
        passed, told = True, CHECKS[name](check)
    except Exception:
        passed, told = False, traceback.format_exc(0).strip()[-300:] + "\n" + check.tail(20)
    print(f"{'PASS' if passed else 'FAIL'} {name} ({time.monotonic() - began:.0f} s): {told}", flush=True)
    return passed


def prepare_environment(folder: Path, level: int | None, sources: Path | None) -> None:
    def append(variable: str, paths: list[str]) -> None:
        present = os.environ.get(variable, "").split(os.pathsep)
        os.environ[variable] = os.pathsep.join(os.path.abspath(path) for path in (*present, *paths) if path)

    append("PYTHONPATH", [str(ROOT), str(ROOT / "src")])
    if sources:
        append("PYTHONPATH", [str(sources / "torch2trt"), str(sources / "TensorRT/tools/Polygraphy")])
    # Polygraphy loads libcudart itself, and does not know where CUDA 13's wheel keeps it.
    wheels = spec.submodule_search_locations if (spec := importlib.util.find_spec("nvidia")) else ()
    append("LD_LIBRARY_PATH", [str(found.parent) for one in wheels for found in Path(one).glob("*/lib/libcudart.so*")])
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder), HF_HUB_OFFLINE="1")
    os.environ.update(POLYGRAPHY_AUTOINSTALL_DEPS="0", TACTICA_TRT_LEVEL="" if level is None else str(level))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CHECKS))
    parser.add_argument("--sources", type=Path, metavar="DIR", help="holds torch2trt, tensorrtx and TensorRT (v10.16)")
    parser.add_argument("--cpu", action="store_true", help="host memory stands in for CUDA's")
    parser.add_argument("--level", type=int, choices=range(6), help="the optimization level of every build")
    parser.add_argument("--seconds", type=float, default=900, help="what has not ended by then fails")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the models and the logs")
    args = parser.parse_args()
    sources = args.sources and args.sources.resolve()
    usable = [name for name in CHECKS if (sources if name in FROM_SOURCES else not args.cpu)]
    if not usable or set(args.only or ()) - set(usable):
        parser.error(f"{', '.join(FROM_SOURCES)} need --sources, and the other checks need a GPU.")
    if args.cpu:
        os.environ["TACTICA_TRT_DEVICE"] = "cpu"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(CHECKS)) as pool:
        folder = (args.keep or Path(scratch)).resolve()
        prepare_environment(folder, args.level, sources)
        run = partial(attempt, folder=folder, deadline=time.monotonic() + args.seconds, sources=sources)
        results = list(pool.map(run, args.only or usable))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
