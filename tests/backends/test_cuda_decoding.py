"""The kernels for one token: GEMMs that stream plain or packed weights, and attention that is split over keys."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.backends.cuda import unpacking

pytestmark = pytest.mark.gpu
MICROSOFT = ', "com.microsoft" : 1'
NORMS = {
    None: "n = Identity(t)",
    "rms": "n = RMSNormalization(t, gain)",
    "layer": "n = LayerNormalization(t, gain, shift)",
}


def plain(name, depth, columns):
    return f"{name} = MatMul(n, w{name})", {f"w{name}": noise(depth, columns, seed=ord(name)) / np.float32(depth**0.5)}


def scales(name, *shape, bits=4):
    return (abs(noise(*shape, seed=ord(name))) + 0.5) / np.float32(8 << bits)


def n_bits(bits, block, zeros=None):
    def layer(name, depth, columns):
        random, blocks = np.random.default_rng(ord(name)), -(-depth // block)
        weights = {
            f"w{name}": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
            f"s{name}": scales(name, columns * blocks, bits=bits),
            f"z{name}": random.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8),
            f"b{name}": noise(columns),
        }
        if zeros == "float":
            weights[f"z{name}"] = noise(columns * blocks) + 2 ** (bits - 1)
        attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
        inputs = f"n, w{name}, s{name}, {f'z{name}' if zeros else ''}, , b{name}"
        return f"{name} = com.microsoft.MatMulNBits<{attributes}>({inputs})", weights

    return layer


def dequantized(dtype, block, zeros=False):
    """With a block of 0, each column has one scale."""

    def layer(name, depth, columns):
        random, limits = np.random.default_rng(ord(name)), ml_dtypes.iinfo(dtype)
        shape = (-(-depth // block), columns) if block else (columns,)
        weights = {
            f"w{name}": random.integers(limits.min, limits.max + 1, (depth, columns)).astype(dtype),
            f"s{name}": scales(name, *shape, bits=limits.bits),
            f"z{name}": (random.integers(limits.min, limits.max + 1, shape) * zeros).astype(dtype),
        }
        text = f"d{name} = DequantizeLinear<axis={int(not block)}, block_size={block}>(w{name}, s{name}, z{name})"
        return f"{text} {name} = MatMul(n, d{name})", weights

    return layer


def block_of(layer, depth, columns, norm=None, gated=False):
    """A GEMM of x, or a SwiGLU of two, after an optional norm. Its input is narrowed by a kernel of its own."""
    (first, weights), (second, more) = layer("p", depth, columns), layer("q", depth, columns)
    tail = f"{second} s = Sigmoid(p) g = Mul(p, s) y = Mul(g, q)" if gated else "y = Relu(p)"
    text = f"""(float[M,{depth}] x) => (float[M,{columns}] y) {{
        t = MatMul(x, mix) {NORMS[norm]} {first} {tail} }}"""
    weights |= more | {"gain": noise(depth), "shift": noise(depth, seed=1)}
    weights["mix"] = np.eye(depth, dtype=np.float32) + np.float32(0.02)
    return model(text, weights, 23, MICROSOFT), depth


GEMMS = {
    "plain": lambda: block_of(plain, 200, 37),
    "plain-rms-gated": lambda: block_of(plain, 576, 328, "rms", gated=True),
    "plain-layer-long": lambda: block_of(plain, 2320, 48, "layer"),
    "int4": lambda: block_of(n_bits(4, 32), 584, 100),
    "int4-zeros-rms-gated": lambda: block_of(n_bits(4, 16, "packed"), 576, 136, "rms", gated=True),
    "int4-float-zeros-layer-long": lambda: block_of(n_bits(4, 128, "float"), 2304, 48, "layer"),
    "int8-zeros": lambda: block_of(n_bits(8, 256, "packed"), 512, 33),
    "int2": lambda: block_of(n_bits(2, 64), 640, 32),
    "dequantized-int4-gated": lambda: block_of(dequantized(ml_dtypes.int4, 48), 336, 64, "rms", gated=True),
    "dequantized-uint8": lambda: block_of(dequantized(np.uint8, 0, zeros=True), 256, 80),
}


def tactics_of(engine, inputs):
    return [step.tactic for step in engine.context().profile(inputs) if step.kind in ("matmul", "attention")]


def hold_gemm(name, rows, precision="fp16", effort=0):
    """The first count of rows is tuned for. Gives the last GEMM's tactic at each."""
    made, depth = GEMMS[name]()
    profile = {"x": tuple((count, depth) for count in (min(rows), rows[0], max(rows)))}
    engine, found = tactica.build(made, profile, "cuda", precision, effort=effort), []
    assert engine.report.passed_over == []
    for count in rows:
        inputs = {"x": noise(count, depth)}
        assert_close(engine.run(inputs), reference(made, inputs), {"fp16": 4e-3, "bf16": 3e-2}[precision])
        found.append(tactics_of(engine, inputs)[-1])
    return found


