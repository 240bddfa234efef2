"""Time each workload's engine beside the same tactics without the checks for float16 overflow and for faint inputs."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import measure, models
from benchmarks.export import export
from benchmarks.report import markdown
from benchmarks.runners import EngineCall, build_engine
from benchmarks.workloads import ALL, MODELS, Workload
from tactica.autotune.selection import Selector
from tactica.plan.plan import GENERIC

OVERFLOW = "tactica.backends.describe.may_overflow", "tactica.passes.overflow_checks._can_check"
FAINT = "tactica.compiler.pipeline.check_on_device"
WITHOUT = {"neither": (*OVERFLOW, FAINT), "no overflow check": OVERFLOW}
CONTEXTS = 4
"""Each engine's time is the mean of so many contexts', since it also depends on where their memory lies."""


def engines(work: Workload, path: Path, device: str) -> dict[str, Any]:
    """The later builds repeat the picks of the first, since tuning again would hide so small a cost."""
    picks: dict[Any, list[str]] = {}
    pick = Selector._picks

    def repeated(selector: Selector, job: Any, tuning: Any) -> list[str]:
        key = job.node, type(job.spec), job.each_run
        if not built:
            picks[key] = pick(selector, job, tuning)
        names = (name for name in picks.get(key, ()) if name in (GENERIC, *tuning.candidates))
        return [name for name in names if selector._usable(job, tuning, name)] or pick(selector, job, tuning)

    built: dict[str, Any] = {}
    job = {"device": device, "build_options": {}}
    for name, checks in {"both": (), **WITHOUT}.items():
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(Selector, "_picks", repeated))
            for method in ("_time", "_run_last_round") if built else ():
                patches.enter_context(mock.patch.object(Selector, method))
            for check in checks:
                patches.enter_context(mock.patch(check, return_value=False))
            built[name], _ = build_engine(MODELS[work.model], path, [work.shape] * 3, work.precision, job)
    return built


def row(work: Workload, folder: Path, device: str) -> list[str]:
    model, net = MODELS[work.model], models.create(work.model)
    built = engines(work, export(model, net, folder), device)
    inputs = [x.to(device) for x in models.make_inputs(model, work.shape).values()]
    outputs = models.as_tuple(net.to(device)(*inputs))
    calls = {
        f"{name} {at}": EngineCall(engine.context(), model, inputs, outputs).call
        for at in range(CONTEXTS)
        for name, engine in built.items()
    }
    timed = measure.time_together(calls, device, rounds=15)
    times = {name: statistics.mean(timed[f"{name} {at}"]["ms"] for at in range(CONTEXTS)) for name in built}
    return [work.title, f"{times['both']:.4f}", *(f"{times['both'] / times[name] - 1:.1%}" for name in WITHOUT)]


def main() -> None:
    workloads = {work.name: work for work in ALL if work.precision == "fp16"}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unchecked", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(workloads))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for testing this harness")
    args = parser.parse_args()
    measure.open_device(args.device)
    with tempfile.TemporaryDirectory(prefix="tactica-benchmarks-") as folder:
        rows = [row(workloads[name], Path(folder), args.device) for name in args.workloads]
    print(markdown(["Model, batch", "ms", "Cost of both checks", "Of that for overflow"], rows))


if __name__ == "__main__":
    main()
