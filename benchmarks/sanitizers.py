"""Counts the nodes that `tactica sanitize`, Polygraphy and onnxsim each leave in some models.

    python -m benchmarks.sanitizers MODEL.onnx ...

It needs `polygraphy` (with onnx-graphsurgeon, onnxruntime and sympy) and `onnxsim` on PATH, and exits with 1 if either
of them leaves fewer nodes than tactica.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tactica.onnx_model import model_files
from tactica.tools.sanitizing.pipeline import node_count

COMMANDS = {
    "Polygraphy": ["polygraphy", "surgeon", "sanitize", "IN", "--fold-constants", "--output", "OUT"],
    "onnxsim": ["onnxsim", "IN", "OUT"],
    "tactica": [sys.executable, "-m", "tactica", "sanitize", "IN", "--output", "OUT"],
}


def nodes_in(path: Path) -> int:
    return node_count(model_files.load(path, weights=False).model)


def nodes_left(command: list[str], model: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        files = {"IN": model, "OUT": Path(folder, "out.onnx")}
        words = [str(files.get(word, word)) for word in command]
        ended = subprocess.run(words, capture_output=True, text=True, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"})
        if ended.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{ended.stdout}{ended.stderr}")
        return nodes_in(files["OUT"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    models, beaten = parser.parse_args().models, False
    print(f"| Model | Exported | {' | '.join(COMMANDS)} |\n|---|{'--:|' * (len(COMMANDS) + 1)}")
    for model in models:
        counts = [nodes_left(command, model) for command in COMMANDS.values()]
        beaten |= min(counts) < counts[-1]
        name = model.parent.name if model.stem == "model" else model.stem
        print(f"| {name} | {' | '.join(f'{count:,}' for count in (nodes_in(model), *counts))} |", flush=True)
    sys.exit(beaten)


if __name__ == "__main__":
    main()
