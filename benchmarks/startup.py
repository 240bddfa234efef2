"""A warm build and a load, each timed in a process that has done nothing before but start the driver."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.turns import Record
from benchmarks.workloads import Model, Shape


def arena_over_peak(engine: Any) -> float:
    """A static engine's arena, over the most bytes that its tensors and temporaries need at any one step."""
    from tactica.ir.values import Values
    from tactica.runtime.binding import Layout

    plan, values = engine._plans[0], Values({})
    (segment,) = plan.segments()[1:]
    layout, live = Layout(plan, segment, values), Counter[int]()
    for buffer, first, last in segment.lifetimes:
        live.update(dict.fromkeys(range(first, last + 1), plan.buffers[buffer].nbytes(values)))
    for at, tactic in enumerate(layout.tactics[len(segment.shape_steps) :]):
        live[at] += sum(values.all(tactic.scratch))
    return layout.arena_bytes / max(live.values())


def measure_in_new_process(path: Path, engine: Any, model: Model, shape: Shape, precision: str, job: Record) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        engine.save(saved := str(Path(folder, "model.engine")))
        profiles = [dict.fromkeys(model.inputs, [shape] * 3)]
        calls = {
            "warm_seconds": (
                "build",
                str(path),
                {"profiles": profiles, "precision": precision, **job["build_options"]},
            ),
            "load_seconds": ("load", saved, {}),
        }
        command = [sys.executable, "-m", "benchmarks.startup", job["device"]]
        children = {
            key: subprocess.Popen([*command, json.dumps(call)], stdout=subprocess.PIPE) for key, call in calls.items()
        }
        result: Record = {key: float(child.communicate()[0]) for key, child in children.items()}
    return result | {"arena_over_peak": arena_over_peak(engine)}


def main() -> None:
    import tactica
    from tactica.runtime.discovery import open_device

    device, (function, path, options) = sys.argv[1], json.loads(sys.argv[2])
    open_device(device)
    began = time.perf_counter()
    getattr(tactica, function)(path, device=device, **options)
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
