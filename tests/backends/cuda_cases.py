"""Small models that between them reach every branch of the GPU's kernels."""

from dataclasses import dataclass

import numpy as np
from support import model, noise


@dataclass(frozen=True)
class Case:
    text: str
    weights: dict
    shapes: tuple
    """For each run, the shape of each input. The first run's are tuned for."""

    def model(self):
        scaled = {
            name: noise(*value) / np.float32(np.sqrt(max(np.prod(value) / max(value), 1)))
            if type(value) is tuple
            else value
            for name, value in self.weights.items()
        }
        return model(self.text, scaled, opset=20)

    def inputs(self, run):
        return {name: noise(*shape, seed=at) for at, (name, shape) in enumerate(self.shapes[run].items())}

    def profiles(self):
        def three(name):
            shapes = [run[name] for run in self.shapes]
            return tuple(map(min, *shapes, shapes[0])), shapes[0], tuple(map(max, *shapes, shapes[0]))

        return [{name: three(name) for name in self.shapes[0]}]


def product(rows, depth, columns, tail="y = Gelu(s)"):
    text = f"(float[M,{depth}] x, float[M,{columns}] r) => (float[M,{columns}] y) "
    text += f"{{ p = MatMul(x, w) b = Add(p, c) s = Add(b, r) {tail} }}"
    weights = {"w": noise(depth, columns) / np.float32(depth**0.5), "c": noise(columns)}
    return Case(text, weights, tuple({"x": (m, depth), "r": (m, columns)} for m in rows))


def convolution(shapes, filters, attributes="", inner=False):
    """With `inner` another convolution follows, so that the result is stored channels last."""
    dims = ",".join(["N", str(shapes[0][1]), *"DHW"[5 - len(shapes[0]) :]])
    text = f"(float[{dims}] x) => (float[{','.join('?' * len(filters))}] y) "
    text += f"{{ t = Tanh(x) c = Conv {attributes} (t, w, b) s = Sigmoid(c) "
    text += "m = Mul(c, s) y = Conv(m, mix) }" if inner else "y = Mul(c, s) }"
    weights = {"w": noise(*filters) / np.float32(np.prod(filters[1:]) ** 0.5), "b": noise(filters[0])}
    if inner:
        weights["mix"] = noise(8, filters[0], *[1] * (len(filters) - 2)) / np.float32(filters[0] ** 0.5)
    return Case(text, weights, tuple({"x": shape} for shape in shapes))


def attention(runs, head, bias=None):
    """Each run is (batch, queries, keys). `bias` is "keys" or "full"."""
    text = f"(float[B,3,Q,{head}] q, float[B,3,K,{head}] k, float[B,3,K,{head}] v"
    text += {None: "", "keys": ", float[B,1,1,K] m", "full": ", float[1,3,Q,K] m"}[bias]
    text += f") => (float[B,3,Q,{head}] y) {{ t = Transpose <perm=[0,1,3,2]> (k) p = MatMul(q, t) s = Mul(p, c) "
    text += ("z = Add(s, m)" if bias else "z = Identity(s)") + " a = Softmax(z) y = MatMul(a, v) }"
    shapes = []
    for batch, queries, keys in runs:
        shapes.append({"q": (batch, 3, queries, head), "k": (batch, 3, keys, head), "v": (batch, 3, keys, head)})
        if bias:
            shapes[-1]["m"] = (batch, 1, 1, keys) if bias == "keys" else (1, 3, queries, keys)
    return Case(text, {"c": np.float32(head**-0.5)}, tuple(shapes))


def causal(runs, hidden, head=64, mask="z = Where(seen, s, hidden)"):
    """Each run is (batch, queries, keys), and the queries are the last of the keys. `m` is for masks of padding."""
    text = f"""(float[B,3,Q,{head}] q, float[B,3,K,{head}] k, float[B,3,K,{head}] v, float[B,1,1,K] m)
        => (float[B,3,Q,{head}] y) {{
        t = Transpose <perm=[0,1,3,2]> (k) p = MatMul(q, t) s = Mul(p, c)
        qs = Shape(q) ks = Shape(k) queries = Gather(qs, two) keys = Gather(ks, two) past = Sub(keys, queries)
        r = Range(past, keys, one) rows = Unsqueeze(r, last) columns = Range(zero, keys, one)
        seen = LessOrEqual(columns, rows) {mask} a = Softmax(z) y = MatMul(a, v) }}"""
    weights = {"c": np.float32(head**-0.5), "hidden": np.float32(hidden), "last": np.array([1])}
    weights |= {
        "zero": np.int64(0),
        "one": np.int64(1),
        "two": np.int64(2),
        "rare": np.float32(2.5),
        "span": np.int64(200),
    }
    shapes = tuple(
        {"q": (b, 3, queries, head), "k": (b, 3, keys, head), "v": (b, 3, keys, head), "m": (b, 1, 1, keys)}
        for b, queries, keys in runs
    )
    return Case(text, weights, shapes)


