"""Throughput and latency of `tactica serve`, with and without batching, beside the bare engine.

    python -m benchmarks.serving model.engine --shape input_ids:1x32,attention_mask:1x32

Each client sends its next request when it has the answer to its last. The clients share one process on the server's
machine, and use tritonclient with binary tensors. Every answer is held against the bare engine's.

The figures of docs/serving.md are for the MiniLM of examples/embed.py, with TACTICA_THREADS=1 and OMP_NUM_THREADS=1.
Its inputs were built with --min 1x16, --opt 16x16 and --max 32x16. It needs the extras `serve` and `test-serve`.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tritonclient.http import InferInput, aio
from tritonclient.utils import np_to_triton_dtype

import tactica
from tactica.cli.shapes import parse_shapes
from tactica.tools.samples import complete_inputs

CLIENTS = (1, 16, 64)
DISTINCT_REQUESTS = 16
TOLERANCE = 1e-2
"""A batch may take other tactics than one row does, which in 16 bits round differently."""

Arrays = dict[str, np.ndarray]


def row(label: str, clients: object, seconds: float, latencies: list[float], rows: int = 1) -> None:
    median, tail = np.percentile(latencies, [50, 99]) * 1000
    print(f"| {label} | {clients} | {len(latencies) * rows / seconds:.0f} | {median:.2f} | {tail:.2f} |", flush=True)


def time_bare(engine: tactica.Engine, inputs: Arrays, count: int) -> tuple[float, list[float]]:
    engine.run(inputs)
    latencies = []
    for _ in range(count):
        began = time.perf_counter()
        engine.run(inputs)
        latencies.append(time.perf_counter() - began)
    return sum(latencies), latencies


@contextlib.contextmanager
def server(path: str, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "tactica", "serve", path, "--name", "m", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.search(r"http://(\S+)", process.stdout.readline())):
                raise SystemExit("the server did not start")
            yield found[1]
        finally:
            process.terminate()


async def time_served(
    address: str, cases: list[tuple[Arrays, Arrays]], clients: int, count: int
) -> tuple[float, list[float]]:
    encoded = [
        [InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x) for name, x in inputs.items()]
        for inputs, _ in cases
    ]
    numbers, latencies, answers = iter(range(count)), [], []

    async def ask(client: Any) -> None:
        for number in numbers:
            began = time.perf_counter()
            answers.append((number, await client.infer("m", encoded[number % len(cases)])))
            latencies.append(time.perf_counter() - began)

    async with aio.InferenceServerClient(address, conn_limit=clients) as client:
        began = time.perf_counter()
        await asyncio.gather(*(ask(client) for _ in range(clients)))
        seconds = time.perf_counter() - began
    for number, answer in answers:
        for name, wanted in cases[number % len(cases)][1].items():
            error = np.linalg.norm(answer.as_numpy(name).astype(float) - wanted)
            if not error <= TOLERANCE * np.linalg.norm(wanted.astype(float)):
                raise SystemExit(f"output {name!r} of request {number} differs from the bare engine's")
    return seconds, latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine")
    parser.add_argument("--shape", action="append", required=True, help="the shapes of one request")
    parser.add_argument("--requests", type=int, default=1024, help="for each row of the table")
    parser.add_argument("--batch", type=int, default=DISTINCT_REQUESTS, help="requests in the bare engine's batch")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    engine, shapes = tactica.load(given.engine, given.device), parse_shapes(given.shape)
    requests = [complete_inputs(engine.inputs, engine.profiles, shapes, {}, seed) for seed in range(DISTINCT_REQUESTS)]
    cases = [(inputs, engine.run(inputs)) for inputs in requests]
    print(f"{engine.device}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} before\n")
    print("| Route | Clients | Requests/s | Median ms | p99 ms |\n|---|--:|--:|--:|--:|")
    row("Bare engine", 1, *time_bare(engine, requests[0], given.requests))
    joined = {name: np.concatenate([x] * given.batch) for name, x in requests[0].items()}
    batches = time_bare(engine, joined, max(given.requests // given.batch, 1))
    row(f"Bare engine, {given.batch} at once", 1, *batches, given.batch)
    for flags in ((), ("--batch",)):
        with server(given.engine, "--device", given.device, *flags) as address:
            for clients in CLIENTS:
                asyncio.run(time_served(address, cases, clients, 2 * clients))
                timed = asyncio.run(time_served(address, cases, clients, given.requests))
                row(" ".join(("`serve", *flags)) + "`", clients, *timed)
    print(f"\nLoad average {os.getloadavg()[0]:.1f} after")


if __name__ == "__main__":
    main()
