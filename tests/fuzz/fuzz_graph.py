"""A graph that grows one node at a time. An oracle evaluates each node as it is added, for each of a few runs.

So a node that is invalid in any run never enters the graph, and every tensor's right value is known.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 18
INFINITE_RUN = 2
"""The run whose inputs may hold infinities."""
MAX_ELEMENTS, MAX_RANK, MAX_MAGNITUDE = 60_000, 6, 60
# ONNX's reference is slow at these, or wrong.
BY_ONNXRUNTIME = {
    "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "If", "Loop", "Scan", "GatherElements", "Slice",
    "TopK", "GridSample", "InstanceNormalization",
}  # fmt: skip
# These round nothing, so that a comparison of their results has one right answer at any precision.
EXACT = {
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat",
    "Pad", "Gather", "GatherElements", "GatherND", "Neg", "Abs", "Relu", "Max", "Min", "Where", "ReduceMax",
    "ReduceMin", "MaxPool", "DepthToSpace", "Floor", "Trilu", "TopK", "Compress",
}  # fmt: skip


class Invalid(Exception):
    """The node does not suit its inputs in one of the runs."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: dict
    """By run."""
    exact: bool = True
    scale: float = 1
    """The largest magnitude on the way to it, which its rounding errors are proportional to."""
    known: bool = True
    """Whether its finite elements in `INFINITE_RUN` are the only right ones. Runtimes differ in what NaN leads to."""
    settled: bool = True
    """Whether that holds for its other elements too."""

    @property
    def dtype(self):
        return next(iter(self.arrays.values())).dtype

    @property
    def rank(self):
        return next(iter(self.arrays.values())).ndim

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def make_model(graph):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def reads(node):
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        names.update(*map(reads, graph.node))
    return names