@pytest.mark.parametrize("name", GEMMS)
def test_few_rows_stream_their_weights_and_many_do_not(name):
    *few, many = hold_gemm(name, (1, 3, 13, 40))
    assert all("stream" in tactic for tactic in few)
    assert "stream" not in many and "generic" not in many


@pytest.mark.parametrize("name", ["plain-rms-gated", "int4-zeros-rms-gated"])
def test_every_streaming_tactic_agrees_with_the_generic_kernel(name):
    hold_gemm(name, (2, 1), effort=3)


@pytest.mark.parametrize("name", ["plain-layer-long", "int8-zeros"])
def test_weights_stream_in_bf16(name):
    hold_gemm(name, (8,), "bf16")


def test_packed_weights_stream_in_an_engine_that_was_tuned_for_many_rows(monkeypatch):
    monkeypatch.setattr(unpacking, "_MAX_SCRATCH_BYTES", 30000)
    many, *few = hold_gemm("dequantized-int4-gated", (70, 1, 25))
    assert many.endswith("unpacked")
    assert all("stream" in tactic for tactic in few)


def test_packed_weights_can_be_refitted():
    made, depth = GEMMS["int4"]()
    engine, inputs = tactica.build(made, {"x": ((1, depth),) * 3}, "cuda", "fp16", effort=0), {"x": noise(1, depth)}
    (other, _), before = GEMMS["int4"](), engine.run(inputs)["y"]
    (words,) = (tensor for tensor in other.graph.initializer if tensor.name == "wp")
    words.raw_data = words.raw_data[::-1]
    engine.refit({"wp": np.frombuffer(words.raw_data, np.uint8).reshape(words.dims)})
    assert_close(engine.run(inputs), reference(other, inputs), 4e-3)
    assert not np.allclose(engine.run(inputs)["y"], before)


def attention_of(head, heads=(6, 2), queries="Q", masked=False, attributes=""):
    text = f"""(float16[B,{heads[0]},{queries},{head}] q, float16[B,{heads[1]},K,{head}] k,
        float16[B,{heads[1]},K,{head}] v, {f"float16[B,{heads[0]},1,K] m" if masked else "int64[B] lengths"})
        => (float16[B,{heads[0]},{queries},{head}] y)
        {{ y = Attention<{attributes or "softcap=0.0"}>(q, k, v, {"m" if masked else ", , , lengths"}) }}"""
    return model(text, opset=25)


def attended(q, k, v, bias, softcap=0):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-1e30))
    return (weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-30)).astype(np.float16)


def attention_inputs(head, heads, batch, queries, keys):
    shapes = {"q": (heads[0], queries), "k": (heads[1], keys), "v": (heads[1], keys)}
    return {name: noise(batch, *shape, head, seed=ord(name), dtype=np.float16) for name, shape in shapes.items()}


def build_for(made, runs, effort):
    """Tuned for the first run."""
    shapes = {name: [run[name].shape for run in runs] for name in runs[0]}
    profile = {
        name: (tuple(map(min, *own, own[0])), own[0], tuple(map(max, *own, own[0]))) for name, own in shapes.items()
    }
    engine = tactica.build(made, profile, "cuda", "fp16", effort=effort)
    assert engine.report.passed_over == []
    return engine


@pytest.mark.parametrize(
    ("head", "heads", "window", "softcap"),
    [(64, (6, 2), -1, 0.0), (128, (32, 1), 100, 0.0), (40, (2, 2), -1, 0.0), (64, (4, 2), -1, 1.5)],
)
def test_one_query_reads_no_key_past_its_length(head, heads, window, softcap):
    made = attention_of(head, heads, 1, attributes=f"is_causal=1, left_window_size={window}, softcap={softcap}")
    runs = [attention_inputs(head, heads, len(n), 1, 700) | {"lengths": np.array(n)} for n in ([333], [700, 1, 0])]
    engine = build_for(made, runs, 0)
    for inputs in runs:
        behind = inputs["lengths"][:, None, None, None] - 1 - np.arange(700)
        bias = np.where((behind >= 0) & ((behind <= window) | (window < 0)), 0, -np.inf)
        wanted = attended(inputs["q"], inputs["k"], inputs["v"], bias, softcap)
        stale = {name: np.where(behind.swapaxes(2, 3) < 0, np.float16("nan"), inputs[name]) for name in "kv"}
        assert_close(engine.run(inputs | stale), {"y": wanted}, 2e-3)
        assert "decode" in tactics_of(engine, inputs)[0]


def test_every_split_of_the_keys_agrees_with_the_generic_kernel():
    sizes = [(1, 1, 601), (2, 3, 77), (1, 2, 1), (1, 20, 130)]
    runs = [attention_inputs(64, (4, 1), *at) | {"m": noise(at[0], 4, 1, at[2], dtype=np.float16)} for at in sizes]
    engine = build_for(attention_of(64, (4, 1), masked=True), runs, 3)
    for inputs in runs:
        assert_close(engine.run(inputs), {"y": attended(*inputs.values())}, 2e-3)
        assert "generic" not in tactics_of(engine, inputs)[0]
