import pytest
from optimizing import CARD, optimized
from support import check, model, noise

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
