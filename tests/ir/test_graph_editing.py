"""Tensors know their producer and users through every edit, and the verifier notices a broken graph."""

import pytest

from tactica.ir import loops
from tactica.ir.dtypes import F16, F32
from tactica.ir.graph import Graph
from tactica.ir.ops import Return
from tactica.ir.tensors import Phase, Tensor
from tactica.ir.verifier import InvalidGraph, verify


@pytest.fixture
def graph():
    made, x = Graph(), Tensor(F32, (4,))
    first = loops.loop([4], lambda i: -x[i])
    second = loops.loop([4], lambda i: abs(first.output[i]))
    made.inputs, made.ops, made.outputs = [x], [first, second], [second.output]
    with made.editing():
        yield made


def test_links_follow_edits(graph):
    (x,), (first, second) = graph.inputs, graph.ops
    assert (first.output.producer, first.output.users) == (first, [second])
    assert [type(op) for op in second.output.users] == [Return]
    second.body = x[second.variables]
    assert (x.users, first.output.users) == ([first, second], [])
    graph.replace({first: []})
    assert (x.users, first.output.producer) == ([second], None)
    verify(graph)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda graph, first, second: setattr(graph, "ops", [second, first]), "nothing has computed"),
        (lambda graph, first, second: graph.replace({second: []}), "nothing computes the output"),
        (lambda graph, first, second: setattr(second, "body", first.body), "no loop binds"),
        (lambda graph, first, second: vars(second).update(body=graph.inputs[0][0]), "does not know its users"),
        (lambda graph, first, second: setattr(first.output, "phase", Phase.WEIGHTS), "earlier phase"),
        (lambda graph, first, second: vars(second.output).update(is_plain=True, storage=F16), "must be plain"),
    ],
)
def test_the_verifier_names_the_pass_and_the_fault(graph, damage, words):
    damage(graph, *graph.ops)
    with pytest.raises(InvalidGraph, match=f"after damage, .*{words}"):
        verify(graph, after="damage")
