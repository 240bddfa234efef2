"""Time single steps in fp16: attention beside PyTorch's fastest, layers beside a copy, and a token's steps."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tactica
from benchmarks import measure
from benchmarks.report import markdown
from benchmarks.turns import cores, summarize

COLD_BYTES = 200 << 20


@dataclass(frozen=True)
class Case:
    inputs: dict[str, tuple[int, ...]]
    body: str
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    operations: float = 0
    """Where it is 0, the case is judged by its bandwidth."""
    causal: bool | None = None
    streamed: int = 0
    """The bytes of weights or caches that it reads, in a chain of layers too long for the L2 cache to hold."""
    layers: int = 1


def attention(batch: int, heads: int, keys: int, width: int, causal: bool = False) -> Case:
    operations = 4 * batch * heads * keys * keys * width / (1 + causal)
    body = f"y = Attention<is_causal={int(causal)}>(q, k, v)"
    return Case(dict.fromkeys("qkv", (batch, heads, keys, width)), body, {}, operations, causal)


def channels_last(shape: tuple[int, int, int, int], layer: str, **weights: tuple[int, ...]) -> Case:
    body = f"t = Transpose<perm=[0,3,1,2]>(x) u = {layer} y = Transpose<perm=[0,2,3,1]>(u)"
    return Case({"x": shape}, body, weights)


def grouped(shape: tuple[int, int, int, int], taps: int, width: int = 1) -> Case:
    layer = f"Conv<group={shape[-1] // width}, pads={[taps // 2] * 4}>(t, w)"
    return channels_last(shape, layer, w=(shape[-1], width, taps, taps))


def group_norm(shape: tuple[int, int, int, int], groups: int) -> Case:
    return channels_last(shape, f"GroupNormalization<num_groups={groups}>(t, w, w)", w=shape[-1:])


def gemm(rows: int, columns: int, depth: int) -> Case:
    return Case({"x": (rows, depth)}, "y = Gemm<transB=1>(x, w)", {"w": (columns, depth)}, 2 * rows * columns * depth)


def token_mlp(rows: int, width: int, hidden: int, bits: int = 16, gated: bool = True) -> Case:
    """A decoder's RMSNorm and SwiGLU, or two plain GEMMs, with the residual sum."""
    each = round((2 + gated) * width * hidden * (bits + 0.5 * (bits < 16)) / 8)
    layers, weights = -(-COLD_BYTES // each), dict[str, tuple[int, ...]](gain=(width,))

    def linear(y: str, x: str, depth: int, columns: int) -> str:
        if bits == 16:
            weights[f"w{y}"] = (columns, depth)
            return f"{y} = Gemm<transB=1>({x}, w{y})"
        weights[f"levels{y}"], weights[f"w{y}"] = (columns, depth // 32, 4 * bits), (columns, depth // 32)
        attributes = f"K={depth}, N={columns}, bits={bits}, block_size=32"
        return f"{y} = com.microsoft.MatMulNBits<{attributes}>({x}, levels{y}, w{y})"

    body = ["x0 = Tanh(x)"]
    for n in range(layers):
        body += [f"n{n} = RMSNormalization(x{n}, gain)", linear(f"u{n}", f"n{n}", width, hidden)]
        if gated:
            body += [linear(f"g{n}", f"n{n}", width, hidden), f"s{n} = Sigmoid(g{n}) h{n} = Mul(s{n}, u{n})"]
        body += [linear(f"d{n}", f"{'h' if gated else 'u'}{n}", hidden, width), f"x{n + 1} = Add(x{n}, d{n})"]
    body.append(f"y = Identity(x{layers})")
    return Case({"x": (rows, width)}, " ".join(body), weights, streamed=layers * each, layers=layers)


def token_attention(batch: int, keys: int, heads: int = 32, kv_heads: int = 8, width: int = 64) -> Case:
    each = 4 * batch * kv_heads * keys * width
    layers = min(-(-COLD_BYTES // each), 96)
    caches = {f"{part}{n}": (batch, kv_heads, keys, width) for n in range(layers) for part in "kv"}
    body = " ".join(f"q{n + 1} = Attention(q{n}, k{n}, v{n})" for n in range(layers)) + f" y = Identity(q{layers})"
    # The caches are constants, since passing so many inputs would take the host longer than the card.
    return Case({"q0": (batch, heads, 1, width)}, body, caches, streamed=layers * each, layers=layers)


CASES = {
    "attention 4x16x4096x128": attention(4, 16, 4096, 128),
    "attention 4x16x4096x128 causal": attention(4, 16, 4096, 128, True),
    "attention 4x32x4096x64": attention(4, 32, 4096, 64),
    "attention 1x12x1370x64": attention(1, 12, 1370, 64),
    "depthwise 3x3 32x112x112x96": grouped((32, 112, 112, 96), 3),
    "depthwise 5x5 64x56x56x192": grouped((64, 56, 56, 192), 5),
    "depthwise 7x7 64x56x56x96": grouped((64, 56, 56, 96), 7),
    "groups of 4 64x56x56x128": grouped((64, 56, 56, 128), 3, 4),
    "groups of 8 64x56x56x128": grouped((64, 56, 56, 128), 3, 8),
    "groups of 16 64x56x56x128": grouped((64, 56, 56, 128), 3, 16),
    "max pool 3x3 32x112x112x96": channels_last((32, 112, 112, 96), "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(t)"),
    "GroupNorm 1x512x512x256": group_norm((1, 512, 512, 256), 32),
    "GroupNorm 16x64x64x960": group_norm((16, 64, 64, 960), 32),
    "InstanceNorm 4x512x512x64": group_norm((4, 512, 512, 64), 64),
    "GEMM 4096x4096x4096": gemm(4096, 4096, 4096),
    "token SwiGLU 1x2048x8192": token_mlp(1, 2048, 8192),
    "token SwiGLU 16x2048x8192": token_mlp(16, 2048, 8192),
    "token SwiGLU 1x2048x8192 int4": token_mlp(1, 2048, 8192, 4),
    "token SwiGLU 16x2048x8192 int4": token_mlp(16, 2048, 8192, 4),
    "token two GEMMs 1x2048x3072": token_mlp(1, 2048, 3072, gated=False),
    "prompt SwiGLU 512x2048x8192": token_mlp(512, 2048, 8192),
    "prompt SwiGLU 512x2048x8192 int4": token_mlp(512, 2048, 8192, 4),
    "token attention 1x512": token_attention(1, 512),
    "token attention 1x8192": token_attention(1, 8192),
    "token attention 16x1024": token_attention(16, 1024),
}


def build(case: Case) -> bytes:
    inputs = ", ".join(f"float16{list(shape)} {name}" for name, shape in case.inputs.items())
    dims = ",".join("?" * len(next(iter(case.inputs.values()))))
    opsets = '["" : 23, "com.microsoft" : 1]'
    text = f"<ir_version: 10, opset_import: {opsets}> main ({inputs}) => (float16[{dims}] y) {{ {case.body} }}"
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in case.weights.items():
        if name.startswith("levels"):
            weight = random.integers(0, 256, shape, np.uint8)
        else:
            weight = (random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))).astype(np.float16)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return tactica.build(model, device="cuda", precision="fp16").to_bytes()


def pytorch_attention(backend: SDPBackend, inputs: dict[str, torch.Tensor], causal: bool) -> Callable[[], object]:
    with sdpa_kernel(backend):
        call = partial(torch.nn.functional.scaled_dot_product_attention, *inputs.values(), is_causal=causal)
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
    return graph.replay


def row(case: Case, engine: tactica.Engine) -> list[str]:
    inputs = {name: torch.randn(shape, device="cuda").half() for name, shape in case.inputs.items()}
    context = engine.context()
    y = torch.from_dlpack(context.run(inputs)["y"]).clone()
    calls = {"tactica": partial(context.run, inputs, {"y": y})}
    steps = "; ".join(dict.fromkeys(step.tactic for step in context.profile(inputs)))
    if case.causal is not None:
        wanted = torch.nn.functional.scaled_dot_product_attention(*inputs.values(), is_causal=case.causal)
        steps += f" (error {measure.relative_error([y], [wanted]):.0e})"
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            calls[backend.name] = pytorch_attention(backend, inputs, case.causal)
    elif not (case.operations or case.streamed):
        calls["copy"] = partial(torch.empty_like(y).copy_, inputs["x"])
    times = {name: time["ms"] for name, time in measure.time_together(calls, "cuda", rounds=5).items()}
    ours = times.pop("tactica")
    if case.streamed:
        return [f"{ours / case.layers:.4f}", f"{case.streamed / ours / 1e6:.0f} GB/s", "", steps]
    if not case.operations:
        return [f"{ours:.3f}", f"{times['copy'] / ours:.0%} of a copy's speed", "", steps]
    rates = [f"{case.operations / ms / 1e9:.0f} TFLOP/s" if ms else "" for ms in (ours, min(times.values(), default=0))]
    return [f"{ours:.3f}", *rates, steps]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.single_kernels", description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="the cases whose names hold any of these")
    wanted = parser.parse_args().only
    names = [name for name in CASES if any(part in name for part in wanted)]
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        builds = {name: pool.submit(build, CASES[name]) for name in names}
    measure.open_device("cuda")
    rows = []
    for name in names:
        try:
            rows.append([name, *row(CASES[name], tactica.load(builds[name].result(), device="cuda"))])
        except Exception as error:
            rows.append([name, "", "", "", summarize(error)])
    print(markdown(["Case", "ms", "tactica", "PyTorch", "Tactics"], rows))


if __name__ == "__main__":
    main()
