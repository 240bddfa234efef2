"""Grows each axis of every operator tenfold on the CPU, and reports what grows more than twice as fast as the work.

The cases are ONNX's own node tests. An axis grows together with the fewest other axes and size arguments that keep the
node valid, and a variadic operator also gets more inputs. Times are CPU time, on one thread.
"""

import argparse
import itertools
import logging
import math
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

GROWTH, SLACK = 10, 2
EXTENT, INPUTS = 1000, 20
"""What an axis, and a list of inputs, grow from."""
MOST_WORK = 5_000_000
MOST_TIES = 40
SECONDS, MEMORY = 30, 3 << 30
FLOORS = {"run time": 5e-5, "build time": 0.01, "compiler time": 0.1, "memory": 1 << 16}
"""A smaller figure counts as this one, since it is mostly noise."""
TENSORS = (np.ndarray, np.generic, onnx.TensorProto)
DEFINED_WORK = {
    "Det": lambda x: x.size * x.shape[-1],
    "NonMaxSuppression": lambda boxes, scores, *_: scores.size * boxes.shape[1],
}
"""Where the definition asks for more than reading the inputs and writing the outputs, along a single axis."""


class Site(NamedTuple):
    """An axis of an input, or an element of an input that holds sizes."""

    input: int
    position: int
    is_value: bool


def as_array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def holds_sizes(array):
    return array.dtype in (np.int32, np.int64) and array.ndim <= 1 and array.size <= 8


def sites_of(arrays):
    """Each site, with its extent."""
    found = {}
    for at, array in enumerate(arrays):
        found |= {Site(at, axis, False): extent for axis, extent in enumerate(array.shape) if extent}
        if holds_sizes(array):
            found |= {Site(at, place, True): int(value) for place, value in enumerate(array.flat) if value > 0}
    return found


def grown(model, arrays, sites, factor):
    """The model and its inputs, with the data repeated along the sites. What holds sizes becomes a weight."""
    arrays = [array.copy() for array in arrays]
    for site in sorted(sites, key=lambda site: not site.is_value):
        array = arrays[site.input]
        if site.is_value:
            array.reshape(-1)[site.position] *= factor
        else:
            arrays[site.input] = np.tile(array, [factor if axis == site.position else 1 for axis in range(array.ndim)])
    return with_inputs(model, dict(zip((value.name for value in model.graph.input), arrays, strict=True)))


def widened(model, arrays, count):
    """The model and its inputs, with so many inputs like its first."""
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    wide.graph.node[0].input[:] = [f"input{at}" for at in range(count)]
    return with_inputs(wide, dict.fromkeys(wide.graph.node[0].input, arrays[0]))


def with_inputs(model, arrays):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
        if not holds_sizes(array)
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items() if holds_sizes(array)]
    outputs = [helper.make_tensor_value_info(v.name, v.type.tensor_type.elem_type, None) for v in model.graph.output]
    graph = helper.make_graph(model.graph.node, "grown", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), arrays


def work_of(model, arrays, outputs):
    defined = DEFINED_WORK.get(model.graph.node[0].op_type, lambda *_: 0)
    return max(sum(array.size for array in arrays.values()) + outputs, defined(*arrays.values()))


def inferred_work(model, arrays, wanted):
    """None if ONNX finds the model invalid, or an output's rank is no longer that of the test."""
    try:
        outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
    except onnx.shape_inference.InferenceError:
        return None
    shapes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in outputs]
    if any(shape and len(shape) != np.ndim(one) for shape, one in zip(shapes, wanted, strict=False)):
        return None
    return work_of(model, arrays, sum(map(math.prod, shapes)))


def compiler_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime


def measure(model, arrays):
    """The work, and each figure."""
    import tactica

    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # The signal ends this process, even inside a kernel.
    began, compiled = time.process_time(), compiler_seconds()
    engine = tactica.build(model, device="cpu", precision="fp32")
    figures = {"build time": time.process_time() - began, "compiler time": compiler_seconds() - compiled}
    inputs = {spec.name: arrays[spec.name] for spec in engine.inputs}
    tracemalloc.start()
    try:
        outputs = sum(np.size(output) for output in engine.run(inputs).values())
        figures["memory"] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    times = []
    while len(times) < 5 and sum(times) < 0.1:
        began = time.thread_time()  # While the timer is set, the process's clock moves only in ticks.
        engine.run(inputs)
        times.append(time.thread_time() - began)
    return work_of(model, arrays, outputs), figures | {"run time": min(times)}


