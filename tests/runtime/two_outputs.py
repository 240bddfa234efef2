"""The small model on which calls are tested."""

import numpy as np
from support import model, noise, reference

import tactica

MODEL = model(
    "(float16[M,64] x) => (float16[M,32] y, float16[M,64] z) { p = MatMul(x, w) y = Relu(p) z = Neg(x) }",
    {"w": noise(64, 32, dtype=np.float16)},
)


def built():
    return tactica.build(MODEL, [{"x": ((1, 64), (40, 64), (300, 64))}], "cuda", effort=0)


def wanted(x):
    return reference(MODEL, {"x": x})
