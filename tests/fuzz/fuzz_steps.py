"""The steps that random graphs are made of. Each takes the graph and a float tensor, and gives another."""

import contextlib
import math
import random

import numpy as np
from fuzz_graph import Graph, Invalid, pruned, reads
from onnx import TensorProto

RUNS = (0, 1, 2, 3)
STEPS = {}
_END = 2**63 - 1


def step(weight):
    return lambda function: STEPS.setdefault(function, weight) and function


def need(condition):
    if not condition:
        raise Invalid


def each(dim):
    return [dim] if isinstance(dim, int) else list(dim.values())


def at(dim, run):
    return dim if isinstance(dim, int) else dim[run]


def any_axis(g, x):
    need(x.rank)
    return g.rng.randrange(-x.rank, x.rank)


def any_dim(g):
    return g.rng.choice(g.top.dims) if g.chance(0.5) else g.rng.choice([1, 2, 3, 4, 5, 8, 8, 16, 24])


def pick(g, fits=lambda value: True):
    """Mostly a recent one, so that chains form, and at times one from inside a step."""
    if g.chance(0.1) and (inner := [x for x in g.inner[-12:] if x.dtype == np.float32 and fits(x)]):
        return g.rng.choice(inner)
    found = [value for value in g.pool if fits(value)]
    need(found)
    return found[-1] if g.chance(0.6) else g.rng.choice(found)


def size_of(g, x, axis):
    """A dim as a vector of one integer, in one of the ways that exporters write it."""
    axis %= x.rank
    if isinstance(dim := g.shape(x)[axis], int) and g.chance(0.6):
        return g.ints([dim])
    if g.chance(0.5):
        return g("Shape", x, start=axis, end=axis + 1)
    return g("Unsqueeze", g("Gather", g("Shape", x), g.ints(axis)), g.ints([0]))


def sizes_of(g, x):
    return [size_of(g, x, axis) for axis in range(x.rank)]


def vector(g, parts):
    need(parts)
    return g("Concat", *(g.ints([part]) if isinstance(part, int) else part for part in parts), axis=0)


def small_integer(g, low, high):
    """Mostly a constant, and at times an input whose value differs from run to run."""
    if g.chance(0.85):
        return g.ints([g.rng.randint(low, high)])
    return g.input([1], lambda *_: np.array([g.rng.randint(low, high)]))


def partner(g, x):
    """A tensor that broadcasts against x."""
    dims = g.shape(x)

    def fits(other):
        pairs = zip(dims[::-1], g.shape(other)[::-1], strict=False)
        return all(at(a, run) == at(b, run) or 1 in (at(a, run), at(b, run)) for a, b in pairs for run in g.runs)

    if g.chance(0.55):
        return g.rng.choice([x, *filter(fits, g.pool)][-6:])
    dims = [1 if g.chance(0.3) else any_dim(g) if dim == 1 and g.chance(0.3) else dim for dim in dims]
    if dims and g.chance(0.15):  # A dim that is stretched in one run only.
        axis, odd = g.rng.randrange(len(dims)), g.rng.choice(g.runs)
        dims[axis] = {run: 1 if run == odd else at(dims[axis], run) for run in g.runs}
    return g.operand(dims[g.rng.randint(0, len(dims)) * g.chance(0.4) :])


def viewed(g, x):
    """At times, the same shape read backward, in steps, or from one repeated slice."""
    if not x.rank or g.chance(0.75):
        return x
    axis = g.rng.choice([0, any_axis(g, x)])
    match g.rng.choice(["reversed", "reversed", "strided", "broadcast"]):
        case "reversed":
            return g("Slice", x, g.ints([-1]), g.ints([-_END]), g.ints([axis]), g.ints([-1]))
        case "strided":
            twice = unary(g, g("Concat", x, g("Neg", x), axis=axis))
            return g("Slice", twice, g.ints([g.rng.randrange(2)]), g.ints([_END]), g.ints([axis]), g.ints([2]))
    return g("Expand", g("Slice", x, g.ints([0]), g.ints([1]), g.ints([axis])), g("Shape", x))


