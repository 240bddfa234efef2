"""Time greedy decoding with a seeded Llama-style model, beside a compiled PyTorch decoder; and BERT at new lengths.

Each row has a process. All of them build at once, and then each measures while the others wait.
"""

import argparse
import collections
import functools
import json
import logging
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

import tactica
from benchmarks import decoders
from benchmarks.decoders import SIZES, Sizes
from tactica.tools import bench_decoders

Figures = dict[str, Any]
Measure = Callable[[], Figures]
"""What a row's function gives, once it has built what it needs."""
LARGE_BATCH, REQUESTS, ROUNDS = 16, 96, 3
MEASURING_SECONDS = 40


def built(options: argparse.Namespace, layout: str, profile: Any, int4: bool = False, **more: Any) -> tactica.Engine:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(decoders.decoder(layout, options.size, "float16", int4, path.with_suffix(".data")), path)
        return tactica.build(path, profile, options.device, "fp16", effort=options.effort, **more)


def prompts(options: argparse.Namespace, batch: int) -> np.ndarray:
    return np.random.default_rng(0).integers(options.size.vocabulary, size=(batch, options.prompt))


def step_times(context: tactica.Context, inputs: dict[str, Any]) -> Figures:
    """Like steps of all layers together. Each is timed alone, with its weights in the cache if they fit."""
    groups = collections.defaultdict(list)
    for step in context.profile(inputs):
        operator = step.name.rstrip("0123456789_")
        groups[f"{step.kind} {operator} [{step.tactic}] {step.traffic / 1e6:.3f} MB"].append(step.milliseconds)
    lines = [f"{len(ms):3} x {statistics.mean(ms) * 1e3:6.1f} us  {name}" for name, ms in groups.items()]
    return {"steps": sum(map(len, groups.values())), "sum_of_steps_ms": sum(map(sum, groups.values())), "detail": lines}


def each_ms(call: Callable[[Any], object], items: Iterable[Any], end: Callable[[], object] = lambda: None) -> float:
    items, began = list(items), time.perf_counter()
    for item in items:
        call(item)
    end()
    return (time.perf_counter() - began) / len(items) * 1e3


def with_state(options: argparse.Namespace, layout: str, int4: bool = False, batch: int = 1) -> Measure:
    capacity = 2 * options.prompt
    engine = built(options, layout, None, int4, state="auto", capacity=capacity)
    context, ids = engine.context(), prompts(options, batch)
    list(context.generate(ids[:, :2], 2))  # It compiles the choice of a token.

    def measure() -> Figures:
        pace = bench_decoders.measure_pace(context, engine, ids, options.tokens, {}, 0, ROUNDS)
        calls = [bench_decoders.call_after(engine, options.prompt + n, ids[:, :1]) for n in range(options.tokens)]
        calls = [{name: context.to_device(array) for name, array in call.items()} for call in calls]
        figures = {"ms_a_token": pace.token_ms.mean, "first_token_ms": pace.first_token_ms}
        list(context.generate(ids, 1))
        figures["run_and_wait_ms"] = each_ms(lambda call: (context.run(call), context.synchronize()), calls)
        list(context.generate(ids, 1))
        figures["host_ms"] = each_ms(context.run, calls[:8])
        list(context.generate(ids, 1))
        return figures | {"weight_GB": engine.memory / 1e9} | step_times(context, calls[0])

    return measure


def by_hand(options: argparse.Namespace, layout: str) -> Measure:
    """The caller passes each present cache back, waits for the logits, and chooses the token."""
    sizes, length = options.size, options.prompt
    engine = built(options, layout, {"batch_size": (1, 1, 1), "past_sequence_length": (0, length, 2 * length)})
    context, names = engine.context(), {spec.name for spec in engine.inputs}
    empty = context.to_device(np.zeros((1, sizes.kv_heads, 0, sizes.head), np.float16))

    def inputs(ids: np.ndarray, seen: int) -> dict[str, np.ndarray]:
        total = seen + ids.shape[1]
        made = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        made["position_ids"] = np.arange(seen, total)[None]
        return {name: array for name, array in made.items() if name in names}

    def measure() -> Figures:
        figures, feed = {}, {}

        def step(call: dict[str, np.ndarray]) -> None:
            results = context.run(call | feed)
            feed.update((past, results[present]) for past, present in sizes.caches.items())
            feed["input_ids"] = np.asarray(results["logits"])[:, -1:].view(np.int16).argmax(-1)  # The best is positive.

        calls = [inputs(np.zeros((1, 1), np.int64), length + n) for n in range(options.tokens + 1)]
        for label in ("ms_a_token", "once_seen_ms"):
            feed.clear()
            feed.update(dict.fromkeys(sizes.caches, empty))
            step(inputs(prompts(options, 1), 0))
            figures[label] = each_ms(step, calls[:-1])
        return figures | {"weight_GB": engine.memory / 1e9} | step_times(context, calls[-1] | feed)

    return measure


