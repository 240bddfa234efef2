"""Times the CPU back end against onnxruntime on one model, in fp32, taking turns so that both meet the same load.

python -m benchmarks.cpu model.onnx [images:1x3x224x224]
"""

import os
import statistics
import sys
import time

import numpy as np

from tactica.cli.options import BuildFlags, open_engine
from tactica.cli.shapes import parse_shape_sets
from tactica.runtime.cpu import thread_count
from tactica.tools.samples import complete_inputs

TURNS = 5
RUNS = 5
PAUSE = 0.3  # Both leave threads spinning for a while, which would slow the other.


def main(path, *shapes):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    (wanted,) = parse_shape_sets(shapes)
    engine, _ = open_engine(path, "cpu", BuildFlags(precision="fp32"), [wanted])
    inputs = complete_inputs(engine.inputs, engine.profiles, wanted)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    runners = {"tactica": lambda: list(engine.run(inputs).values()), "onnxruntime": lambda: session.run(None, inputs)}
    times = {name: [] for name in runners}
    for _ in range(TURNS):
        for name, run in runners.items():
            time.sleep(PAUSE)
            run()
            for _ in range(RUNS):
                began = time.perf_counter()
                run()
                times[name].append((time.perf_counter() - began) * 1e3)
    ours, theirs = map(statistics.median, times.values())
    pairs = zip(runners["tactica"](), runners["onnxruntime"](), strict=True)
    error = max(np.linalg.norm(np.subtract(a, b, dtype=float)) / (np.linalg.norm(b) or 1) for a, b in pairs)
    print(f"Threads: {thread_count()}. Median ms: tactica {ours:.1f}, onnxruntime {theirs:.1f} ({ours / theirs:.2f}x).")
    print(f"The relative error between them is {error:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
