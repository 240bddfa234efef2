"""The process that measures one workload for `benchmarks.run`."""

import copy
import dataclasses
import math
import os
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import measure, models
from benchmarks.export import export
from benchmarks.layer_choices import with_choices
from benchmarks.runners import EngineCall, Peer, applies, build_engine
from benchmarks.startup import measure_in_new_process
from benchmarks.turns import Record, Worker, cores, file_lock
from benchmarks.workloads import MODELS, PEERS, VARIANTS

LIBRARIES = ("tactica", "torch", "torchvision", "timm", "transformers", "triton", "onnx", "cuda-bindings")
NVIDIA_LIBRARIES = ("nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-cudnn-frontend", "nvmath-python")


def describe_machine(device: str) -> Record:
    facts: Record = {"card": "CPU", "cores": cores(), "python": platform.python_version()}
    if device == "cuda":
        facts |= {"card": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
        facts["cudnn"] = torch.backends.cudnn.version()
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            facts["driver"] = subprocess.check_output(query, text=True, timeout=10).strip().partition("\n")[0]
    for library in (*LIBRARIES, *NVIDIA_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            facts[library] = metadata.version(library)
    return facts


class SpeedWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = MODELS[self.job["model"]]
        self.device, self.precision, self.shape = self.job["device"], self.job["precision"], tuple(self.job["shape"])
        self.results: dict[str, Record] = self.record.setdefault("runners", {})
        self.runners: dict[str, Peer | EngineCall] = {}

        self.enter("creating the model")
        measure.open_device(self.device)
        self.cpu_net = models.create(self.model.name)
        self.net = copy.deepcopy(self.cpu_net).to(self.device)
        self.inputs = [x.to(self.device) for x in models.make_inputs(self.model, self.shape).values()]
        self.reference = models.as_tuple(self.net(*self.inputs))

    def prepare(self) -> None:
        with self.attempt("describing the machine", self.record, "machine_failure"):
            self.record["machine"] = describe_machine(self.device)
        with self.attempt("counting operations", self.record, "floor_failure"):
            self.record["floor"] = measure.floor(self.net, self.inputs, self.precision)
        if "tactica" in self.job["runners"]:
            with self.attempt("exporting", self.results.setdefault("tactica", {})):
                export(self.model, self.cpu_net, Path(self.job["models"]), wait=False)

        measure.allow_tf32(self.precision == "tf32")
        torch.backends.cudnn.benchmark = True
        for name in PEERS:
            if name in self.job["runners"] and applies(name, self.model, self.precision, self.device):
                with self.attempt(f"preparing {name}", self.results.setdefault(name, {})), self.prepare_deadline():
                    self.prepare_peer(name)
        measure.synchronize(self.device)

    def prepare_peer(self, name: str) -> None:
        began = time.perf_counter()
        peer = Peer(name, self.model.name, self.net, self.inputs, self.precision)
        # On a first call cuDNN picks kernels by timing them, so workers make it one at a time. torch.compile's
        # first call is too long for that, and finds the choices that plain PyTorch has left in the cache.
        tunes = self.model.convolutional and name != "torch.compile"
        with file_lock(self.path.with_name("card.lock")) if tunes else nullcontext():
            peer.run_eagerly()
            measure.synchronize(self.device)
        obstacle = peer.capture() if self.device == "cuda" else "no CUDA device"
        self.results[name] |= {"cuda_graph": obstacle is None, "prepare_seconds": time.perf_counter() - began}
        if obstacle:
            self.results[name]["not_captured"] = obstacle
        peer.call()
        self.check(name, peer)
        self.runners[name] = peer

    def check(self, name: str, runner: Peer | EngineCall) -> None:
        """Record the worst error seen so far: a race may show only after many calls."""
        measure.synchronize(self.device)
        error = measure.relative_error(runner.outputs, self.reference)
        self.results[name]["error"] = max(error, self.results[name].get("error", 0.0))

    def time_runners(self) -> None:
        times = measure.time_together({name: runner.call for name, runner in self.runners.items()}, self.device)
        for name, runner in self.runners.items():
            self.check(name, runner)
            self.results[name] |= times[name]

    def take_turn(self) -> None:
        # The peers alone first, so that their figures survive if tactica takes the process down.
        with self.attempt("timing the peers", self.record):
            self.time_runners()
        if "tactica" in self.job["runners"]:
            with self.attempt("building with tactica", self.results["tactica"]):
                self.measure_tactica(self.results["tactica"])

    def measure_tactica(self, result: Record) -> None:
        path = export(self.model, self.cpu_net, Path(self.job["models"]))
        result.pop("failure", None)  # from an earlier try at exporting
        os.environ["TACTICA_CACHE"] = str(self.path.with_suffix(".cache"))  # empty, so that the first build is cold
        build = partial(build_engine, self.model, path, [self.shape] * 3, job=self.job)
        engine, result["build_seconds"] = build(self.precision)
        result |= {"tactics": engine.report.tactics, "passed_over": engine.report.passed_over}

        self.enter("running tactica")
        context = engine.context()
        runner = self.runners["tactica"] = EngineCall(context, self.model, self.inputs, self.reference)
        result["first_call_ms"] = measure.host_milliseconds(runner.call)
        self.check("tactica", runner)
        self.time_runners()
        with self.attempt("profiling tactica", result, "profile_failure"):
            result["profile"] = [dataclasses.asdict(step) for step in context.profile(runner.inputs)]
        if self.job["variants"]:
            self.measure_variants(path, build)
        if self.job["brief"]:
            return

        with self.attempt("timing tactica's host side", result, "host_failure"):
            result["host_us"] = measure.host_microseconds([runner.call], self.device)
            others = [EngineCall(context, self.model, self.inputs, self.reference) for _ in range(3)]
            result["host_us_changing_buffers"] = measure.host_microseconds([x.call for x in others], self.device)
            for other in others:
                self.check("tactica", other)
            fresh = [EngineCall(context, self.model, self.inputs, self.reference) for _ in range(measure.HOST_CALLS)]
            result["host_us_new_buffers"] = measure.host_microseconds([x.call for x in fresh], self.device)
            self.check("tactica", fresh[-1])
            with torch.cuda.stream(torch.cuda.default_stream()) if self.device == "cuda" else nullcontext():
                latest: dict[str, Any] = {}  # as in a caller's loop, which holds one result while it asks for the next
                calls = [lambda given=other.inputs: latest.update(context.run(given)) for other in others]
                result["host_us_inputs_only"] = measure.host_microseconds(calls, self.device)
        with self.attempt("building again, and loading", result, "load_failure"):
            result |= measure_in_new_process(path, engine, self.model, self.shape, self.precision, self.job)
        with self.attempt("refitting", result, "refit_failure"):
            began = time.perf_counter()
            engine.refit(path)
            result["refit_seconds"] = time.perf_counter() - began
            runner.call()
            self.check("tactica", runner)

    def imposed(self, path: Path, sample: dict[str, Any], choices: str) -> Any:
        """This model's own int8 ranges on the batch's first item, with a trained model's choices."""
        import tactica

        calibration = tactica.Calibration([{key: x[:1] for key, x in sample.items()}], max_error=math.inf)
        job, profile = self.job | {"build_options": {"effort": 0}}, [(1, *self.shape[1:])] * 3
        report = build_engine(self.model, path, profile, "int8", job, calibration=calibration)[0].report.calibration
        return tactica.Calibration(cache=with_choices(list(report.ranges), report.cache, choices))

    def measure_variants(self, path: Path, build: Callable[..., tuple[Any, float]]) -> None:
        for name in self.job["variants"]:
            variant, result = VARIANTS[name], self.record.setdefault("variant_results", {}).setdefault(name, {})
            with self.attempt(f"building and timing {name}", result):
                samples = [{key: x.cpu().numpy() for key, x in zip(self.model.inputs, self.inputs, strict=True)}]
                options = {"calibration": samples} if variant.precision else {}
                if variant.choices:
                    options = {"calibration": self.imposed(path, samples[0], variant.choices)}
                with mock.patch.dict(os.environ, TACTICA_DISABLE=variant.disabled):
                    engine, _ = build(variant.precision or self.precision, **options)
                runner = EngineCall(engine.context(), self.model, self.inputs, self.reference)
                calls = {key: one.call for key, one in (self.runners | {name: runner}).items()}
                times = measure.time_together(calls, self.device)
                result |= times[name] | {"error": measure.relative_error(runner.outputs, self.reference)}
                result |= {"tactics": engine.report.tactics, "beside": {key: times[key]["ms"] for key in self.runners}}


def main() -> None:
    worker = SpeedWorker()
    worker.prepare()
    worker.wait_for_turn()
    worker.take_turn()
    worker.enter("done")


if __name__ == "__main__":
    main()
