"""Time PyTorch, torch.compile, the hand-fused peer and tactica on each workload, with each one's error."""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import report, turns
from benchmarks.workloads import ALL, CORE, MODELS, RUNNERS, SUITES, VARIANTS, Workload


def parse_arguments() -> argparse.Namespace:
    names = sorted({work.name for work in ALL} | {work.model for work in ALL})
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for results.json and workers.log")
    parser.add_argument("--suite", choices=list(SUITES), default="core")
    parser.add_argument(
        "--only", nargs="+", choices=names, metavar="NAME", help=f"workloads or models of any suite: {', '.join(names)}"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=RUNNERS, default=RUNNERS, help="what to time beside tactica (default: all)"
    )
    parser.add_argument("--no-tactica", action="store_true", help="time only the peers")
    parser.add_argument("--brief", action="store_true", help="leave out host time, loading and refitting")
    parser.add_argument("--precision", choices=["fp16", "tf32"], help="in place of each workload's own")
    parser.add_argument(
        "--variants", nargs="*", choices=list(VARIANTS), default=[], help="further engines to time, where they apply"
    )
    turns.add_arguments(parser)
    return parser.parse_args()


def select(args: argparse.Namespace) -> dict[str, Workload]:
    chosen = list(SUITES[args.suite])
    if args.only:
        chosen = [work for name in args.only for work in ALL if name in (work.name, work.model)]
    if args.precision:
        chosen = [replace(work, precision=args.precision) for work in chosen]
    if args.device == "cpu":
        chosen = [replace(work, shape=MODELS[work.model].small, title=f"{work.title} (reduced)") for work in chosen]
    return {work.name: work for work in chosen}


def main() -> int:
    args = parse_arguments()
    began = time.time()
    runners = [name for name in args.peers if name != "tactica"] + ([] if args.no_tactica else ["tactica"])
    workloads = select(args)
    jobs = {
        name: {"model": work.model, "shape": work.shape, "precision": work.precision, "runners": runners}
        for name, work in workloads.items()
    }
    for name, job in jobs.items():
        job["brief"] = args.brief
        job["variants"] = [variant for variant in args.variants if name in VARIANTS[variant].workloads]
    args.out.mkdir(parents=True, exist_ok=True)
    machine: turns.Record = {}
    records: list[turns.Record] = []
    with (args.out / "workers.log").open("w", encoding="utf-8") as log:
        for name, measured, output in turns.run_jobs("benchmarks.speed_worker", jobs, args):
            machine |= measured.pop("machine", {})
            identity = {"name": name, "title": workloads[name].title, "core": workloads[name] in CORE}
            records.append(identity | jobs[name] | {"runners": {}} | measured)
            results = {"machine": machine, "build_options": dict(args.build_option), "workloads": records}
            turns.write_json(args.out / "results.json", results, indent=1)
            print(f"==== {name}\n{output}", file=log, flush=True)
            print(f"[{time.time() - began:.0f} s] {report.progress(records[-1])}", flush=True)

    print("\n" + ", ".join(f"{key} {value}" for key, value in machine.items()))
    print(report.tables(records))
    complete = all("failure" not in record for record in records)
    return 0 if complete and (args.no_tactica or all(report.is_right(record, "tactica") for record in records)) else 1


if __name__ == "__main__":
    sys.exit(main())
