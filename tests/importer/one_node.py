"""Models of one node, made from the arrays that they will run on."""

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support import assert_close, reference

import tactica


class Fixed:
    """An input that is a weight."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def ints(*values):
    return Fixed(values, np.int64)


def floats(*values):
    return Fixed(values, np.float32)


def one_node(op, *runs, outputs=("y",), opset=22, **attributes):
    """The model and the feeds. Each run lists the inputs in order, and dims that differ between runs are dynamic."""
    domain, _, op_type = op.rpartition("::")
    names, declared, weights = [], [], []
    for position, given in enumerate(zip(*runs, strict=True)):
        names.append("" if given[0] is None else f"x{position}")
        if isinstance(given[0], Fixed):
            weights.append(onnx.numpy_helper.from_array(given[0].array, names[-1]))
        elif given[0] is not None:
            dims = [n[0] if len(set(n)) == 1 else None for n in zip(*(x.shape for x in given), strict=True)]
            declared.append(
                helper.make_tensor_value_info(names[-1], helper.np_dtype_to_tensor_dtype(given[0].dtype), dims)
            )
    node = helper.make_node(op_type, names, outputs, "only", domain=domain, **attributes)
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=o) for o in outputs if o], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    feeds = [{name: x for name, x in zip(names, run, strict=True) if isinstance(x, np.ndarray)} for run in runs]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def built(made, device):
    return tactica.build(made, device=device, precision="fp32", effort=0)


def by_the_standard(made, inputs):
    return dict(
        zip((value.name for value in made.graph.output), ReferenceEvaluator(made).run(None, inputs), strict=True)
    )


def agrees(device, op, *runs, oracle=reference, tolerance=1e-4, **settings):
    """Hold one engine to onnxruntime, or another oracle, on every run."""
    made, feeds = one_node(op, *runs, **settings)
    engine = built(made, device)
    for inputs in feeds:
        assert_close(engine.run(inputs), oracle(made, inputs), tolerance)
    return engine


def giving(function):
    """An oracle from a function of the inputs that are not weights, which gives one array or a list of them."""

    def results(made, inputs):
        found = function(*inputs.values())
        arrays = [found] if isinstance(found, np.ndarray) else found
        return dict(zip((value.name for value in made.graph.output), arrays, strict=True))

    return results
