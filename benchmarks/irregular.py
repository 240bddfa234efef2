"""Time sorts, scans, NMS, scatters and sampling beside plain PyTorch, by the host's clock, waiting for each call."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torchvision
from torch import rand, randint
from torch.nn.functional import grid_sample

import tactica
from tactica import tools

CALLS = 50
ERROR_LIMIT = 1e-4


def boxes(count: int) -> torch.Tensor:
    corners = 600 * rand(count, 2)
    return torch.cat([corners, corners + 20 + 100 * rand(count, 2)], 1)


def add_rows(x: torch.Tensor, at: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x.scatter_add(0, at[:, None].expand(-1, x.shape[1]), rows)


def detections(corners: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """The end of a detector, with two counts: the boxes above a threshold, and those that NMS keeps."""
    likely = scores > 0.9
    corners, scores = corners[likely], scores[likely]
    kept = torchvision.ops.nms(corners, scores, 0.5)[:300]
    return torch.cat([corners[kept], scores[kept, None]], 1)


# Each has its function and what makes its inputs. Scores are distinct, since PyTorch breaks ties as it likes.
WORKLOADS: dict[str, tuple[Callable[..., torch.Tensor], Callable[[], list[torch.Tensor]]]] = {
    "nms-8400": (lambda b, s: torchvision.ops.nms(b, s, 0.5), lambda: [boxes(8400), torch.randperm(8400) / 8400]),
    "detections-8400": (detections, lambda: [boxes(8400), torch.randperm(8400) / 8400]),
    "masked-mean-64k": (lambda x: x[x > 0.9].mean(0, keepdim=True), lambda: [rand(1 << 16)]),
    "topk-300-of-672k": (lambda x: x.topk(300)[0], lambda: [rand(1, 672_000)]),
    "topk-50-of-8x128k": (lambda x: x.topk(50)[0], lambda: [rand(8, 128_256)]),
    "topk-8-of-8192x256": (lambda x: x.topk(8)[0], lambda: [rand(8192, 256)]),
    "sort-1M": (lambda x: x.sort()[0], lambda: [rand(1 << 20)]),
    "sort-1000x1000": (lambda x: x.sort()[0], lambda: [rand(1000, 1000)]),
    "cumsum-4M": (lambda x: x.cumsum(0), lambda: [rand(1 << 22)]),
    "cumsum-rows": (lambda x: x.cumsum(1), lambda: [rand(8191, 511)]),
    "cumsum-columns": (lambda x: x.cumsum(0), lambda: [rand(2048, 2048)]),
    "nonzero-4M": (lambda x: (x > 0.9).nonzero(), lambda: [rand(2048, 2048)]),
    "scatter-add-100kx64": (add_rows, lambda: [rand(10_000, 64), randint(10_000, (100_000,)), rand(100_000, 64)]),
    "scatter-12kx64": (
        lambda x, at, rows: x.index_put((at,), rows),
        lambda: [rand(214_272, 64), torch.randperm(214_272)[:12_000], rand(12_000, 64)],
    ),
    "grid-sample": (
        lambda x, grid: grid_sample(x, grid, align_corners=False),
        lambda: [rand(8, 32, 160, 160), 2 * rand(8, 300, 300, 2) - 1],
    ),
}


class Workload(torch.nn.Module):
    def __init__(self, name: str, args: argparse.Namespace, folder: str) -> None:
        super().__init__()
        self.name, self.args, self.path = name, args, Path(folder, f"{name}.onnx")
        self.function, make_inputs = WORKLOADS[name]
        self.inputs = {f"x{at}": x.to(args.device) for at, x in enumerate(make_inputs())}

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)

    def export(self) -> None:
        names = {"input_names": list(self.inputs), "output_names": ["y"]}
        torch.onnx.export(self, tuple(self.inputs.values()), self.path, opset_version=18, dynamo=False, **names)

    def build(self) -> subprocess.CompletedProcess[str]:
        options = ["--output", f"{self.path}.tactica", "--device", self.args.device, "--effort", str(self.args.effort)]
        command = [sys.executable, "-m", "tactica", "build", str(self.path), *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=self.args.timeout, check=False)

    def microseconds(self, call: Callable[[], object]) -> float:
        times = []
        for _ in range(CALLS):
            began = time.perf_counter()
            call()
            if self.args.device != "cpu":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return 1e6 * statistics.median(times)

    def measure(self, built: subprocess.CompletedProcess[str]) -> dict[str, object]:
        if built.returncode:
            raise RuntimeError(built.stderr[-600:])
        engine, inputs = tactica.load(f"{self.path}.tactica", self.args.device), tuple(self.inputs.values())
        context, wanted = engine.context(), self.function(*inputs).double()
        got, again = (torch.from_dlpack(context.run(self.inputs)["y"]).double() for _ in range(2))
        error = float((got - wanted).norm() / wanted.norm()) if got.shape == wanted.shape else float("inf")
        limit = ERROR_LIMIT if self.function(*inputs).is_floating_point() else 0
        ours, theirs = (
            self.microseconds(lambda: context.run(self.inputs)),
            self.microseconds(lambda: self.function(*inputs)),
        )
        row: dict[str, object] = {"tactica_us": ours, "pytorch_us": theirs, "ratio": theirs / ours, "error": error}
        print(
            f"{self.name:22} tactica {ours:8.1f} us  PyTorch {theirs:8.1f} us  {theirs / ours:6.2f}x  error {error:.0e}"
        )
        if not error <= limit or not torch.equal(got, again):
            row["failure"] = "two runs differ" if error <= limit else "the result is wrong"
        row["steps"] = steps = [(s.kind, s.tactic, 1e3 * s.milliseconds) for s in context.profile(self.inputs)]
        beaten = {step.tactic: step.beaten for step in tools.inspect(engine, measure=False).targets[0].plans[0].steps}
        for kind, tactic, microseconds in steps:
            others = ", ".join(f"{one.tactic} {1e3 * one.ms:.1f}" for one in beaten.get(tactic, ()) if one.ms)
            print(f"    {microseconds:8.1f} us  {kind:9} {tactic}", f"(beat {others})" if others else "")
        print(*(f"    {line}\n" for line in built.stderr.splitlines() if "warning" in line.lower()), sep="", end="")
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--effort", type=int, default=2)
    parser.add_argument("--timeout", type=float, default=60, help="the seconds that one build may take")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows: dict[str, dict[str, object]] = {}
    with tempfile.TemporaryDirectory() as folder:
        builds = {}
        with ThreadPoolExecutor(len(args.workloads)) as pool:  # All builds end before anything is timed.
            for name in args.workloads:
                try:
                    (workload := Workload(name, args, folder)).export()
                    builds[workload] = pool.submit(workload.build)
                except Exception as error:
                    rows[name] = {"failure": repr(error)}
        for workload, build in builds.items():
            try:
                rows[workload.name] = workload.measure(build.result())
            except Exception as error:
                rows[workload.name] = {"failure": repr(error)}
    if args.out:
        args.out.write_text(json.dumps(rows, indent=1))
    failures = [f"{name} FAILED: {row['failure']}" for name, row in rows.items() if "failure" in row]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