def compare(make, factor, wanted):
    """The growth of the work, and the figures before and after. None if the node is not valid when it has grown."""
    import tactica

    if inferred_work(*make(2), wanted) is None:
        return None
    while factor > 1 and (work := inferred_work(*make(factor), wanted)) and work * GROWTH > MOST_WORK:
        factor //= 2
    if inferred_work(*make(factor), wanted) is None:
        return None
    try:
        (less, before), (more, after) = measure(*make(factor)), measure(*make(factor * GROWTH))
    except tactica.DeviceError:
        raise  # It ran out of memory.
    except tactica.Error:
        return None
    return more / less, before, after


def comparisons(case):
    """Each axis that can grow, by name, with its comparison."""
    model, (arrays, wanted) = case.model, case.data_sets[0]
    arrays, wanted, node = list(map(as_array, arrays)), list(map(as_array, wanted)), model.graph.node[0]
    extents, done = sites_of(arrays), set()
    for first, extent in extents.items():
        if first in done or (holds_sizes(arrays[first.input]) and not first.is_value):
            continue
        alike = [site for site in extents if site != first and extents[site] == extent]
        ties = itertools.chain.from_iterable(itertools.combinations(alike, n) for n in range(len(alike) + 1))
        for sites in ((first, *tie) for tie in itertools.islice(ties, MOST_TIES)):
            factor = max(EXTENT // extent, 1)
            if len({site.input for site in sites}) < len(sites):  # Two axes of one input grow it a hundredfold.
                factor = max(factor // 30, 1)
            if found := compare(lambda n, sites=sites: grown(model, arrays, sites, n), factor, wanted):
                done.update(sites)
                names = (
                    f"{model.graph.input[s.input].name}{'' if s.is_value else '.shape'}[{s.position}]" for s in sites
                )
                yield " = ".join(names), found
                break
    formal = onnx.defs.get_schema(node.op_type, node.domain).inputs
    is_variadic = len(formal) == 1 and formal[0].option == onnx.defs.OpSchema.FormalParameterOption.Variadic
    if is_variadic and (found := compare(lambda n: widened(model, arrays, n), INPUTS, wanted)):
        yield "the number of inputs", found


def sweep(case, verbose):
    """Runs in a process of its own, whose status is 0 if all holds, 3 if not, and 4 if no axis could grow."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    status = 4
    for axis, (work, before, after) in comparisons(case):
        status = 3 if status == 3 else 0
        for figure, floor in FLOORS.items():
            growth = after[figure] / max(before[figure], floor)
            is_over = growth > SLACK * max(work, GROWTH)
            status = 3 if is_over else status
            if is_over or verbose:
                change = f"{figure} {before[figure]:.3g} to {after[figure]:.3g}, {growth:.0f}x for {work:.0f}x the work"
                print(f"{'OVER' if is_over else 'ok  '} {case.name}, {axis}: {change}", flush=True)
    sys.exit(status)


def cases_by_operator():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        is_plain = all(isinstance(one, TENSORS) for side in case.data_sets[0] for one in side)
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found[case.model.graph.node[0].op_type] += [case] * is_plain
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="All by default.")
    parser.add_argument("--cases", type=int, default=1, help="How many tests of each operator to grow.")
    parser.add_argument("--verbose", action="store_true", help="Also print the figures that hold.")
    arguments = parser.parse_args()
    cases, over, unswept = cases_by_operator(), set(), []
    if unknown := set(arguments.operators) - set(cases):
        parser.error(f"ONNX has no test of {', '.join(sorted(unknown))}")
    logging.getLogger("tactica").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TACTICA_THREADS="1", TACTICA_CACHE=cache)
        measure(*widened(cases["Sum"][0].model, [np.ones(9, np.float32)], 3))  # The children inherit its imports.
        signal.setitimer(signal.ITIMER_PROF, 0)
        operators = arguments.operators or sorted(cases)
        for operator in operators:
            swept = 0
            for case in cases[operator]:
                child = multiprocessing.get_context("fork").Process(target=sweep, args=(case, arguments.verbose))
                child.start()
                child.join()
                if child.exitcode not in (0, 3, 4):
                    cause = f"over {SECONDS} s" if child.exitcode == -signal.SIGPROF else f"status {child.exitcode}"
                    print(f"OVER {case.name}: {cause}", flush=True)
                over |= {operator} if child.exitcode not in (0, 4) else set()
                if (swept := swept + (child.exitcode != 4)) == arguments.cases:
                    break
            unswept += [operator] * (not swept)
    print(f"{len(operators) - len(unswept)} operators were swept. Over the limit: {', '.join(sorted(over)) or 'none'}.")
    print(f"No axis could be grown for: {', '.join(unswept) or 'none'}.")
    return bool(over)


if __name__ == "__main__":
    sys.exit(main())
