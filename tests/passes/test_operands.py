import pytest
from optimizing import CARD, optimized
from support import check, model, noise

from tactica.ir.dtypes import F16
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.tensors import Phase

WEIGHTS = {"w": noise(24, 4), "back": [-1], "end": [-99], "axis": [0]}


def gemm_of(view):
    return model(f"(float[24,24] x) => (float[24,4] y) {{ {view} y = MatMul(v, w) }}", WEIGHTS)


@pytest.mark.parametrize(
    ("view", "in_place"), [("v = Transpose(x)", True), ("v = Slice(x, back, end, axis, back)", False)]
)
def test_a_view_is_copied_only_if_kernels_cannot_address_it(device, view, in_place):
    graph = optimized(gemm_of(view))
    assert (graph.contractions()[0].a is graph.inputs[0]) == in_place
    check(gemm_of(view), {"x": noise(24, 24)}, device=device)


def test_weights_are_packed_at_load_in_the_type_that_the_kernel_reads():
    (gemm,) = optimized(gemm_of("v = Identity(x)"), **CARD).contractions()
    assert (gemm.b.stored_as.name, gemm.b.phase.name, gemm.b.strides) == ("float16", "WEIGHTS", (24, 1))


def recurrent_weights(text, weights):
    graph = optimized(model(text, {"w": noise(1, 16, 8), **weights}), is_for_gpu=True, **CARD)
    (layer,) = (op for op in graph.ops if isinstance(op, RecurrentLayer))
    return layer.weights


def test_constant_recurrent_weights_are_narrowed_at_load():
    text = "(float[5,2,8] x) => (y) { y = RNN<hidden_size=16>(x, w, r) }"
    weights = recurrent_weights(text, {"r": noise(1, 16, 16)})
    assert (weights.stored_as, weights.phase) == (F16, Phase.WEIGHTS)


def test_recurrent_weights_that_are_an_input_are_narrowed_in_a_copy():
    text = "(float[5,2,8] x, float[1,16,16] r) => (y) { y = RNN<hidden_size=16>(x, w, r) }"
    weights = recurrent_weights(text, {})
    assert (weights.stored_as, weights.phase, weights.strides[1:]) == (F16, Phase.RUN, (16, 1))
