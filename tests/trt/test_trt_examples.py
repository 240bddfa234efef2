import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, model, noise, reference

EXAMPLES = Path(__file__).parents[2] / "examples" / "migrating"


@pytest.mark.parametrize("script", ["version8.py", "version10.py"])
def test_the_example_runs_a_model_with_table_transformer_s_signature(script, tmp_path):
    made = model("""(float[3,H,W] samples) => (float[3] logits, float[3,H,W] pred_boxes) {
        axes = Constant<value_ints = [1, 2]>()
        logits = ReduceMax<keepdims = 0>(samples, axes)
        pred_boxes = Sigmoid(samples)
    }""")
    onnx.save(made, tmp_path / "model.onnx")
    np.save(tmp_path / "image.npy", noise(3, 81, 90))
    command = [sys.executable, EXAMPLES / script, "model.onnx", "image.npy", "outputs.npz"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert_close(dict(outputs), reference(made, {"samples": noise(3, 81, 90)}))