def pruned(nodes, outputs):
    """The nodes that outputs need, and the names that those read."""
    needed, kept = {value.name for value in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed |= reads(node)
    return kept[::-1], needed


def _follow_infinities(node, sources, value):
    """Say how far the oracle's result in `INFINITE_RUN` binds."""
    value.known = value.settled = all(source.settled for source in sources)
    if any(
        source.dtype.kind == "f" and not np.isfinite(source.arrays.get(INFINITE_RUN, 0)).all() for source in sources
    ):
        is_cast = node.op_type == "Cast" and value.dtype.kind != "f"
        value.known &= not (is_cast or node.op_type in ("If", "Loop", "Scan"))
        # A factor that rounding takes across zero turns an infinity into the other one, or into NaN.
        is_rounded = node.op_type not in (*EXACT, "Add", "Sub") and sum(not source.exact for source in sources) > 0
        is_finite = value.dtype.kind != "f" or np.isfinite(value.arrays.get(INFINITE_RUN, 0)).all()
        value.settled = value.known and (is_finite or not is_rounded)
    if value.dtype.kind == "f" and np.isnan(value.arrays.get(INFINITE_RUN, 0)).any():
        value.settled = False


class Graph:
    """A dim is an int, or a dict that gives its size in each run."""

    def __init__(self, rng, runs, parent=None):
        self.rng, self.runs, self.parent = rng, runs, parent
        self.top = parent.top if parent else self
        self.nodes, self.inputs, self.weights = [], [], []
        self.known = dict(parent.known) if parent else {}
        self.pool = list(parent.pool) if parent else []
        """The results of whole steps, which later steps take."""
        self.inner = []
        """The results of single nodes, which a fusion may expect nobody else to want."""
        self.has_infinities = parent.has_infinities if parent else False
        self._numbers = parent._numbers if parent else itertools.count()
        self._noise = np.random.default_rng(rng.getrandbits(32))

    def chance(self, probability):
        return self.rng.random() < probability

    def value(self, arrays, prefix="t", **traits):
        made = Value(f"{prefix}{next(self._numbers)}", arrays, **traits)
        self.known[made.name] = made
        return made

    def shape(self, value):
        each = [{run: value.arrays[run].shape[axis] for run in self.runs} for axis in range(value.rank)]
        return [dim if len(set(dim.values())) > 1 else dim[self.runs[0]] for dim in each]

    def noise(self, shape):
        """Floats that every 16-bit type holds exactly."""
        return np.asarray(np.clip(np.rint(self._noise.standard_normal(shape) * 32), -127, 127) / 32, np.float32)

    def below(self, limit, shape, negative=False):
        return np.asarray(self._noise.integers(-limit * negative, max(limit, 1), shape))

    def input(self, dims, fill=None):
        """`fill(run, shape)` gives its elements."""
        arrays = {}
        for run in self.top.runs:
            like = run if run in self.runs else self.runs[0]
            shape = [dim if isinstance(dim, int) else dim[like] for dim in dims]
            if np.prod(shape) > MAX_ELEMENTS:
                raise Invalid
            arrays[run] = fill(like, shape) if fill else self.noise(shape)
        if not fill and self.has_infinities and arrays[INFINITE_RUN].size and self.chance(0.7):
            count = arrays[INFINITE_RUN].size  # Padding is often clamped to the first element or the last.
            where = self.rng.choice([0, count - 1, self.rng.randrange(count)])
            arrays[INFINITE_RUN].flat[where] = self.rng.choice([np.inf, -np.inf])
        made = self.value(arrays, "x")
        self.top.known[made.name] = made
        self.top.inputs.append(made)
        return made

    def constant(self, array, dtype=None):
        made = self.value(dict.fromkeys(self.top.runs, np.asarray(array, dtype)), "w")
        tensor = numpy_helper.from_array(made.arrays[self.runs[0]], made.name)
        if self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [made.name], value=tensor))
        else:
            self.top.known[made.name] = made
            self.top.weights.append(tensor)
        return made

    def ints(self, numbers):
        return self.constant(numbers, np.int64)

    def number(self, number):
        made = self.constant(number, np.float32)
        made.exact = float(number * 32).is_integer() and abs(number) < 4
        return made

    def operand(self, dims, gain=1):
        """A weight where the dims are fixed, mostly, and otherwise a new input. Weights are at times shared."""
        gain = np.float32(2 ** np.round(np.log2(gain)))
        if all(isinstance(dim, int) for dim in dims) and self.chance(0.85):
            alike = [self.top.known[w.name] for w in self.top.weights if (w.dims, w.data_type) == (dims, w.FLOAT)]
            if dims and alike and self.chance(0.4):
                return self.rng.choice(alike)
            return self.constant(self.noise(dims) * gain)
        return self.input(dims, lambda _, shape: np.asarray(self.noise(shape) * gain))

    def __call__(self, op, *inputs, outputs=1, any_magnitude=False, **attributes):
        names = [f"t{next(self._numbers)}" for _ in range(outputs)]
        node = helper.make_node(op, [value.name if value else "" for value in inputs], names, **attributes)
        known = self.top.known | self.known
        sources = [known[name] for name in sorted(reads(node)) if name in known]
        by_run = self._evaluate(node, sources)
        results = []
        for position, name in enumerate(names):
            arrays = {run: np.asarray(found[position]) for run, found in by_run.items()}
            value = Value(name, arrays, op in EXACT and all(source.exact for source in sources))
            if any(a.size > MAX_ELEMENTS or a.ndim > MAX_RANK or a.ndim != value.rank for a in arrays.values()):
                raise Invalid
            if value.dtype.kind != "f":
                value.exact = True
            elif not any_magnitude:
                bounded = (
                    a[np.isfinite(a)] if self.has_infinities and r == INFINITE_RUN else a for r, a in arrays.items()
                )
                peaks = [float(np.abs(array).max(initial=0)) for array in bounded]
                if not all(peak <= MAX_MAGNITUDE for peak in peaks):
                    raise Invalid
                value.scale = max(peaks)
            value.scale = max([1, value.scale, *(source.scale for source in sources)])
            if self.has_infinities:
                _follow_infinities(node, sources, value)
            results.append(value)
        self.nodes.append(node)
        self.inner += [] if any_magnitude else results
        self.known.update((value.name, value) for value in results)
        return results if outputs > 1 else results[0]

    def _evaluate(self, node, sources):
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = helper.make_graph([node], "one", [source.info() for source in sources], outputs)
        try:
            oracle = (session if node.op_type in BY_ONNXRUNTIME else ReferenceEvaluator)(make_model(graph))
            with np.errstate(all="ignore"):
                return {run: oracle.run(None, {s.name: s.arrays[run] for s in sources}) for run in self.runs}
        except Exception as error:
            raise Invalid from error

    def block(self, inputs, outputs):
        """This graph as a branch or a body."""
        outputs = [self("Identity", value) for value in outputs]
        nodes, _ = pruned(self.nodes, outputs)
        given = [value.info([None] * value.rank) for value in inputs]
        return helper.make_graph(nodes, f"block{next(self._numbers)}", given, [value.info() for value in outputs])

    def model(self, outputs):
        """A model with these outputs, and the inputs that it takes."""
        nodes, needed = pruned(self.nodes, outputs)
        inputs = [value for value in self.inputs if value.name in needed]
        given = [x.info([dim if isinstance(dim, int) and dim else None for dim in self.shape(x)]) for x in inputs]
        weights = [tensor for tensor in self.weights if tensor.name in needed]
        return make_model(helper.make_graph(nodes, "random", given, [y.info() for y in outputs], weights)), inputs
