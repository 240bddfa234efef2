"""Hold `tactica.compile` and the backend of `torch.compile` against the modules that they stand for."""

import argparse
import logging
import multiprocessing
import time
import warnings
from logging.handlers import BufferingHandler

import torch

import tactica
from benchmarks import measure, zoo
from benchmarks.turns import cores, summarize
from benchmarks.workloads import ERROR_LIMITS
from tactica.pytorch.dynamo import backend

WAYS = ("tactica.compile", "torch.compile")


def attempt(case: tuple[str, str, str]) -> tuple[bool, str]:
    workload, way, device = case
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.getLogger("tactica").addHandler(log := BufferingHandler(1000))
    try:
        measure.open_device(device)
        (net, x), began = zoo.create(workload, device), time.perf_counter()
        options = {"device": device, "precision": "fp16", "effort": 0}
        fast = (
            tactica.compile(net, x, **options)
            if way == WAYS[0]
            else torch.compile(net, backend=backend, options=options)
        )
        other = x.flip(-1)
        error = measure.relative_error([fast(other)], [net(other)])
    except Exception as failure:
        return False, f"{workload:34}{way:17}{summarize(failure)}"
    left = [record.getMessage()[:200] for record in log.buffer if "plain PyTorch" in record.getMessage()]
    line = f"{workload:34}{way:17}error {error:.0e} in {time.perf_counter() - began:.0f} s {' '.join(left)}"
    return error <= ERROR_LIMITS["fp16"] and not left, line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_pytorch", description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="NAME:BATCH", help=f"or a suite: {', '.join(zoo.SUITES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    names = [name for given in args.workloads for name in zoo.SUITES.get(given, given).split()]
    cases, passed = [(name, way, args.device) for name in names for way in WAYS], 0
    with multiprocessing.get_context("spawn").Pool(cores()) as pool:
        for holds, line in pool.imap_unordered(attempt, cases):
            print(line, flush=True)
            passed += holds
    print(f"{passed} of {len(cases)} ran whole on tactica, within the limit")
    return int(passed < len(cases))


if __name__ == "__main__":
    raise SystemExit(main())