def exact(g, x):
    return x if x.exact else g.input(g.shape(x))


@step(8)
def unary(g, x):
    op = g.rng.choice(["Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "LeakyRelu", "HardSwish", "Softplus", "Exp"])
    return g(op, g("Tanh", x) if op == "Exp" else x)


@step(12)
def binary(g, x):
    op, other = g.rng.choice(["Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div", "Sum"]), partner(g, x)
    if op == "Div":
        return g(op, x, g("Add", g("Abs", other), g.number(1)))
    return g(op, *g.rng.sample([x, other], 2), *([partner(g, x)] if op in ("Sum", "Max") and g.chance(0.5) else []))


@step(3)
def select(g, x):
    left, right = exact(g, partner(g, x)), exact(g, partner(g, x))
    test = g(g.rng.choice(["Less", "GreaterOrEqual", "Equal"]), left, right)
    if g.chance(0.3):
        test = g(g.rng.choice(["And", "Or", "Xor"]), g("Not", test), g("Greater", left, g.number(0.25)))
    return g("Mul", x, g("Cast", test, to=TensorProto.FLOAT)) if g.chance(0.3) else g("Where", test, x, partner(g, x))


@step(2)
def find_maximum(g, x):
    """Whichever element it is after rounding, one of them equals the maximum."""
    axes, half = g.ints([any_axis(g, x)]), g("Cast", x, to=TensorProto.FLOAT16)
    values = g("Mul", half, g("Abs", half)) if g.chance(0.5) else x
    peak = g("ReduceMax", values, axes)
    found = g("ReduceMax", g("Cast", g("Equal", values, peak), to=TensorProto.FLOAT), axes)
    del g.inner[-7:]  # Ties and float16 leave no one right value for these.
    if values is x and g.chance(0.6):
        g.pool.append(linear(g, peak, any_dim(g)))
    return g("Mul", x, found)


@step(2)
def integers(g, x):
    kind = g.rng.choice([TensorProto.INT32, TensorProto.INT64])
    if g.chance(0.5):
        whole = g("Cast", exact(g, x), to=kind)
    else:
        axis = any_axis(g, x)
        count = g("Range", g.ints(0), g("Squeeze", size_of(g, x, axis)), g.ints(1))
        after = list(range(1, x.rank - axis % x.rank))
        whole = g("Cast", g("Unsqueeze", count, g.ints(after)) if after else count, to=kind)
    for _ in range(g.rng.randint(1, 3)):
        op = g.rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        whole = g(op, whole, g.constant(g.rng.choice([-3, -2, 2, 3, 5]), whole.dtype))
    return g("Add", x, g("Cast", whole, to=TensorProto.FLOAT))


@step(7)
def transpose(g, x):
    need(x.rank > 1)
    return g("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank))


@step(9)
def reshape(g, x):
    dims, parts, axis = g.shape(x), sizes_of(g, x), any_axis(g, x) % x.rank
    match g.rng.choice(["merge", "merge", "split", "split", "swap", "flatten"]):
        case "merge":
            need(axis + 1 < x.rank)
            parts[axis : axis + 2] = [g("Mul", *parts[axis : axis + 2])]
        case "split":
            factor = g.rng.choice([k for k in (2, 3, 4, 8) if not any(n % k for n in each(dims[axis]))] or [1])
            parts[axis : axis + 1] = g.rng.sample([factor, g("Div", parts[axis], g.ints([factor]))], 2)
        case "swap":
            g.rng.shuffle(parts)
        case _:
            return g("Flatten", x, axis=axis)
    if any(0 in each(dim) for dim in dims):
        return g("Reshape", x, vector(g, parts), allowzero=1)
    if g.chance(0.5):
        parts[g.rng.randrange(len(parts))] = -1
    return g("Reshape", x, vector(g, parts))


def squeezed(g, x, axis):
    """At times as PyTorch exports it for a dynamic dim, which leaves the axis unless its size is 1."""
    if g.chance(0.5):
        return g("Squeeze", x, g.ints([axis]))
    yes, no = Graph(g.rng, g.runs, g), Graph(g.rng, g.runs, g)
    blocks = {"then_branch": yes.block([], [yes("Squeeze", x, yes.ints([axis]))]), "else_branch": no.block([], [x])}
    return g("If", g("Equal", g("Shape", x, start=axis, end=axis + 1), g.ints([1])), **blocks)


@step(3)
def change_rank(g, x):
    ones = [axis for axis, dim in enumerate(g.shape(x)) if dim == 1]
    if ones and g.chance(0.6):
        return squeezed(g, x, g.rng.choice(ones))
    return g("Unsqueeze", x, g.ints([g.rng.randint(-x.rank - 1, x.rank)]))


@step(3)
def repeat(g, x):
    if g.chance(0.4):
        return g("Tile", x, vector(g, [small_integer(g, 1, 3) if g.chance(0.4) else 1 for _ in range(x.rank)]))
    other = partner(g, x)
    need(other.rank)
    return g("Expand", x, vector(g, [small_integer(g, 1, 3)] * g.chance(0.3) + sizes_of(g, other)))


@step(7)
def slice_(g, x):
    need(x.rank)
    axes = g.rng.sample(range(x.rank), g.rng.randint(1, min(x.rank, 2)))
    steps = [g.rng.choice([1, 1, 1, 2, 3, -1, -2]) for _ in axes]

    def bound(axis, usual):
        if g.chance(0.2):
            return g(g.rng.choice(["Div", "Sub"]), size_of(g, x, axis), g.ints([2]))
        return small_integer(g, -4, 4) if g.chance(0.2) else g.rng.choice(usual)

    starts = [bound(axis, [0, 0, 1] if by > 0 else [-1, _END]) for axis, by in zip(axes, steps, strict=True)]
    ends = [bound(axis, [_END, _END, -1, 8] if by > 0 else [-_END, 0]) for axis, by in zip(axes, steps, strict=True)]
    return g("Slice", x, vector(g, starts), vector(g, ends), g.ints(axes), g.ints(steps))


@step(3)
def split(g, x):
    axis = any_axis(g, x)
    whole = size_of(g, x, axis)
    first = g("Div", whole, g.ints([g.rng.choice([2, 3])]))
    parts = g("Split", x, vector(g, [first, g("Sub", whole, first)]), axis=axis, outputs=2)
    g.pool.append(parts.pop(g.rng.randrange(2)))
    return parts[0]


@step(7)
def concat(g, x):
    axis, dims = any_axis(g, x) % x.rank, g.shape(x)

    def fits(other):
        return other.rank == x.rank and all(a == axis or dim == dims[a] for a, dim in enumerate(g.shape(other)))

    pieces = [x]
    for _ in range(g.rng.randint(1, 3)):
        fresh = g.chance(0.3)
        other = g.operand([*dims[:axis], any_dim(g), *dims[axis + 1 :]]) if fresh else pick(g, fits)
        pieces.append(unary(g, other) if g.chance(0.3) else other)
    return g("Concat", *g.rng.sample(pieces, len(pieces)), axis=axis)


@step(2)
def roll(g, x):
    axes, shift = g.ints([any_axis(g, x)]), g.ints([g.rng.choice([-3, -1, 1, 2])])
    tail, head = g("Slice", x, shift, g.ints([_END]), axes), g("Slice", x, g.ints([0]), shift, axes)
    return g("Concat", tail, head, axis=int(axes.arrays[g.runs[0]][0]))


@step(3)
def pad(g, x):
    mode, least = g.rng.choice(["constant", "constant", "edge", "reflect"]), [min(each(dim)) for dim in g.shape(x)]
    most = [3 if mode == "constant" or (mode == "edge" and n) else min(max(n - 1, 0), 3) for n in least]
    pads = vector(g, [small_integer(g, 0, limit) if g.chance(0.4) else 0 for limit in most * 2])
    return g("Pad", x, pads, *([g.number(0.5)] if mode == "constant" and g.chance(0.5) else []), mode=mode)


def indices_into(g, dim, dims):
    need(all(at(dim, run) or not all(at(n, run) for n in dims) for run in g.runs))
    if all(isinstance(n, int) for n in dims) and g.chance(0.4):
        return g.ints(g.below(min(each(dim)), dims, negative=True))
    return g.input(dims, lambda run, shape: g.below(at(dim, run), shape, negative=True))


@step(4)
def gather(g, x):
    dims = g.shape(x)
    axis = g.rng.choice([axis for axis, dim in enumerate(dims) if 0 in each(dim)] or [any_axis(g, x)])
    along = dims[axis]
    match g.rng.choice(["Gather", "Gather", "GatherElements", "ArgMax", "ScatterElements"]):
        case "Gather":
            counts = [any_dim(g) for _ in range(g.rng.randint(0, 2))] if min(each(along)) else [along]
            picked = g("Gather", x, indices_into(g, along, counts), axis=axis)
            if counts and g.chance(0.3 if min(each(along)) else 0.8):  # As detections are padded to a fixed number.
                return g("Pad", picked, g.ints([0, 2]), None, g.ints([axis % x.rank]))
            return picked
        case "ArgMax":
            return g("GatherElements", x, g("ArgMax", exact(g, x), axis=axis), axis=axis)
        case "GatherElements":
            dims[axis] = any_dim(g)
            return g("GatherElements", x, indices_into(g, along, dims), axis=axis)
    need(x.rank <= 3)
    return g("ScatterElements", x, indices_into(g, along, dims), unary(g, x), axis=axis, reduction="add")


@step(3)
def found_at_run_time(g, x):
    """Results whose sizes, or whose order, the data decides."""
    axis, dims = any_axis(g, x), g.shape(x)
    match g.rng.choice(["Compress", "NonZero", "TopK", "ScatterND"]):
        case "Compress":
            return g("Compress", x, g.input([dims[axis]], lambda _, shape: g.noise(shape) > -0.5), axis=axis)
        case "TopK":
            k = small_integer(g, 1, max(min(*each(dims[axis]), 4), 1))
            return g("GatherElements", x, g("TopK", exact(g, x), k, axis=axis, outputs=2)[1], axis=axis)
        case op:
            marked = g.input(dims[: g.rng.randint(1, x.rank)], lambda _, shape: g.noise(shape) > 0)
            where = g("Transpose", g("NonZero", marked))
            picked = g("GatherND", x, where)
            return picked if op == "NonZero" else g("ScatterND", x, where, unary(g, picked))


@step(2)
def rearrange(g, x):
    need(x.rank > 1)
    letters = "abcdef"[: x.rank]
    match g.rng.choice(["Trilu", "Einsum", "Einsum", "SpaceToDepth"]):
        case "Trilu":
            return g("Trilu", x, g("Squeeze", small_integer(g, -2, 2)), upper=g.rng.randrange(2))
        case "SpaceToDepth":
            # onnxruntime lets odd sizes through in an empty tensor.
            need(all(size % 2 == 0 for dim in g.shape(x)[2:] for size in each(dim)))
            y = unary(g, g("SpaceToDepth", x, blocksize=2))
            return g("DepthToSpace", y, blocksize=2, mode=g.rng.choice(["DCR", "CRD"])) if g.chance(0.5) else y
    axes = g.rng.sample(range(x.rank), g.rng.randint(1, x.rank))
    other = g.operand([*(g.shape(x)[axis] for axis in axes), any_dim(g)], 0.25)
    kept = "".join(g.rng.sample(letters + "z", g.rng.randint(1, x.rank)))
    return g("Einsum", x, other, equation=f"{letters},{''.join(letters[axis] for axis in axes)}z->{kept}")


@step(8)
def reduce(g, x):
    need(x.rank)
    op = g.rng.choice(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
    axes, keep = g.rng.sample(range(x.rank), g.rng.randint(1, min(x.rank, 3))), g.chance(0.6)
    result = g(op, x, g.ints(axes), keepdims=int(keep))
    return g(g.rng.choice(["Sub", "Mul"]), x, result) if keep and g.chance(0.6) else result


@step(5)
def normalize(g, x):
    axis = any_axis(g, x) if g.chance(0.5) else -1
    need(x.rank)
    match g.rng.choice(["Softmax", "Softmax", "LogSoftmax", "CumSum", "LayerNormalization", "spelled out"]):
        case "CumSum":
            return g("CumSum", x, g.ints(axis), reverse=g.rng.randrange(2), exclusive=g.rng.randrange(2))
        case "LayerNormalization":
            dims = g.shape(x)[axis:]
            return g("LayerNormalization", x, g.operand(dims), g.operand(dims), axis=axis, epsilon=0.1)
        case "spelled out":
            centered = g("Sub", x, g("ReduceMean", x, g.ints([axis])))
            variance = g("ReduceMean", g("Pow", centered, g.number(2)), g.ints([axis]))
            return g("Div", centered, g("Sqrt", g("Add", variance, g.number(0.1))))
        case op:
            return g(op, x, axis=axis)


def linear(g, x, width):
    k = g.shape(x)[-1]
    gain = max(*each(k), 1) ** -0.5
    if x.rank == 2 and g.chance(0.4):
        return g("Gemm", x, g.operand([width, k], gain), g.operand([width]), transB=1, beta=0.5)
    y = g("MatMul", x, viewed(g, g.operand([k, width], gain)))
    return g("Add", *g.rng.sample([y, g.operand([width])], 2)) if g.chance(0.7) else y


@step(9)
def matmul(g, x):
    need(x.rank)
    x, dims = viewed(g, x), g.shape(x)
    match g.rng.choice(["linear", "linear", "shared input", "gated", "batched", "left", "itself"]):
        case "gated":
            width = g.rng.choice([4, 8, 16, 32])
            if g.chance(0.5):
                gate, value = linear(g, x, width), linear(g, x, width)
            else:
                gate, value = g("Split", linear(g, x, 2 * width), axis=-1, num_outputs=2, outputs=2)
            return g("Mul", g("Mul", gate, g("Sigmoid", gate)) if g.chance(0.5) else unary(g, gate), value)
        case "linear":
            return linear(g, x, any_dim(g))
        case "shared input":
            results = [linear(g, x, g.rng.choice([8, 8, 16])) for _ in range(g.rng.randint(2, 3))]
            g.pool += results[1:]
            return g("Concat", *results, axis=-1) if g.chance(0.3) else results[0]
        case "batched":
            batch = [1 if g.chance(0.3) else dim for dim in dims[:-2]]
            other = g.operand([*batch, dims[-1], any_dim(g)] if g.chance(0.8) else dims[-1:], 0.25)
            return g("MatMul", x, viewed(g, other))
        case "left":
            return g("MatMul", g.operand([any_dim(g), dims[-2:][0]][g.chance(0.2) :], 0.25), x)
    need(x.rank > 1)
    other = pick(g, lambda value: value.rank > 1 and g.shape(value)[-1] == dims[-1])
    return g("MatMul", g("Mul", x, g.number(0.125)), swapped(g, viewed(g, other)))


@step(3)
def feed_forward(g, x):
    """A norm whose rows suit the tensor cores, and the GEMMs and residual sum that read it."""
    need(x.rank)
    width, last = g.rng.choice([16, 32]), g.ints([-1])
    x = linear(g, x, width)
    if g.chance(0.6):
        normed = g("LayerNormalization", x, g.operand([width]), g.operand([width]), epsilon=0.1)
    else:
        square = g("Add", g("ReduceMean", g("Mul", x, x), last), g.number(0.1))
        normed = g("Mul", g("Div", x, g("Sqrt", square)), g.operand([width]))
    y = matmul(g, normed)
    need(y.rank)
    return g("Add", linear(g, y, width), g.rng.choice([x, normed])) if g.chance(0.6) else y


def swapped(g, x):
    return g("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def masked(g, scores):
    *batch, queries, keys = g.shape(scores)
    lowest = g.constant(g.rng.choice([-np.inf, -3.4e38, -10000]), np.float32)
    kind = g.rng.choice(["none", "bias", "padding", "padding", "causal", "stored"])
    if kind in ("none", "bias"):
        return scores if kind == "none" else g("Add", scores, partner(g, scores))
    if kind == "causal":
        row, column = (g("Range", g.ints(0), g("Squeeze", size_of(g, scores, a)), g.ints(1)) for a in (-2, -1))
        allowed = g("GreaterOrEqual", g("Unsqueeze", row, g.ints([1])), column)
    elif kind == "stored":
        need(isinstance(keys, int))
        allowed = g.constant((np.arange(keys) <= g.rng.choice([1, keys]))[None])
    else:
        dims = [dim if axis == 0 else 1 for axis, dim in enumerate(batch)] + [queries if g.chance(0.2) else 1, keys]
        allowed = g.input(dims, lambda _, shape: (g.noise(shape) > -0.5) | (np.arange(shape[-1]) == 0))
    if g.chance(0.5):
        return g("Where", allowed, scores, lowest, any_magnitude=True)
    return g("Add", scores, g("Where", allowed, g.number(0), lowest, any_magnitude=True), any_magnitude=True)


@step(5)
def attention(g, x):
    need(2 <= x.rank <= 4)
    heads, width = g.rng.choice([0, 1, 2, 3]), g.rng.choice([4, 8, 16, 5, 32])
    dims = g.shape(x)
    source = x if g.chance(0.6) else g.input([*dims[:-2], any_dim(g), any_dim(g)])
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank]

    def projected(t, heads):
        y = linear(g, t, max(heads, 1) * width)
        if not heads:
            return y
        return g("Transpose", g("Reshape", y, vector(g, [*sizes_of(g, t)[:-1], heads, width]), allowzero=1), perm=order)

    shared = min(heads, 1) if g.chance(0.2) else heads
    q, k, v = (viewed(g, projected(*given)) for given in ((x, heads), (source, shared), (source, shared)))
    if early := g.chance(0.4):
        q, k = g("Mul", q, g.number(width**-0.25)), g("Div", k, g.number(width**0.25))
    scores = g("MatMul", q, swapped(g, k))
    scores = scores if early else g("Div", scores, g.number(math.sqrt(width)))
    weights = g("Softmax", masked(g, scores), axis=-1 if g.chance(0.95) else -2)
    if g.chance(0.3):
        weights = g("Where", g("IsNaN", weights), g.number(0), weights)
    if g.chance(0.1):
        g.pool.append(weights)
    y = g("MatMul", weights, v)
    if not heads or g.chance(0.2):
        return y
    return g("Reshape", g("Transpose", y, perm=order), vector(g, [*sizes_of(g, x)[:-1], heads * width]), allowzero=1)


def window(g, x, largest=3):
    """Attributes of a window that fits x in every run."""
    need(3 <= x.rank <= 5)
    least = [min(each(dim)) for dim in g.shape(x)[2:]]
    need(min(least))
    taps = [g.rng.randint(1, largest) for _ in least] if g.chance(0.7) else [1] * len(least)
    gaps = [2 if g.chance(0.15) and n > 2 * k else 1 for n, k in zip(least, taps, strict=True)]
    strides = [g.rng.choice([1, 1, 1, 2, 2, 3]) for _ in least]
    before = [g.rng.randrange(k) for k in taps]
    after = [max(g.rng.randrange(k), k - n - b) for k, n, b in zip(taps, least, before, strict=True)]
    if set(gaps) == {1} and all(s <= k for s, k in zip(strides, taps, strict=True)) and g.chance(0.2):
        return {"kernel_shape": taps, "strides": strides, "auto_pad": g.rng.choice(["SAME_UPPER", "SAME_LOWER"])}
    return {"kernel_shape": taps, "strides": strides, "dilations": gaps, "pads": before + after}


def convolved(g, x, geometry, op="Conv"):
    channels, taps = g.shape(x)[1], geometry["kernel_shape"]
    need(isinstance(channels, int) and channels)
    groups = g.rng.choice([k for k in (1, 1, 1, 1, 2, channels) if channels % k == 0])
    filters = groups * g.rng.choice([1, 2, 3, 8, 8, 16] if groups < 3 else [1, 1, 2])
    dims = [filters, channels // groups] if op == "Conv" else [channels, filters // groups]
    weights = g.operand([*dims, *taps], (channels // groups * math.prod(taps)) ** -0.5)
    return g(
        op,
        viewed(g, x),
        viewed(g, weights),
        *([g.operand([filters])] if g.chance(0.6) else []),
        group=groups,
        **geometry,
    )


@step(14)
def convolution(g, x):
    geometry = window(g, x, 5 if g.chance(0.2) else 3)
    if g.chance(0.2) and "pads" in geometry:
        return convolved(g, x, geometry, "ConvTranspose")
    y = convolved(g, x, geometry)
    if g.chance(0.25):
        y = g("Concat", unary(g, y), convolved(g, x, geometry), axis=1)
        return convolved(g, y, window(g, y))
    if g.chance(0.2):
        scale, bias, mean, spread = (g.operand(g.shape(y)[1:2]) for _ in range(4))
        return g("BatchNormalization", y, scale, bias, mean, g("Abs", spread), epsilon=0.5)
    return y


@step(4)
def resample(g, x):
    geometry = window(g, x)
    match g.rng.choice(["MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Resize", "GridSample"]):
        case "GridSample":
            need(x.rank == 4)
            x = g.input(g.shape(x)) if g.has_infinities else x
            grid = g.operand([g.shape(x)[0], any_dim(g), any_dim(g), 2])
            padding = g.rng.choice(["zeros", "zeros", "border"])
            return g("GridSample", x, grid, padding_mode=padding, align_corners=g.rng.randrange(2))
        case "MaxPool":
            return g("MaxPool", x, **geometry)
        case "AveragePool":
            geometry.pop("dilations", None)
            return g("AveragePool", x, count_include_pad=g.rng.randrange(2), **geometry)
        case "GlobalAveragePool":
            need(min(min(each(dim)) for dim in g.shape(x)))
            return g("Mul", x, g("GlobalAveragePool", x))
    scales = g.constant([1, 1, *(g.rng.choice([1, 2, 2, 4]) for _ in range(x.rank - 2))], np.float32)
    if g.chance(0.5):
        return g("Resize", x, None, scales, mode="linear")
    y = g("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if g.chance(0.3):
        return convolved(
            g, y, {"kernel_shape": [3] * (x.rank - 2), "strides": [1] * (x.rank - 2), "pads": [1, 1] * (x.rank - 2)}
        )
    return convolved(g, y, window(g, y)) if g.chance(0.3) else y


def condition(g, x):
    if g.chance(0.6) and (ones := [dim for dim in g.shape(x) if not isinstance(dim, int) and 1 in each(dim)]):
        return g.input([], lambda run, _: np.array(ones[0][run] == 1))  # Its branch need suit no other size.
    match g.rng.choice(["input", "size", "data"]):
        case "input":
            return g.input([], lambda run, _: np.array(run % 2 == 0))
        case "size":
            return g("Greater", g("Squeeze", size_of(g, x, any_axis(g, x))), g.ints(g.rng.randint(1, 6)))
    return g("Greater", g("ReduceMax", g.input([2]), keepdims=0), g.number(0.5))


@step(3)
def branch(g, x):
    need(g.parent is None or g.parent.parent is None)
    test, blocks, count = condition(g, x), [], g.rng.randint(1, 2)
    for taken in (True, False):
        inner = Graph(g.rng, [run for run in g.runs if test.arrays[run] == taken] or g.runs, g)
        if ones := [axis for axis, dim in enumerate(inner.shape(x)) if dim == 1 != g.shape(x)[axis]]:
            inner.pool.append(inner("Unsqueeze", transpose(inner, squeezed(inner, x, ones[0])), inner.ints(ones[:1])))
        grow(inner, g.rng.randint(0, 3))
        blocks.append(inner.block([], [pick(inner, lambda value: value.rank == x.rank) for _ in range(count)]))
    results = g("If", test, then_branch=blocks[0], else_branch=blocks[1], outputs=count)
    g.pool += results[1:] if count > 1 else []
    return results[0] if count > 1 else results


@step(3)
def loop(g, x):
    need(g.parent is None or g.parent.parent is None)
    inner, stacks, grows = Graph(g.rng, g.runs, g), g.chance(0.4), x.rank and g.chance(0.3)
    trip, going = (inner.value(dict.fromkeys(g.runs, np.array(first))) for first in (0, True))
    carried = inner.value(x.arrays, exact=False, scale=x.scale)
    count = inner("Mul", inner("Cast", trip, to=TensorProto.FLOAT), inner.number(0.25))
    inner.pool.append(inner("Add", x if grows else carried, count))
    grow(inner, g.rng.randint(0, 3))
    following = pick(inner, lambda value: inner.shape(value) == g.shape(x))
    if grows:
        following = inner("Concat", carried, following, axis=any_axis(g, x))
    elif g.chance(0.7):
        following = inner("Tanh", following)
    again = inner("Less", trip, inner.ints(2)) if g.chance(0.4) else going
    body = inner.block([trip, going, carried], [again, following, *([pick(inner)] if stacks else [])])
    trips = g("Squeeze", small_integer(g, int(stacks), 3))
    results = g("Loop", trips, g.constant(True), x, body=body, outputs=1 + stacks)
    g.pool += results[1:] if stacks else []
    return results[0] if stacks else results


@step(1)
def scan(g, x):
    need(x.rank and g.parent is None and 1 <= min(each(g.shape(x)[0])) <= max(each(g.shape(x)[0])) <= 12)
    inner, first = Graph(g.rng, g.runs, g), g.operand(g.shape(x)[1:])
    carried, row = (inner.value({run: x.arrays[run][0] for run in g.runs}, exact=False, scale=x.scale) for _ in "ab")
    inner.pool.append(inner("Add", inner("Mul", carried, inner.number(0.5)), row))
    grow(inner, g.rng.randint(0, 2))
    following = inner("Tanh", pick(inner, lambda value: inner.shape(value) == g.shape(first)))
    body, backward = inner.block([carried, row], [following, pick(inner)]), [g.rng.randrange(2)]
    last, rows = g("Scan", first, x, body=body, num_scan_inputs=1, scan_input_directions=backward, outputs=2)
    g.pool.append(last)
    return rows


def grow(g, count):
    """Add steps. What a refused step leaves behind is never read, and is pruned."""
    wanted = len(g.pool) + count
    for _ in range(20 * count):
        if len(g.pool) >= wanted:
            break
        (chosen,) = g.rng.choices(list(STEPS), list(STEPS.values()))
        with contextlib.suppress(Invalid):
            result = chosen(g, pick(g))
            need(any(result.arrays[run].size for run in g.runs) or g.chance(0.2))
            g.pool.append(result)


def random_graph(seed):
    """A graph and its outputs."""
    rng = random.Random(seed)
    g = Graph(rng, RUNS)
    g.dims = []
    for _ in range(3):
        multiple, most = rng.choice([1, 1, 1, 2, 4]), rng.choice([3, 6, 9, 12, 12, 40])
        g.dims.append({run: multiple * rng.randint(1 if run else 2, max(most // multiple, 3)) for run in RUNS})
    if g.chance(0.3):
        rng.choice(g.dims)[RUNS[-1]] = 0
    if g.chance(0.3):
        rng.choice(g.dims)[RUNS[1]] = 1
    g.has_infinities = g.chance(0.3)
    while not g.pool:
        dims = [any_dim(g) for _ in range(rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
        if len(dims) > 2 and g.chance(0.6):
            dims[1] = rng.choice([1, 3, 3, 4, 8, 12, 16])
        with contextlib.suppress(Invalid):
            need(math.prod(max(each(dim)) for dim in dims) < 12_000)
            g.pool.append(g.input(dims))
    grow(g, rng.randint(2, 10))
    read = set().union(*map(reads, pruned(g.nodes, g.pool)[0]))
    outputs = [value for value in g.pool[1:] if value.name not in read or g.chance(0.08)]
    share = rng.choice([0, 0, 0.05, 0.3])
    inner = [
        value for value in g.inner if value.name in read and g.chance(share if value.dtype.kind == "f" else share / 5)
    ]
    return g, list(dict.fromkeys(outputs + inner))
