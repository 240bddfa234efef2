"""Writes seeded Llama-style decoders in the three layouts that exporters use. It needs only onnx and NumPy.

optimum   plain operators, with a Concat for each cache
genai     onnxruntime-genai's GroupQueryAttention, and with `int4` MatMulNBits
static    opset 24's Attention and TensorScatter, on caches of a fixed size
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LAYOUTS = ("optimum", "genai", "static")
MICROSOFT, BLOCK, POSITIONS, EPSILON = "com.microsoft", 32, 4096, 1e-5
POOL = 4_000_037
"""Weights are windows of this many random numbers, since drawing a billion takes long. It is prime."""


class Sizes(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads

    @property
    def caches(self) -> dict[str, str]:
        slots = (f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value"))
        return {f"past_key_values.{slot}": f"present.{slot}" for slot in slots}


SIZES = {
    "tiny": Sizes(2, 64, 4, 2, 96, 128),
    "135m": Sizes(30, 576, 9, 3, 1536, 49152),
    "1b": Sizes(16, 2048, 32, 8, 8192, 128256),
}


@functools.cache
def _pool(scale: float, dtype: str) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(POOL, np.float32) * scale).astype(dtype)


class Writer:
    """`writer.Add(a, b)` adds a node. An argument that is no name becomes an initializer."""

    def __init__(self, sizes: Sizes, layout: str, dtype: str, int4: bool, data: Path | None) -> None:
        self.sizes, self.layout, self.dtype, self.int4, self.data = sizes, layout, dtype, int4, data
        self.code, self.random = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), np.random.default_rng(1)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, results: tuple[str | None, ...] = (None,), **attributes: Any) -> Any:
            name = f"{operator}_{len(self.nodes)}"
            outputs = [f"{name}:{at}" if given is None else given for at, given in enumerate(results)]
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
            return outputs if outputs[1:] else outputs[0]

        return add

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"weight_{len(self.weights)}"
        if self.data is None or array.nbytes < 1024:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        with self.data.open("ab") as file:
            for key, entry in {"location": self.data.name, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(entry))
            array.tofile(file)
        tensor.data_location = TensorProto.EXTERNAL
        self.weights.append(tensor)
        return name

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        start, pool = int(self.random.integers(POOL // 2)), _pool(scale, self.dtype)
        count = math.prod(shape)
        return (pool[start : start + count] if count < POOL // 2 else np.resize(np.roll(pool, start), count)).reshape(
            shape
        )

    def number(self, value: float) -> np.ndarray:
        return np.array(value, self.dtype)

    def linear(self, x: str, depth: int, columns: int, **options: Any) -> str:
        if not self.int4:
            return self.MatMul(x, self.normal(depth, columns, scale=depth**-0.5), **options)
        low, high = self.random.integers(1, 16, (2, min(depth * columns // 2, POOL)), np.uint8)
        packed = np.resize(high << 4 | low, (columns, depth // BLOCK, BLOCK // 2))
        scales = (self.random.uniform(0.1, 0.35, columns * depth // BLOCK) * depth**-0.5).astype(self.dtype)
        shape = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.MatMulNBits(x, packed, scales, domain=MICROSOFT, **shape, **options)

    def normalized(self, stream: str, update: str | None) -> tuple[str, str]:
        """The residual stream with an update added, and its RMSNorm."""
        gain = 1 + self.normal(self.sizes.hidden, scale=0.1)
        if self.layout == "genai" and update:
            options = {"domain": MICROSOFT, "epsilon": EPSILON, "results": (None, "", "", None)}
            normed, *_, stream = self.SkipSimplifiedLayerNormalization(stream, update, gain, **options)
            return stream, normed
        stream = self.Add(stream, update) if update else stream
        if self.layout != "optimum":
            norm = self.SimplifiedLayerNormalization if self.layout == "genai" else self.RMSNormalization
            return stream, norm(stream, gain, epsilon=EPSILON)
        wide = self.Cast(stream, to=TensorProto.FLOAT)
        square = self.Add(self.ReduceMean(self.Pow(wide, np.float32(2)), [-1]), np.float32(EPSILON))
        return stream, self.Mul(gain, self.Cast(self.Mul(wide, self.Reciprocal(self.Sqrt(square))), to=self.code))

    def in_heads(self, x: str) -> list[str]:
        """Q, K and V, each by batch, head, position and feature."""
        sizes, counts = self.sizes, (self.sizes.heads, self.sizes.kv_heads, self.sizes.kv_heads)
        flat = (self.Reshape(self.linear(x, sizes.hidden, n * sizes.head), [0, 0, n, sizes.head]) for n in counts)
        return [self.Transpose(one, perm=[0, 2, 1, 3]) for one in flat]

    def merged(self, x: str) -> str:
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, self.sizes.hidden])

    @property
    def frequencies(self) -> np.ndarray:
        return 10_000.0 ** (np.arange(0, self.sizes.head, 2) / -self.sizes.head)

    def tables(self) -> list[str]:
        angles = np.outer(np.arange(POSITIONS), self.frequencies)
        return [self.constant(turn(angles).astype(self.dtype)) for turn in (np.cos, np.sin)]

    def dim(self, x: str, axis: int) -> str:
        return self.Gather(self.Shape(x), axis)


Attend = Callable[[str, list[str], list[str]], str]
"""From a layer's normalized input, its past K and V, and the names of its present ones, to its attention."""


