"""Compare fp16, with no pins or samples, with onnxruntime's fp32 on trained models. With no GPU it simulates one.

The first run downloads and exports the models, which needs torch, transformers, scipy and scikit-image.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

import tactica
from benchmarks import report
from benchmarks.trained_models import MODELS, Batch
from tactica.engine import plans_of

LIMIT = 2e-2


def prepare(name: str, folder: Path) -> tuple[Batch, Batch]:
    """The inputs and the right outputs, which are made once, as is the model."""
    model, path = MODELS[name], folder / "model.onnx"
    if not (folder / "outputs.npz").exists():
        import onnxruntime

        folder.mkdir(parents=True, exist_ok=True)
        inputs = model.inputs(model.repository)
        if not path.exists():
            model.write(inputs, path)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.x64quantprecision", "1")  # Or its int8 sums saturate on AVX2.
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        np.savez(folder / "inputs.npz", **inputs)
        names = [output.name for output in session.get_outputs()]
        np.savez(folder / "outputs.npz", **dict(zip(names, session.run(names, inputs), strict=True)))
    return dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "outputs.npz"))


def error_of(got: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) if got.shape == wanted.shape else np.inf


def narrow_shares(engine: tactica.Engine) -> list[str]:
    """How many GEMMs read, and how many float steps store, fewer than 32 bits."""
    (plan,) = plans_of(engine).planned.plans
    operands = [plan.buffers[step.buffers[step.written]].dtype for step in plan.steps() if step.flops != 0]
    stored = [dtype for step in plan.steps() if (dtype := plan.buffers[step.buffers[0]].dtype).is_float]
    return [f"{sum(dtype.bits < 32 for dtype in types)} of {len(types)}" for types in (operands, stored)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained_accuracy", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="keeps each model and its inputs in DIR/NAME")
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS), metavar="MODEL")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    rows, errors = [], []
    for name in args.only:
        inputs, wanted = prepare(name, args.folder / name)
        profile = {key: (array.shape,) * 3 for key, array in inputs.items()}
        simulate = "sm_90" if args.device == "cpu" else None
        engine = tactica.build(args.folder / name / "model.onnx", [profile], args.device, "fp16", simulate=simulate)
        version, got = plans_of(engine).version, engine.run(inputs)
        errors.append(np.max([error_of(got[key], array) for key, array in wanted.items()]))
        rebuilt = "yes" if plans_of(engine).version != version else "no"
        model = MODELS[name]
        rows.append([model.repository, model.kind, f"{errors[-1]:.1e}", *narrow_shares(engine), rebuilt])
        print(name, *rows[-1][2:], file=sys.stderr, flush=True)
    print(report.markdown(["Model", "Kind", "Error", "Narrow GEMMs", "Narrow stores", "Overflowed"], rows))
    return 0 if all(error <= LIMIT for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
