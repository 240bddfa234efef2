"""Builds and runs a small model on the GPU, and prints how that went. It takes a precision and an effort."""

import json
import sys

from support import assert_close, model, noise, reference

import tactica

text = "(float[40,64] x) => (float[40,32] y) { p = MatMul(x, w) r = Relu(p) y = MatMul(r, v) }"
made, inputs = model(text, {"w": noise(64, 64) / 8, "v": noise(64, 32) / 8}), {"x": noise(40, 64)}
precision, effort = sys.argv[1], int(sys.argv[2])
calibration = [inputs] if precision in ("int8", "fp8") else None
try:
    engine = tactica.build(made, device="cuda", precision=precision, effort=effort, calibration=calibration)
    for _ in range(4):  # The later runs replay a graph.
        assert_close(engine.run(inputs), reference(made, inputs), 6e-2 if calibration else 2e-3)
except tactica.DeviceError as error:
    print(json.dumps({"error": str(error)}))
else:
    print(
        json.dumps(
            {
                name: getattr(engine.report, name)
                for name in ("toolchain", "tactics", "timed", "passed_over", "fallbacks")
            }
        )
    )