def _optimum(w: Writer) -> Attend:
    sizes, half = w.sizes, w.sizes.head // 2
    positions = w.Cast(w.Unsqueeze("position_ids", [1, 3]), to=TensorProto.FLOAT)
    angles = w.Mul(positions, np.tile(w.frequencies, 2).astype(np.float32))
    cos, sin = (w.Cast(turned, to=w.code) for turned in (w.Cos(angles), w.Sin(angles)))
    seen = w.dim("past_key_values.0.key", 2)
    total = w.Add(seen, w.dim("input_ids", 1))
    causal = w.LessOrEqual(w.Range(0, total, 1), w.Unsqueeze(w.Range(seen, total, 1), [1]))
    visible = w.And(causal, w.Cast(w.Unsqueeze("attention_mask", [1, 2]), to=TensorProto.BOOL))
    mask = w.Where(visible, w.number(0), w.number(np.finfo(w.dtype).min))

    def rotated(x: str) -> str:
        swapped = w.Concat(w.Neg(w.Slice(x, [half], [2 * half], [3])), w.Slice(x, [0], [half], [3]), axis=3)
        return w.Add(w.Mul(x, cos), w.Mul(swapped, sin))

    def repeated(x: str) -> str:
        copies = w.Expand(w.Unsqueeze(x, [2]), [1, 1, sizes.heads // sizes.kv_heads, 1, 1])
        return w.Reshape(copies, [0, sizes.heads, -1, sizes.head])

    def attend(x: str, pasts: list[str], presents: list[str]) -> str:
        q, k, v = w.in_heads(x)
        k, v = (
            w.Concat(*pair, axis=2, results=(name,))
            for *pair, name in zip(pasts, (rotated(k), v), presents, strict=True)
        )
        scores = w.Mul(w.MatMul(rotated(q), w.Transpose(repeated(k), perm=[0, 1, 3, 2])), w.number(sizes.head**-0.5))
        return w.merged(w.MatMul(w.Softmax(w.Add(scores, mask)), repeated(v)))

    return attend


def _genai(w: Writer) -> Attend:
    sizes, tables = w.sizes, w.tables()
    last = w.Cast(w.Sub(w.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total = w.Cast(w.dim("attention_mask", 1), to=TensorProto.INT32)
    options = {"domain": MICROSOFT, "num_heads": sizes.heads, "kv_num_heads": sizes.kv_heads, "do_rotary": 1}

    def attend(x: str, pasts: list[str], presents: list[str]) -> str:
        packed = w.linear(x, sizes.hidden, (sizes.heads + 2 * sizes.kv_heads) * sizes.head)
        return w.GroupQueryAttention(
            packed, "", "", *pasts, last, total, *tables, results=(None, *presents), **options
        )[0]

    return attend


def _static(w: Writer) -> Attend:
    tables, starts = w.tables(), w.Gather("position_ids", 0, axis=1)
    lengths = w.Add(w.Gather("position_ids", -1, axis=1), 1)

    def attend(x: str, pasts: list[str], presents: list[str]) -> str:
        q, k, v = w.in_heads(x)
        q, k = (w.RotaryEmbedding(one, *tables, "position_ids") for one in (q, k))
        k, v = (
            w.TensorScatter(*pair, starts, results=(name,)) for *pair, name in zip(pasts, (k, v), presents, strict=True)
        )
        return w.merged(w.Attention(q, k, v, "", "", "", lengths, is_causal=1))

    return attend


def decoder(
    layout: str, sizes: Sizes = SIZES["tiny"], dtype: str = "float32", int4: bool = False, data: Path | None = None
) -> onnx.ModelProto:
    """With `data`, the weights are appended to that file, beside which the model must be saved."""
    w, caches = Writer(sizes, layout, dtype, int4, data), list(sizes.caches.items())
    attend = {"optimum": _optimum, "genai": _genai, "static": _static}[layout](w)
    stream, update = w.Gather(w.normal(sizes.vocabulary, sizes.hidden), "input_ids"), None
    for key, value in zip(caches[::2], caches[1::2], strict=True):
        stream, x = w.normalized(stream, update)
        attended = attend(x, [key[0], value[0]], [key[1], value[1]])
        stream, x = w.normalized(stream, w.linear(attended, sizes.hidden, sizes.hidden))
        gate, up = (w.linear(x, sizes.hidden, sizes.mlp) for _ in range(2))
        update = w.linear(w.Mul(w.Mul(gate, w.Sigmoid(gate)), up), sizes.mlp, sizes.hidden)
    w.linear(w.normalized(stream, update)[1], sizes.hidden, sizes.vocabulary, results=("logits",))

    info, new, total = helper.make_tensor_value_info, "sequence_length", "total_sequence_length"
    counted = {"input_ids": new, "attention_mask": total, "position_ids": new}
    counted.pop({"genai": "position_ids", "static": "attention_mask"}.get(layout), None)
    inputs = [info(name, TensorProto.INT64, ["batch_size", length]) for name, length in counted.items()]
    outputs = [info("logits", w.code, ["batch_size", new, sizes.vocabulary])]
    for past, present in caches:
        inputs.append(info(past, w.code, ["batch_size", sizes.kv_heads, "past_sequence_length", sizes.head]))
        outputs.append(info(present, w.code, ["batch_size", sizes.kv_heads, total, sizes.head]))
    opsets = [helper.make_opsetid("", 24 if layout == "static" else 21), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(w.nodes, "decoder", inputs, outputs, w.weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