def bert(options: argparse.Namespace) -> Measure:
    """Batches of 1 to 8 and 16 to 384 tokens, each a new shape; then each shape on its own binding."""
    sizes = Sizes(12, 768, 12, 12, 3072, 30522) if options.size.layers > 2 else options.size
    profile = {"input_ids": ((1, 16), (4, 128), (8, 384))}
    engine = tactica.build(encoder(sizes), profile, options.device, "fp16", effort=min(options.effort, 1))
    context, count = engine.context(), min(REQUESTS, options.tokens)
    shapes = [(1 + n % 8, 16 + n * 37 % 368) for n in range(3 * count)]
    requests = [{"input_ids": context.to_device(np.ones(shape, np.int64))} for shape in shapes]

    def waited(request: dict[str, Any]) -> None:
        context.run(request)
        context.synchronize()

    def measure() -> Figures:
        first, fresh, also_fresh = (requests[at * count : (at + 1) * count] for at in range(3))
        figures = {"first_requests_ms": each_ms(context.run, first, context.synchronize)}
        figures["new_length_ms"] = each_ms(context.run, fresh, context.synchronize)
        figures["new_length_waited_ms"] = each_ms(waited, also_fresh)
        for request in (request for request in (*fresh, *also_fresh) for _ in range(4)):
            context.run(request)  # A shape that comes twice in a row gets a binding and a graph of its own.
        context.synchronize()
        figures["once_seen_ms"] = each_ms(context.run, fresh, context.synchronize)
        return figures | {"once_seen_waited_ms": each_ms(waited, also_fresh)}

    return measure


def encoder(sizes: Sizes) -> onnx.ModelProto:
    w = decoders.Writer(sizes, "optimum", "float32", int4=False, data=None)

    def normalized(x: str) -> str:
        return w.LayerNormalization(x, 1 + w.normal(sizes.hidden, scale=0.1), w.normal(sizes.hidden, scale=0.1))

    def dense(x: str, depth: int, columns: int) -> str:
        return w.Add(w.linear(x, depth, columns), w.normal(columns, scale=0.1))

    positions = w.Gather(w.normal(512, sizes.hidden), w.Range(0, w.dim("input_ids", 1), 1))
    x = normalized(w.Add(w.Gather(w.normal(sizes.vocabulary, sizes.hidden), "input_ids"), positions))
    for _ in range(sizes.layers):
        x = normalized(w.Add(x, dense(w.merged(w.Attention(*w.in_heads(x))), sizes.hidden, sizes.hidden)))
        x = normalized(w.Add(x, dense(w.Gelu(dense(x, sizes.hidden, sizes.mlp)), sizes.mlp, sizes.hidden)))
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"])
    graph = helper.make_graph(w.nodes, "bert", [ids], [helper.make_empty_tensor_value_info(x)], w.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)


