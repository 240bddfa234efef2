import pytest
from optimizing import CARD, optimized
from support import check, model, noise

from benchmarks.decoders import LAYOUTS, decoder
from tactica.ir.contractions import Attention


@pytest.mark.parametrize(
    "body", ["y = Identity(x) z = Identity(w)", "y = Exp(x) z = Identity(y)", "y = Exp(x) z = Neg(y)"]
)
def test_each_output_has_memory_of_its_own(device, body):
    made = model(f"(float[3,4] x) => (float[3,4] y, float[3,4] z) {{ {body} }}", {"w": noise(3, 4)})
    graph = optimized(made)
    assert len(set(graph.outputs)) == 2 and set(graph.outputs) <= {x for op in graph.ops for x in op.outputs}
    check(made, {"x": noise(3, 4)}, device=device)


def test_inputs_and_outputs_keep_their_type_and_layout():
    graph = optimized(model("(float[1,8,5,5] x) => (y) { y = Conv(x, w) }", {"w": noise(8, 8, 3, 3)}), **CARD)
    for tensor in (*graph.inputs, *graph.outputs):
        assert (tensor.stored_as.name, tensor.axis_order) == ("float32", [0, 1, 2, 3])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_reads_the_caches_that_are_returned(layout):
    graph = optimized(decoder(layout, dtype="float16"), **CARD)
    assert [x for op in graph.ops if isinstance(op, Attention) for x in (op.k, op.v)] == graph.outputs[1:]
