"""Time tactica beside PyTorch on many architectures, and rank steps by the time that they lose against their floor."""

import argparse
import dataclasses
import faulthandler
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or an import may start the driver, which a fork cannot inherit.

import torch

import tactica
from benchmarks import measure, zoo
from benchmarks.runners import Peer
from benchmarks.turns import Record, cores, keyword_argument, summarize, write_json
from benchmarks.workloads import ERROR_LIMITS

PEERS = ("pytorch", "torch.compile")
LAUNCH_MS = 0.002  # what the least kernel takes when it is timed alone
SLOWEST_SHOWN = 25
STAGES = {"export": 0.2, "tune_pytorch": 0.3, "compile_pytorch": 0.55, "build": 0.92, "time": 1.0}
"""Each with the share of --total-seconds by which it ends, so that whatever was built is timed."""
AT_ONCE = {"tune_pytorch": 1, "build": max(cores() // 3, 1), "time": 1}


class Job:
    """One workload, in a process of its own. Each public method is a stage."""

    def __init__(self, workload: str, args: argparse.Namespace, folder: str) -> None:
        self.workload, self.args, self.path = workload, args, f"{folder}/{workload}/model.onnx"
        self.record: Record = {"workload": workload, "runners": {}}
        self.peers: dict[str, Peer] = {}

    def export(self) -> None:
        measure.open_device(self.args.device)
        self.net, self.x = zoo.create(self.workload, self.args.device)
        self.reference = (self.net(self.x),)
        Path(self.path).parent.mkdir()
        write = partial(torch.onnx.export, self.net, (self.x,), self.path, input_names=["x"], output_names=["y"])
        try:
            write(opset_version=18, dynamo=False)
        except Exception:  # Some models only the newer exporter takes.
            write(opset_version=18, dynamo=True, verbose=False)
        torch.cuda.empty_cache()

    def _prepare(self, name: str) -> None:
        if name not in self.args.peers:
            return
        try:
            peer = Peer(name, self.workload, self.net, [self.x], "fp16")
            peer.run_eagerly()
            measure.synchronize(self.args.device)
            self.peers[name] = peer
        except Exception as error:
            self.record["runners"][name] = {"failure": summarize(error)}

    def tune_pytorch(self) -> None:
        """cuDNN times its kernels on the first call, and torch.compile then finds those choices."""
        torch.backends.cudnn.benchmark = True
        self._prepare("pytorch")

    def compile_pytorch(self) -> None:
        self._prepare("torch.compile")

    def build(self) -> None:
        began = time.perf_counter()
        self.engine = tactica.build(
            self.path, device=self.args.device, precision="fp16", **dict(self.args.build_option)
        )
        self.engine.run({"x": self.x.cpu().numpy()})  # If float16 overflows, a call that waits rebuilds the engine.
        report = self.engine.report
        self.record |= {"build_seconds": time.perf_counter() - began, "notes": report.fallbacks + report.passed_over}

    def time(self) -> None:
        device, context = self.args.device, self.engine.context()
        x, y = self.x.contiguous(), torch.full(self.reference[0].shape, torch.nan, device=device)
        given = ({"x": x}, {"y": y}) if device == "cuda" else ({"x": x.numpy()}, {"y": y.numpy()})
        calls, outputs = {"tactica": partial(context.run, *given)}, {"tactica": (y,)}
        for name, peer in self.peers.items():
            if device == "cuda":
                peer.capture()
            peer.call()
            calls[name], outputs[name] = peer.call, peer.outputs
        for name, times in measure.time_together(calls, device, rounds=5).items():
            self.record["runners"][name] = times | {"error": measure.relative_error(outputs[name], self.reference)}
        self.record["steps"] = [dataclasses.asdict(step) for step in context.profile(given[0])]


def serve(job: Job, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    faulthandler.enable()
    os.dup2(2, 1)  # A failed export prints its whole graph from C++, which would bury the tables.
    torch.set_num_threads(1)
    while stage := pipe.recv():
        try:
            getattr(job, stage)()
        except Exception as error:
            traceback.print_exc()
            job.record["failure"] = f"{stage}: {summarize(error)}"
        pipe.send(job.record)


def run_stage(stage: str, pipes: dict[str, Connection], records: dict[str, Record], out: Path, deadline: float) -> None:
    """Take each workload that has not failed through a stage, and save the records as each ends."""
    jobs = AT_ONCE.get(stage, cores())
    waiting = [name for name in pipes if "failure" not in records[name]]
    running: dict[Connection, str] = {}
    while (waiting or running) and time.time() < deadline:
        while waiting and len(running) < jobs:
            running[pipes[waiting[0]]] = waiting[0]
            pipes[waiting.pop(0)].send(stage)
        for pipe in wait(list(running), deadline - time.time()):
            name = running.pop(pipe)
            try:
                records[name] = pipe.recv()
            except EOFError:
                records[name]["failure"] = f"{stage}: its process died"
            write_json(out, list(records.values()))
    for name in (*waiting, *running.values()):
        records[name]["failure"] = f"{stage}: out of time"
    for process in multiprocessing.active_children():
        if "failure" in records[process.name]:
            process.kill()


def lost_ms(step: Record) -> float:
    floor = 1e3 * max(step["flops"] / measure.PEAK_FLOPS["fp16"], step["traffic"] / measure.PEAK_BYTES_PER_SECOND)
    return step["milliseconds"] - max(floor, LAUNCH_MS)


def speed_up(record: Record) -> float | None:
    """Over the best peer. A result outside the error limit gets none."""
    runners = record["runners"]
    peers = [runners[name]["ms"] for name in PEERS if "ms" in runners.get(name, {})]
    is_right = "tactica" in runners and runners["tactica"]["error"] <= ERROR_LIMITS["fp16"]
    return min(peers) / runners["tactica"]["ms"] if peers and is_right else None


def print_tables(records: list[Record]) -> None:
    losses: Counter[tuple[str, str, str]] = Counter()
    worst: dict[tuple[str, str, str], Record] = {}
    for record in records:
        total = sum(step["milliseconds"] for step in record.get("steps", ()))
        for step in sorted(record.get("steps", ()), key=lost_ms):
            key = record["workload"], step["kind"], step["tactic"].split()[0]
            losses[key] += lost_ms(step) / total
            worst[key] = step
    print("Share of its model's time that each kind of step loses, and its worst step")
    for key, share in losses.most_common(SLOWEST_SHOWN):
        print(f"{share:4.0%} {' '.join(key):52} {worst[key]['milliseconds']:.3f} ms {worst[key]['name'][-40:]}")
    print(f"\n{'':32}{'PyTorch':>9}{'compiled':>9}{'tactica':>9}{'speed-up':>9}{'error':>9}{'build, s':>9}")
    for record in records:
        if "failure" in record:
            print(f"{record['workload']:32}{record['failure'][:120]}")
            continue
        times = [record["runners"].get(name, {}).get("ms") for name in (*PEERS, "tactica")]
        cells = "".join(f"{value:9.3f}" if value else " " * 9 for value in (*times, speed_up(record)))
        print(
            f"{record['workload']:32}{cells}{record['runners']['tactica']['error']:9.0e}{record['build_seconds']:9.0f}"
        )
    if ratios := [ratio for record in records if (ratio := speed_up(record))]:
        print(f"Over {len(ratios)}: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="NAME:BATCH", help=f"or a suite: {', '.join(zoo.SUITES)}")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="for every step's time, as JSON")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for testing this harness")
    parser.add_argument("--build-option", type=keyword_argument, action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--total-seconds", type=float, default=7200, help="drop the workloads that would take longer")
    args = parser.parse_args()
    names = list(dict.fromkeys(name for given in args.workloads for name in zoo.SUITES.get(given, given).split()))
    records: dict[str, Record] = {name: {"workload": name, "runners": {}} for name in names}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    os.environ.setdefault("TACTICA_THREADS", str(max(cores() // 4, 1)))
    forking, pipes, began = multiprocessing.get_context("fork"), {}, time.time()
    with tempfile.TemporaryDirectory(prefix="tactica-sweep-") as folder:
        try:
            for name in names:
                pipes[name], theirs = forking.Pipe()
                forking.Process(target=serve, args=(Job(name, args, folder), theirs), name=name).start()
                theirs.close()
            # Stages do not overlap, so that nothing else is on the card while a tuner or this sweep times.
            for stage, share in STAGES.items():
                run_stage(stage, pipes, records, args.out, began + share * args.total_seconds)
                write_json(args.out, list(records.values()))
                print(f"[{time.time() - began:.0f} s] {stage} is done", flush=True)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
    print_tables(list(records.values()))
    errors = [record["runners"].get("tactica", {}).get("error", 1.0) for record in records.values()]
    return int(max(errors) > ERROR_LIMITS["fp16"])


if __name__ == "__main__":
    sys.exit(main())
