"""Narrow models that are spelled node for node as PyTorch exports the real ones, with seeded weights."""

import numpy as np
from demo import Graph, convolution
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, QUERIES, VOCABULARY = 32, 2, 5, 50
HEAD = WIDTH // HEADS
BOOL, INT64, FLOAT = TensorProto.BOOL, TensorProto.INT64, TensorProto.FLOAT
SWAP = [0, 2, 1, 3]


def finished(g, inputs, outputs):
    given = [helper.make_tensor_value_info(name, *form) for name, form in inputs.items()]
    made = [helper.make_tensor_value_info(g.Identity(x, result=name), FLOAT, None) for name, x in outputs.items()]
    graph = helper.make_graph(g.nodes, "exported", given, made, g.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def dim(g, x, axis):
    return g.Gather(g.Shape(x), axis, axis=0)


def listed(g, *dims):
    return g.Concat(*(g.Unsqueeze(n, [0]) if isinstance(n, str) else [n] for n in dims), axis=0)


def filled(g, shape, value):
    return g.ConstantOfShape(shape, value=numpy_helper.from_array(np.array([value])))


def linear(g, x, before=WIDTH, after=WIDTH):
    return g.Add(g.rng.normal(0, 0.1, after), g.MatMul(x, g.rng.normal(0, before**-0.5, (before, after))))


def norm(g, x):
    return g.LayerNormalization(x, g.rng.normal(1, 0.1, WIDTH), g.rng.normal(0, 0.1, WIDTH), axis=-1, epsilon=1e-5)


def gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def feed_forward(g, x, activation):
    return linear(g, activation(linear(g, x, after=2 * WIDTH)), before=2 * WIDTH)


def square_mask(g, padding, queries):
    """[batch, 1, query, key], gathered from the flattened [batch, key] mask."""
    padding = g.Cast(padding, to=BOOL)
    batch, rows, keys = dim(g, queries, 0), dim(g, queries, 1), dim(g, padding, 1)

    def along(extent, *axes):
        x = g.Range(0, g.Cast(extent, to=INT64), 1)
        for axis in axes:
            x = g.Unsqueeze(x, [axis])
        return x

    always = g.And(filled(g, np.zeros(0, int), True), g.Cast(g.GreaterOrEqual(along(rows, 0, 1, 3), 0), to=BOOL))
    index = g.Add(along(keys, 0, 1, 2), g.Mul(along(batch, 1, 2, 3), g.Gather(g.Shape(padding), [1], axis=0)))
    gathered = g.Reshape(g.Gather(g.Flatten(padding, axis=2), index, axis=0), [-1])
    kept = g.And(always, g.Cast(g.Reshape(gathered, g.Concat(g.Shape(index), axis=0)), to=BOOL))
    shape = g.Reshape(listed(g, batch, -1, rows, keys), [-1])
    ones = filled(g, g.Shape(shape), np.int64(1))
    return g.Expand(kept, g.Where(g.Equal(shape, g.Mul(ones, -1)), ones, shape))


def sdpa(g, queries, keys, values, mask):
    """BERT's and DETR's: both operands scaled, -inf for masked keys, and the NaNs of empty rows zeroed."""
    batch, rows = dim(g, queries, 0), dim(g, queries, 1)
    q, k, v = (g.Reshape(linear(g, x), listed(g, batch, dim(g, x, 1), -1, HEAD)) for x in (queries, keys, values))
    q, k, v = g.Transpose(q, perm=SWAP), g.Transpose(k, perm=[0, 2, 3, 1]), g.Transpose(v, perm=SWAP)
    scores = g.MatMul(g.Mul(q, HEAD**-0.25), g.Mul(k, HEAD**-0.25))
    if mask is None:
        weights = g.Softmax(scores, axis=-1)
    else:
        weights = g.Softmax(g.Add(scores, g.Where(mask, [0.0], [-np.inf])), axis=-1)
        weights = g.Where(g.IsNaN(weights), [0.0], weights)
    mixed = g.MatMul(weights, v)
    mixed = g.Reshape(mixed, listed(g, dim(g, mixed, 0), -1, dim(g, q, 2), dim(g, v, 3)))
    return linear(g, g.Reshape(g.Transpose(mixed, perm=SWAP), listed(g, batch, rows, -1)))


def folded_heads(g, queries, keys, values, bias):
    """Table Transformer's: heads folded into the batch, and unfolded again around the mask's Add."""
    batch, rows, width = (dim(g, queries, axis) for axis in range(3))
    merged = g.Mul(batch, HEADS)

    def split(x, length):
        heads = g.Transpose(g.Reshape(x, listed(g, batch, length, HEADS, HEAD)), perm=SWAP)
        return g.Reshape(heads, listed(g, merged, -1, HEAD))

    q = split(g.Mul(linear(g, queries), HEAD**-0.5), rows)
    k, v = split(linear(g, keys), -1), split(linear(g, values), -1)
    scores, length = g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), dim(g, k, 1)
    if bias is not None:
        scores = g.Add(g.Reshape(scores, listed(g, batch, HEADS, rows, length)), bias)
        scores = g.Reshape(scores, listed(g, merged, rows, length))
    mixed = g.Reshape(g.MatMul(g.Softmax(scores, axis=-1), v), listed(g, batch, HEADS, rows, HEAD))
    return linear(g, g.Reshape(g.Transpose(mixed, perm=SWAP), listed(g, batch, rows, width)))