def recurrent(op, hidden, runs, attributes=""):
    """Each run is (steps, batch)."""
    ways, rows = 1 + ("bidirectional" in attributes), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    text = f"(float[T,N,16] x) => (float[T,{ways},N,{hidden}] y, float[{ways},N,{hidden}] h) "
    text += f"{{ y, h = {op} <hidden_size={hidden}, {attributes}> (x, w, r, b) }}"
    weights = {"w": noise(ways, rows, 16) / 4, "r": noise(ways, rows, hidden) / np.float32(2 * hidden**0.5)}
    return Case(text, weights | {"b": noise(ways, 2 * rows) / 4}, tuple({"x": (*run, 16)} for run in runs))


def loop(text, shapes, **weights):
    return Case(text, weights, tuple({"x": shape} for shape in shapes))


CASES = {
    "product-few-rows": product((100, 1, 131), 1536, 384),
    "product-one-row": product((1, 5, 40), 1096, 200),
    "product-many-rows": product((9000, 8999, 77), 320, 512),
    "product-wide": product((650, 130), 72, 6200, "y = Relu(s)"),
    "product-odd-columns": product((70, 3), 72, 37, "y = Relu(s)"),
    "product-narrow": product((3000, 2), 16, 48, "y = Sigmoid(s)"),
    "product-odd-depth": product((50, 7), 35, 24),
    "product-batched": Case(
        "(float[B,2,M,96] x, float[B,1,N,96] z) => (float[B,2,M,N] y)"
        " { t = Transpose <perm=[0,1,3,2]> (z) y = MatMul(x, t) }",
        {},
        ({"x": (3, 2, 150, 96), "z": (3, 1, 90, 96)}, {"x": (2, 2, 33, 96), "z": (2, 1, 47, 96)}),
    ),
    "product-batched-halves": Case(
        """(float[B,2,M,32] x, float[B,2,72,32] z) => (float[B,2,M,72] y) {
            t = Transpose <perm=[0,1,3,2]> (z) p = MatMul(x, t) q = MatMul(p, u) y = MatMul(q, v) }""",
        {"u": noise(72, 40) / 48, "v": noise(40, 72) / 6},
        ({"x": (3, 2, 150, 32), "z": (3, 2, 72, 32)}, {"x": (1, 2, 33, 32), "z": (1, 2, 72, 32)}),
    ),
    "product-across-tokens": Case(
        """(float[B,49,64] x) => (float[B,49,64] y) {
            t = Transpose <perm=[0,2,1]> (x) p = MatMul(t, w) b = Add(p, c) u = Transpose <perm=[0,2,1]> (b)
            s = Add(u, x) y = MatMul(s, v) }""",
        {"w": noise(49, 49) / 7, "c": noise(49), "v": noise(64, 64) / 8},
        ({"x": (3, 49, 64)}, {"x": (1, 49, 64)}),
    ),
    "lstm": recurrent("LSTM", 256, [(12, 8), (5, 11)], 'direction="bidirectional"'),
    "gru": recurrent("GRU", 100, [(9, 20), (1, 1)], 'direction="reverse"'),
    "conv-3x3": convolution([(2, 64, 19, 23), (1, 64, 2, 3)], (96, 64, 3, 3), "<pads=[1,1,1,1]>"),
    "conv-large": convolution([(6, 32, 60, 60), (5, 32, 61, 59)], (128, 32, 3, 3), "<pads=[1,1,1,1]>"),
    "conv-strided": convolution(
        [(3, 40, 30, 31), (2, 40, 17, 12)], (20, 40, 3, 2), "<pads=[2,0,1,1], strides=[2,3], dilations=[2,1]>"
    ),
    "conv-dilated": convolution([(2, 48, 20, 21), (1, 48, 6, 9)], (48, 48, 2, 3), "<pads=[0,1,1,3], dilations=[1,3]>"),
    "conv-stem": convolution([(2, 3, 64, 80), (1, 3, 33, 47)], (64, 3, 7, 7), "<pads=[3,3,3,3], strides=[2,2]>"),
    "conv-pointwise-strided": convolution([(2, 128, 14, 14), (3, 128, 7, 9)], (64, 128, 1, 1), "<strides=[2,2]>"),
    "conv-grouped": convolution([(2, 64, 12, 12), (1, 64, 5, 7)], (64, 32, 3, 3), "<pads=[1,1,1,1], group=2>"),
    "conv-depthwise": convolution([(2, 48, 20, 20), (1, 48, 7, 5)], (48, 1, 5, 5), "<pads=[2,2,2,2], group=48>"),
    "conv-depthwise-wide": convolution(
        [(2, 96, 14, 15), (1, 96, 9, 2)], (96, 1, 7, 7), "<pads=[3,3,3,3], group=96>", inner=True
    ),
    "conv-1d": convolution([(2, 16, 300), (1, 16, 11)], (32, 16, 5), "<pads=[4,0], dilations=[2]>"),
    "conv-3d": convolution([(1, 16, 6, 9, 10), (2, 16, 3, 4, 5)], (16, 16, 3, 3, 3), "<pads=[1,1,1,1,1,1]>"),
    "attention-one-query": causal([(2, 1, 900), (1, 3, 77), (1, 40, 300)], -np.inf),
    "attention-64": attention([(2, 197, 197), (1, 5, 1)], 64),
    "attention-32-padded": attention([(2, 125, 700), (3, 70, 33)], 32, "keys"),
    "attention-80-biased": attention([(1, 130, 130), (2, 9, 77)], 80, "full"),
    "attention-128": attention([(1, 300, 300), (1, 1, 65)], 128, "keys"),
    "attention-256": attention([(1, 80, 160), (1, 3, 20)], 256),
    "attention-causal": causal([(2, 900, 900), (1, 130, 1000), (3, 1, 77), (1, 5, 5)], -np.inf),
    # Few keys are kept, so the first queries see none, and a finite mask then weighs all keys alike.
    "attention-causal-padded": causal(
        [(2, 700, 700), (3, 70, 300)],
        np.finfo(np.float32).min,
        128,
        "kept = Greater(m, rare) both = And(seen, kept) z = Where(both, s, hidden)",
    ),
    "attention-window": causal(
        [(1, 600, 600), (2, 70, 333)],
        -np.inf,
        mask="far = Sub(rows, columns) near = Less(far, span) both = And(seen, near) z = Where(both, s, hidden)",
    ),
    "attention-softcap": causal(
        [(1, 600, 600), (2, 3, 333)],
        -np.inf,
        mask="d = Div(s, rare) h = Tanh(d) e = Mul(h, rare) z = Where(seen, e, hidden)",
    ),
    "attention-stored-bias": Case(
        """(float[B,3,83,32] q, float[B,3,197,32] k) => (float[B,3,83,32] y) {
            t = Transpose <perm=[0,1,3,2]> (k) p = MatMul(q, t) s = Mul(p, c) z = Add(s, m) a = Softmax(z)
            y = MatMul(a, k) }""",
        {"c": np.float32(0.2), "m": noise(3, 83, 197)},
        ({"q": (2, 3, 83, 32), "k": (2, 3, 197, 32)}, {"q": (1, 3, 83, 32), "k": (1, 3, 197, 32)}),
    ),
    "attention-long-biased": attention([(1, 200, 520), (1, 65, 257)], 64, "full"),
    "product-gated": Case(
        """(float[M,96] x) => (float[M,128] y) {
            p = MatMul(x, w) b = Add(p, c) u, v = Split<axis=1, num_outputs=2>(b) g = Gelu(v) y = Mul(u, g) }""",
        {"w": noise(96, 256) / np.float32(10), "c": noise(256)},
        ({"x": (150, 96)}, {"x": (3, 96)}),
    ),
    "product-gelus": Case(
        """(float[M,64] x) => (float[M,64] y) {
            p = MatMul(x, w) a = Gelu(p) q = MatMul(a, w) b = Gelu<approximate="tanh">(q) r = MatMul(b, w)
            d = Div(r, root) e = Erf(d) s = Add(e, one) m = Mul(r, s) c = Mul(m, half) y = MatMul(c, w) }""",
        {"w": noise(64, 64) / np.float32(5), "root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)},
        ({"x": (70, 64)}, {"x": (3, 64)}),
    ),
    "product-normed": Case(
        """(float[M,96] x) => (float[M,96] y) {
            t = MatMul(x, u) f = Add(t, far) n = LayerNormalization(f, g, g) p = MatMul(n, w) a = Relu(p)
            o = MatMul(a, v) y = Add(o, n) }""",
        {"u": (96, 96), "w": (96, 128), "v": (128, 96), "g": noise(96), "far": np.float32(2)},
        ({"x": (30, 96)}, {"x": (150, 96)}, {"x": (3, 96)}),
    ),
    "product-moments": Case(
        """(float[M,640] x) => (float[M,160] y) {
            t = MatMul(x, u) f = Add(t, far) n = LayerNormalization(f, g, g) p = MatMul(n, w) a = Relu(p)
            o = MatMul(a, v) s = Add(o, n) l = LayerNormalization(s, g, g) y = MatMul(l, z) }""",
        {
            "u": noise(640, 160) / 25,
            "w": (160, 96),
            "v": (96, 160),
            "z": (160, 160),
            "g": noise(160),
            "far": np.float32(3),
        },
        ({"x": (150, 640)}, {"x": (333, 640)}, {"x": (3, 640)}),
    ),
    "product-moments-long": Case(
        """(float[M,32] x) => (float[M,32] y) { t = MatMul(x, u) n = LayerNormalization(t, g, g) y = MatMul(n, w) }""",
        {"u": (32, 1024), "w": noise(1024, 32) / 32, "g": noise(1024)},
        ({"x": (70, 32)}, {"x": (1, 32)}),
    ),
    "conv-moments": Case(
        """(float[N,16,H,W] x) => (float[N,?,40] y) {
            c = Conv<pads=[1,1,1,1]>(x, u) r = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(r)
            n = LayerNormalization(t, g, g) y = MatMul(n, w) }""",
        {"u": noise(64, 16, 3, 3) / 12, "w": (64, 40), "g": noise(64), "flat": np.array([0, 0, -1])},
        ({"x": (2, 16, 11, 13)}, {"x": (1, 16, 2, 3)}),
    ),
    "conv-depthwise-moments": Case(
        """(float[N,96,H,W] x) => (float[N,H,W,40] y) {
            c = Conv<pads=[2,2,2,2], group=96>(x, u) t = Transpose<perm=[0,2,3,1]>(c)
            n = LayerNormalization(t, g, g) y = MatMul(n, w) }""",
        {"u": noise(96, 1, 5, 5) / 5, "w": (96, 40), "g": noise(96)},
        ({"x": (2, 96, 7, 13)}, {"x": (1, 96, 2, 3)}),
    ),
    "conv-1d-long": convolution([(2, 32, 300), (1, 32, 11)], (32, 32, 11), "<pads=[25,25], dilations=[5]>"),
    "conv-preactivated": Case(
        """(float[N,32,H,W] x) => (float[N,32,H,W] y) {
            c = Conv<pads=[1,1,1,1]>(x, u) s = Mul(c, g) a = LeakyRelu(s) d = Conv(a, w)
            e = Add(d, c) y = Conv(e, w) }""",
        {"u": noise(32, 32, 3, 3) / 17, "w": noise(32, 32, 1, 1) / 6, "g": noise(32, 1, 1)},
        ({"x": (2, 32, 11, 13)}, {"x": (1, 32, 2, 3)}),
    ),
    "conv-upsampled": Case(
        """(float[N,16,H,W] x) => (float[N,32,?,?] y) {
            t = Tanh(x) u = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(t, , s)
            c = Conv<pads=[1,1,1,1]>(u, w, b) y = Relu(c) }""",
        {"w": noise(32, 16, 3, 3) / np.float32(12), "b": noise(32), "s": np.float32([1, 1, 2, 2])},
        ({"x": (2, 16, 17, 19)}, {"x": (1, 16, 1, 2)}),
    ),
    "conv-depthwise-strided": convolution(
        [(2, 80, 31, 22), (1, 80, 3, 4)], (80, 1, 3, 3), "<pads=[0,1,0,1], strides=[2,2], group=80>", inner=True
    ),
    "conv-narrow-groups": convolution(
        [(2, 32, 13, 9), (1, 32, 2, 5)], (32, 4, 3, 3), "<pads=[1,1,1,1], group=8>", inner=True
    ),
    "conv-groups-of-24": convolution(
        [(2, 72, 17, 20), (1, 72, 1, 35)], (72, 24, 3, 3), "<pads=[1,1,1,1], strides=[2,2], group=3>", inner=True
    ),
    "conv-groups-widening": convolution(
        [(3, 32, 9, 21), (1, 32, 30, 5)], (64, 8, 3, 2), "<pads=[2,0,2,1], dilations=[2,3], group=4>", inner=True
    ),
    "pool": loop(
        """(float[N,16,H,W] x) => (float[N,16,?,?] y) {
            c = Conv(x, w) p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)
            a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(p) y = Conv(a, w) }""",
        [(2, 16, 23, 30), (1, 16, 3, 2)],
        w=noise(16, 16, 1, 1) / np.float32(4),
    ),
    "group-norm": loop(
        """(float[N,40,H,W] x) => (float[N,40,H,W] y) {
            c = Conv(x, w, b) s = Shape(c) g = Reshape(c, groups) n = InstanceNormalization(g, gain, shift)
            r = Reshape(n, s) y = Conv(r, w) }""",
        [(2, 40, 37, 41), (1, 40, 3, 1)],
        w=noise(40, 40, 1, 1) / np.float32(6),
        b=noise(40) * 3,
        groups=np.array([0, 4, -1]),
        gain=noise(4),
        shift=noise(4, seed=1),
    ),
    "sum-then-norm": loop(
        "(float[M,96] x) => (float[M,96] y) "
        "{ t = Tanh(x) s = Add(t, x) n = LayerNormalization(s, g) p = MatMul(n, w) y = Add(p, s) }",
        [(130, 96), (3, 96)],
        g=noise(96),
        w=noise(96, 96) / np.float32(10),
    ),
    "layer-norm": loop(
        "(float[M,768] x) => (float[M,768] y) { y = LayerNormalization(x, g, b) }",
        [(130, 768), (3, 768)],
        g=noise(768),
        b=noise(768),
    ),
    "norm-and-follower": loop(
        "(float[M,768] x) => (float[M,768] y, float[M,768] z) { n = LayerNormalization(x, g) y = Tanh(n) z = Relu(n) }",
        [(130, 768), (3, 768)],
        g=noise(768),
    ),
    "transpose-and-follower": loop(
        "(float[M,N] x) => (float[N,M] y, float[N,M] z) { t = Transpose(x) e = Erf(t) y = Tanh(e) z = Relu(e) }",
        [(304, 256), (3, 45)],
    ),
    "softmax": loop("(float[M,N] x) => (float[M,N] y) { y = Softmax(x) }", [(50, 1000), (7, 33)]),
    "transpose": loop(
        "(float[B,40,M,24] x) => (float[B,24,M,40] y) { y = Transpose <perm=[0,3,2,1]> (x) }",
        [(3, 40, 70, 24), (2, 40, 5, 24)],
    ),
    "transpose-merged": loop(
        "(float[3,40,24] x) => (float[72,40] y) { t = Transpose <perm=[0,2,1]> (x) y = Flatten <axis=2> (t) }",
        [(3, 40, 24)],
    ),
    "transpose-large": loop("(float[520,644] x) => (float[644,520] y) { y = Transpose(x) }", [(520, 644)]),
    "transpose-ragged": loop("(float[M,N] x) => (float[N,M] y) { y = Transpose(x) }", [(301, 257), (3, 45)]),
    "resize": loop(
        '(float[B,6,H,W] x) => (float[B,6,?,?] y) { y = Resize <mode="linear"> (x, , s) }',
        [(2, 6, 50, 60), (1, 6, 3, 7)],
        s=np.array([1, 1, 2, 2], np.float32),
    ),
    "long-sum": loop("(float[2,N] x) => (float[2,1] y) { y = ReduceL2(x, a) }", [(2, 300001), (2, 5)], a=np.array([1])),
    "instance-norm": loop(
        "(float[1,3,H,200] x) => (float[1,3,H,200] y) { y = InstanceNormalization(x, g, b) }",
        [(1, 3, 400, 200), (1, 3, 1, 200)],
        g=noise(3),
        b=noise(3),
    ),
    "column-sum": loop(
        "(float[M,64] x) => (float[1,64] y) { y = ReduceMean(x, a) }", [(5000, 64), (9, 64)], a=np.array([0])
    ),
}
