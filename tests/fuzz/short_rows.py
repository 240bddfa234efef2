"""Random formulas over many short rows, held to onnxruntime.

    PYTHONPATH=tests python tests/fuzz/short_rows.py --models 2000 --seed 0

A C compiler unrolls a short row and then vectorizes across the rows, which is where it has gone wrong. The graphs of
differential.py seldom have that form. Values are small integers, so that a sum is exact in any order.
"""

import argparse
import random
import sys

import numpy as np
from support import model, reference

import tactica

_TYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "int64": np.int64}
_OUTPUTS = 6
_FAR = 2**62


class _Formulas:
    """Every value has the inputs' shape and type, until `ending` reduces it."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.row = [self.rng.choice([2, 3, 4, 5, 6, 7, 8, 9, 12, 16]) for _ in range(self.rng.choice([1, 1, 2]))]
        self.type = self.rng.choices(list(_TYPES), [4, 1, 1, 1])[0]
        self.lines, self.weights = [], {}

    def node(self, op, *inputs):
        """An input that is no name becomes a weight."""
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def small(self, *shape):
        return self.numbers.integers(-3, 4, shape).astype(_TYPES[self.type])

    def part(self, x, axis, start, end=_FAR, step=1):
        return self.node("Slice", x, [start], [end], [axis], [step])

    def value(self, depth):
        rng, node, part = self.rng, self.node, self.part
        if not depth:
            return rng.choice("abc")
        x, axis, last = self.value(depth - 1), rng.randrange(len(self.row)) + 1, self.row[-1]
        length, join = self.row[axis - 1], f"Concat<axis={axis}>"
        cut, pads = rng.randrange(1, length), [0] * (2 * len(self.row) + 2)
        pads[axis + rng.choice([0, len(self.row) + 1])] = 1

        def other():
            return rng.choice([x, self.value(depth - 1), self.value(depth - 1)])

        forms = [
            lambda: node(join, part(x, axis, cut), part(other(), axis, 0, cut)),
            lambda: node(join, part(x, axis, 0, step=2), part(x, axis, 1, step=2)),
            lambda: node("Concat<axis=0>", part(x, 0, 1), part(other(), 0, 0, 1)),
            lambda: part(x, rng.choice([0, axis]), -1, -_FAR, -1),
            lambda: node(f"Gather<axis={axis}>", x, self.numbers.integers(0, length, length)),
            lambda: node(f'Pad<mode="{rng.choice(["constant", "edge"])}">', part(x, axis, 1), pads),
            lambda: node("Where", node("Less", self.value(0), self.small(last)), x, self.small()),
            lambda: node("Where", rng.choice(["mask", self.small(last) > 0]), x, other()),
            lambda: node(rng.choice(["Add", "Sub", "Mul", "Max"]), x, other()),
            lambda: node("Mul", x, self.small(last)),
            lambda: node("CastLike", node(f"Cast<to={rng.choice([1, 5, 6, 7, 9, 11])}>", x), "a"),
            lambda: node("Sub", x, node(rng.choice(["ReduceMax", "ReduceSum"]), other(), [axis])),
        ]
        return rng.choice(forms)()

    def ending(self):
        rng, node, rank, one = self.rng, self.node, len(self.row) + 1, _TYPES[self.type](1)
        x, axis = self.value(rng.choice([1, 1, 2, 2, 3])), rng.randrange(rank)
        axes = rng.choice([list(range(rank)), list(range(rank)), [axis], [0, rank - 1]])
        forms = [
            lambda: x,
            lambda: node("ReduceSum", x, axes),
            lambda: node(rng.choice(["ReduceL1", "ReduceMax", "ReduceMin"]), x, axes),
            lambda: node("ReduceProd", node("Where", node("Less", x, one), -one, one), axes),
            lambda: node(rng.choice(["Transpose", f"ArgMax<axis={axis}>"]), x),
            lambda: node("CumSum", x, np.int64(axis)),
        ]
        return rng.choices(forms, [2, 4, 2, 1, 2, 1])[0]()


def wrong_outputs(seed, device="cpu"):
    made = _Formulas(seed)
    outputs, shape = [made.ending() for _ in range(_OUTPUTS)], (made.rng.choice([37, 64, 130]), *made.row)
    inputs = {name: made.small(*shape) for name in "abc"} | {"mask": made.small(*shape) > 0}
    sizing = made.rng.choice(["fixed", "profile", "any"])
    dims = ",".join(map(str, shape if sizing == "fixed" else ("N", *made.row)))
    declared = ", ".join(f"{'bool' if name == 'mask' else made.type}[{dims}] {name}" for name in inputs)
    whole = model(f"({declared}) => ({', '.join(outputs)}) {{ {' '.join(made.lines)} }}", made.weights)
    profile = dict.fromkeys(inputs, ((2, *made.row), shape, shape)) if sizing == "profile" else None
    got, wanted = tactica.build(whole, profile, device, "fp32", effort=0).run(inputs), reference(whole, inputs)
    return [name for name in outputs if not np.allclose(got[name], wanted[name], rtol=1e-6, atol=0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first model's")
    parser.add_argument("--device", default="cpu")
    options, failed = parser.parse_args(), 0
    for seed in range(options.seed, options.seed + options.models):
        if wrong := wrong_outputs(seed, options.device):
            print(f"seed {seed}: {', '.join(wrong)} differ", flush=True)
            failed += 1
    print(f"{options.models - failed} of {options.models} models are right on {options.device}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