def bert(layers=12):
    g = Graph()
    positions = g.Slice(np.arange(512)[None], [0], g.Unsqueeze(dim(g, "input_ids", 1), [0]), [1], [1])
    words, types, places = (g.rng.normal(0, 1, (count, WIDTH)) for count in (VOCABULARY, 2, 512))
    x = g.Add(g.Add(g.Gather(words, "input_ids"), g.Gather(types, "token_type_ids")), g.Gather(places, positions))
    x = norm(g, x)
    mask = square_mask(g, "attention_mask", x)
    for layer in range(layers):
        g.scope = f"layer.{layer}"
        x = norm(g, g.Add(sdpa(g, x, x, x, mask), x))
        x = norm(g, g.Add(feed_forward(g, x, lambda x: gelu(g, x)), x))
    pooled = g.Gemm(g.Gather(x, 0, axis=1), g.rng.normal(0, 0.2, (WIDTH, WIDTH)), np.zeros(WIDTH), transB=1)
    inputs = {name: (INT64, ["batch", "sequence"]) for name in ("input_ids", "attention_mask", "token_type_ids")}
    return finished(g, inputs, {"hidden": x, "pooled": g.Tanh(pooled)})


def _tokens(g, x):
    flat = g.Reshape(x, g.Concat(g.Slice(g.Shape(x), [0], [2], [0]), [-1], axis=0))
    return g.Transpose(flat, perm=[0, 2, 1])


