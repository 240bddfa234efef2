"""The small model that chooses the next token from a decoder's logits."""

from __future__ import annotations

import numpy as np
import onnx

from tactica.onnx_model import reader
from tactica.runtime.generation import Choice

# The token is the first whose cumulative probability passes the draw, which is scaled to the mass that top-p keeps.
_SAMPLE = """
    uniform, temperature, top_p = Split <axis = 1, num_outputs = 3> (draws)
    peak = ReduceMax(candidates, axes)
    centred = Sub(candidates, peak)
    scaled = Div(centred, temperature)
    probabilities = Softmax <axis = 1> (scaled)
    through = CumSum(probabilities, one)
    before = Sub(through, probabilities)
    is_kept = Less(before, top_p)
    kept = Where(is_kept, through, zero)
    mass = ReduceMax(kept, axes)
    point = Mul(uniform, mass)
    passes = Greater(through, point)
    passed = Cast <to = 6> (passes)
    rank = ArgMax <axis = 1> (passed)
"""


def recipe(choice: Choice) -> reader.Recipe:
    """See `runtime.generation.Choosers`."""
    logits, ids = (onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in (choice.logits, choice.ids))
    lines = ["own = GatherND <batch_dims = 1> (logits, last)", "row = Cast <to = 1> (own)"]
    if not choice.samples:
        lines += ["token = ArgMax <axis = 1> (row)"]
    elif choice.ranked:
        lines += ["candidates, tokens = TopK(row, k)", _SAMPLE, "token = GatherElements <axis = 1> (tokens, rank)"]
    else:
        lines += ["candidates = Identity(row)", _SAMPLE, "token = Identity(rank)"]
    inputs = f"float[b, n, {choice.vocabulary}] logits, int64[b, 1] last{', float[b, 3] draws' * choice.samples}"
    body = "\n".join([*lines, f"ids = Cast <to = {ids}> (token)"])
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> choose ({inputs}) => (int64[b, 1] ids) {{ {body} }}'
    )
    model.graph.input[0].type.tensor_type.elem_type, model.graph.output[0].type.tensor_type.elem_type = logits, ids
    constants = {"axes": [1], "one": 1, "k": [choice.ranked], "zero": np.float32(0)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return reader.read(model)