def pytorch(options: argparse.Namespace) -> Measure:
    """A static cache, layers from torch.compile, and one CUDA graph for each token, which the host waits for."""
    import torch
    from torch.nn import functional

    torch.set_grad_enabled(False)
    sizes, device, room = options.size, "cpu" if options.device == "cpu" else "cuda", 2 * options.prompt

    def random(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, device=device) * shape[-1] ** -0.5).half()

    def normed(x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, [sizes.hidden])

    cos, sin = random(2, room, sizes.head // 2)

    def rotated(x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        (left, right), c, s = x.chunk(2, -1), cos[position], sin[position]
        return torch.cat([left * c - right * s, left * s + right * c], -1)

    @torch.compile(options={"coordinate_descent_tuning": True}, disable=device == "cpu")
    def layer(x: torch.Tensor, position: torch.Tensor, own: dict[str, torch.Tensor]) -> torch.Tensor:
        heads = functional.linear(normed(x), own["qkv"]).view(-1, 1, sizes.head)
        q, k, v = heads.split([sizes.heads, sizes.kv_heads, sizes.kv_heads])
        own["k"][:, position], own["v"][:, position] = rotated(k, position), v
        scores = rotated(q, position).view(sizes.kv_heads, -1, sizes.head) @ own["k"].mT * sizes.head**-0.5
        weights = torch.where(torch.arange(room, device=device) <= position, scores, -1e4).softmax(-1)
        x = x + functional.linear((weights @ own["v"]).view(1, -1), own["out"])
        gate, up = functional.linear(normed(x), own["gate_up"]).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, own["down"])

    shapes = {"qkv": ((sizes.heads + 2 * sizes.kv_heads) * sizes.head, sizes.hidden), "out": (sizes.hidden,) * 2}
    shapes |= {"gate_up": (2 * sizes.mlp, sizes.hidden), "down": (sizes.hidden, sizes.mlp)}
    shapes |= dict.fromkeys("kv", (sizes.kv_heads, room, sizes.head))
    layers = [{name: random(*shape) for name, shape in shapes.items()} for _ in range(sizes.layers)]
    table, head = (random(sizes.vocabulary, sizes.hidden) for _ in range(2))
    token, position = (torch.full([1], start, device=device) for start in (0, options.prompt))

    def step() -> None:
        x = functools.reduce(lambda x, own: layer(x, position, own), layers, table[token])
        token.copy_(functional.linear(normed(x), head).argmax(-1))
        position.add_(1)

    step()
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay

    def one_round() -> float:
        position.fill_(options.prompt)
        return each_ms(lambda _: (step(), token.item()), range(options.tokens))

    return lambda: {"ms_a_token": min(one_round() for _ in range(ROUNDS))}


ROWS: dict[str, Callable[[argparse.Namespace], Measure]] = {
    "pytorch": pytorch,
    **{f"state-{layout}": functools.partial(with_state, layout=layout) for layout in decoders.LAYOUTS},
    "state-int4": functools.partial(with_state, layout="genai", int4=True),
    f"state-batch{LARGE_BATCH}": functools.partial(with_state, layout="genai", batch=LARGE_BATCH),
    **{f"hand-{layout}": functools.partial(by_hand, layout=layout) for layout in ("genai", "optimum")},
    "bert": bert,
}


def work(name: str, options: argparse.Namespace, parent: Connection) -> None:
    logging.basicConfig(format=f"{name}: %(message).300s")
    try:
        began = time.perf_counter()
        measure = ROWS[name](options)
        parent.send({"build_s": time.perf_counter() - began})
        parent.recv()
        parent.send(measure())
    except Exception:
        parent.send({"failed": traceback.format_exc(limit=-6)})


def received(child: Connection, seconds: float) -> Figures:
    try:
        return child.recv() if child.poll(max(seconds, 0)) else {"failed": "it ran out of time"}
    except EOFError:
        return {"failed": "its process ended"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help=f"the rows whose names hold any of these: {list(ROWS)}")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=96, help="fewer than the prompt has")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--effort", type=int, default=1)
    parser.add_argument("--build-seconds", type=float, default=120, help="rows that take longer to build are left out")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    options.size = SIZES[options.size]
    names = [name for name in ROWS if any(part in name for part in options.only)]
    spawning, children = multiprocessing.get_context("spawn"), {}
    for name in (name for name in names if name != "pytorch" or not options.no_pytorch):
        ours, theirs = spawning.Pipe()
        children[name] = spawning.Process(target=work, args=(name, options, theirs)), ours
        children[name][0].start()
        theirs.close()
    deadline = time.monotonic() + options.build_seconds
    rows = {name: received(pipe, deadline - time.monotonic()) for name, (_, pipe) in children.items()}
    for name in (name for name, row in rows.items() if "failed" in row):
        children[name][0].kill()
    for name, (process, pipe) in children.items():
        if "failed" not in rows[name]:
            pipe.send("measure")
            rows[name] |= received(pipe, MEASURING_SECONDS)
        process.kill()
        process.join()
        print(f"\n{name}", *rows[name].get("detail", ()), rows[name].get("failed", ""), sep="\n  ", flush=True)
        if options.out:
            options.out.write_text(json.dumps(rows, indent=1))
    for name, row in rows.items():
        figures = (f"{key} {value:.4g}" for key, value in row.items() if isinstance(value, (int, float)))
        print(f"{name:14} {'FAILED ' * ('failed' in row)}{', '.join(figures)}")
    raise SystemExit(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    main()