def _sine_positions(g, mask):
    parts, count = [], WIDTH // 2
    for axis in (1, 2):
        sums = g.CumSum(g.Cast(mask, to=FLOAT), axis)
        scaled = g.Mul(g.Div(sums, g.Add(g.Slice(sums, [-1], [2**63 - 1], [axis], [1]), 1e-6)), 2 * np.pi)
        angles = g.Div(g.Unsqueeze(scaled, [3]), 10000 ** (2 * (np.arange(count) // 2) / count))
        waves = (wave(g.Slice(angles, [first], [2**63 - 1], [3], [2])) for first, wave in enumerate((g.Sin, g.Cos)))
        pairs = g.Concat(*(g.Unsqueeze(x, [4]) for x in waves), axis=4)
        parts.append(g.Reshape(pairs, g.Concat(g.Slice(g.Shape(pairs), [0], [3], [0]), [-1], axis=0)))
    return _tokens(g, g.Transpose(g.Concat(*parts, axis=3), perm=[0, 3, 1, 2]))


def _embedded(g, pixels, pixel_mask):
    """A backbone of stride 4, the mask resized to its features, and the learned queries tiled over the batch."""
    features = g.Relu(convolution(g, g.Relu(convolution(g, pixels, 3, 8, 3, 2)), 8, 16, 3, 2))
    wide = g.Cast(g.Unsqueeze(pixel_mask, [0]), to=FLOAT)
    space = g.Cast(listed(g, dim(g, features, 2), dim(g, features, 3)), to=INT64)
    size = g.Concat(g.Slice(g.Shape(wide), [0], [2], [0]), space, axis=0)
    resized = g.Resize(wide, "", "", size, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    mask = g.Gather(g.Cast(resized, to=BOOL), 0, axis=0)
    repeats = listed(g, dim(g, pixels, 0), 1, 1)
    learned = g.Expand(g.rng.normal(0, 1, (1, QUERIES, WIDTH)), filled(g, g.Shape(repeats), np.int64(1)))
    tokens = _tokens(g, convolution(g, features, 16, WIDTH, 1))
    return tokens, _sine_positions(g, mask), g.Flatten(mask, axis=1), g.Tile(learned, repeats)


def _heads(g, y):
    return {"logits": linear(g, y, after=3), "boxes": g.Sigmoid(linear(g, g.Relu(linear(g, y)), after=4))}


def detr(layers=6):
    g = Graph()
    x, positions, padding, queries = _embedded(g, "pixel_values", "pixel_mask")
    mask = square_mask(g, padding, x)
    for layer in range(layers):
        g.scope = f"encoder.{layer}"
        placed = g.Add(x, positions)
        x = norm(g, g.Add(x, sdpa(g, placed, placed, x, mask)))
        x = norm(g, g.Add(x, feed_forward(g, x, g.Relu)))
    y = filled(g, g.Shape(queries), np.float32(0))
    mask = square_mask(g, padding, y)
    for layer in range(layers):
        g.scope = f"decoder.{layer}"
        placed = g.Add(y, queries)
        y = norm(g, g.Add(y, sdpa(g, placed, placed, y, None)))
        y = norm(g, g.Add(y, sdpa(g, g.Add(y, queries), g.Add(x, positions), x, mask)))
        y = norm(g, g.Add(y, feed_forward(g, y, g.Relu)))
    inputs = {
        "pixel_values": (FLOAT, ["batch", 3, "height", "width"]),
        "pixel_mask": (INT64, ["batch", "height", "width"]),
    }
    return finished(g, inputs, _heads(g, norm(g, y)))


def table_transformer(layers=6):
    g = Graph()
    pixels = g.Unsqueeze("samples", [0])
    ones = filled(g, listed(g, *(dim(g, pixels, axis) for axis in (0, 2, 3))), np.float32(1))
    x, positions, padding, queries = _embedded(g, pixels, ones)
    lowest = float(np.finfo(np.float32).min)
    bias = g.Where(square_mask(g, padding, x), 0.0, lowest)
    for layer in range(layers):
        g.scope = f"encoder.{layer}"
        normed = norm(g, x)
        placed = g.Add(normed, positions)
        x = g.Add(x, folded_heads(g, placed, placed, normed, bias))
        x = g.Add(x, feed_forward(g, norm(g, x), g.Relu))
    x, y = norm(g, x), filled(g, g.Shape(queries), np.float32(0))
    bias = g.Where(square_mask(g, padding, y), 0.0, lowest)
    for layer in range(layers):
        g.scope = f"decoder.{layer}"
        normed = norm(g, y)
        placed = g.Add(normed, queries)
        y = g.Add(y, folded_heads(g, placed, placed, normed, None))
        y = g.Add(y, folded_heads(g, g.Add(norm(g, y), queries), g.Add(x, positions), x, bias))
        y = g.Add(y, feed_forward(g, norm(g, y), g.Relu))
    return finished(g, {"samples": (FLOAT, [3, "height", "width"])}, _heads(g, norm(g, y)))
