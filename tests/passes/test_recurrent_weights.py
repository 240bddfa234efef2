from optimizing import CARD, optimized
from support import model, noise

from tactica.ir.dtypes import F16
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.tensors import Phase


def recurrent_weights(text, weights):
    graph = optimized(model(text, {"w": noise(1, 16, 8), **weights}), is_for_gpu=True, **CARD)
    (layer,) = (op for op in graph.ops if isinstance(op, RecurrentLayer))
    return layer.weights


def test_constant_weights_are_narrowed_at_load():
    text = "(float[5,2,8] x) => (y) { y = RNN<hidden_size=16>(x, w, r) }"
    weights = recurrent_weights(text, {"r": noise(1, 16, 16)})
    assert (weights.stored_as, weights.phase) == (F16, Phase.WEIGHTS)


def test_weights_that_are_an_input_are_narrowed_in_a_copy():
    text = "(float[5,2,8] x, float[1,16,16] r) => (y) { y = RNN<hidden_size=16>(x, w, r) }"
    weights = recurrent_weights(text, {})
    assert (weights.stored_as, weights.phase, weights.strides[1:]) == (F16, Phase.RUN, (16, 1))
