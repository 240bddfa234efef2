"""The model of the tests of engine files. `python tests/small.py` writes the present format's fixture."""

import importlib.metadata
from pathlib import Path

import numpy as np
import pytest
from support import model

import tactica
from tactica.runtime.engine_file import FORMAT_VERSION

needs_nvrtc = pytest.mark.skipif(not any(importlib.metadata.distributions(name="cuda-bindings")), reason="needs NVRTC")
FIXTURES = Path(__file__).parent / "engines" / "fixtures"
WEIGHTS = np.sin(np.arange(16 * 8, dtype=np.float32)).reshape(16, 8).round(2)
BIAS = np.arange(8, dtype=np.float32) / 8
SMALL = model(
    '(float[N,16] x) => (float[N,8] y) { ["dense"] p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }',
    {"w": WEIGHTS, "b": BIAS},
)
PROFILES = [{"x": ((1, 16), (4, 16), (64, 16))}]


def expected(x):
    return {"y": np.maximum(x @ WEIGHTS + BIAS, 0)}


def build(device="cpu", **options):
    return tactica.build(SMALL, device=device, **{"profiles": PROFILES, "precision": "fp32", "effort": 0, **options})


if __name__ == "__main__":
    with (FIXTURES / f"format-{FORMAT_VERSION}.tactica").open("xb") as file:  # An old one must never change.
        file.write(build(pins={"dense": "fp32"}).to_bytes())
