import pytest
from optimizing import CARD, kinds
from support import model

from tactica.errors import ModelError
from tactica.importer.convert import convert
from tactica.ir.dtypes import F16, F32
from tactica.ir.interface import Profile
from tactica.ir.ops import Require, Scatter
from tactica.ir.state import StateSpec
from tactica.ir.values import Values
from tactica.onnx_model import reader
from tactica.passes.context import Context
from tactica.passes.pipeline import optimize
from tactica.passes.state import narrow_caches, place_state, store_state

CAPACITY = 16
CACHE = StateSpec("old", "new", "float32", (CAPACITY, 4), axis=0, leader="old", is_cache=True)
FIXED = StateSpec("old", "new", "float32", (8, 4))


def with_state(update, spec, **settings):
    """The graph after all the passes, and what it keeps."""
    rows = "P" if spec.axis == 0 else 8
    ports = f"(float[1,4] x, float[{rows},4] old, int64[1,1] at) => (float[?,?] new, float[?,?] y)"
    imported = convert(reader.read(model(f"{ports} {{ {update} y = Add(new, x) }}")), Profile())
    graph, context = imported.graph, Context(Values(imported.symbols.hints), **settings)
    kept = place_state(graph, [spec], {"new": 0, "y": 1})
    narrow_caches(kept, context)
    optimize(graph, context)
    store_state(graph, kept)
    return graph, kept[0]


def writes(graph):
    return [op for op in graph.ops if isinstance(op, Scatter)]


def test_an_append_writes_only_its_new_rows_into_room_for_the_capacity():
    graph, kept = with_state("new = Concat<axis=0>(old, x)", CACHE)
    assert kept.memory.shape == (CAPACITY, 4)
    assert [(op.base, op.extents) for op in writes(graph)] == [(kept.memory, (1, 4))]
    assert kinds(graph) == ["Scatter", "LoopNest"]
    assert not kept.is_overwritten


def test_the_capacity_is_checked_before_the_write():
    graph, _ = with_state("new = Concat<axis=0>(old, x)", CACHE)
    before = graph.ops[: graph.ops.index(writes(graph)[0])]
    assert any(isinstance(op, Require) and "capacity" in op.constraint.need for op in before)


def test_a_scatter_into_the_state_is_done_in_place():
    graph, kept = with_state("new = ScatterND(old, at, x)", FIXED)
    assert [(op.base, op.extents) for op in writes(graph)] == [(kept.memory, (1, 4))]
    assert writes(graph)[0].output.place.whole is kept.memory
    assert not kept.is_copied


def test_any_other_update_is_copied_over_the_old_value_at_the_end():
    graph, kept = with_state("new = Mul(old, x)", FIXED)
    assert writes(graph) == graph.ops[-1:]
    assert (graph.ops[-1].base, graph.ops[-1].extents) == (kept.memory, (8, 4))
    assert kept.is_copied and kept.is_overwritten


def test_the_caller_sees_neither_side_of_the_state():
    graph, _ = with_state("new = Mul(old, x)", FIXED)
    assert [tensor.name for tensor in (*graph.inputs, *graph.outputs)] == ["x", "at", "y"]


@pytest.mark.parametrize(
    ("update", "spec", "storage"), [("new = Concat<axis=0>(old, x)", CACHE, F16), ("new = Mul(old, x)", FIXED, F32)]
)
def test_only_a_cache_takes_the_narrow_type(update, spec, storage):
    assert with_state(update, spec, **CARD)[1].memory.stored_as is storage


def test_a_fixed_state_that_would_grow_is_refused():
    with pytest.raises(ModelError, match="differ in size on axis 0"):
        with_state("new = Concat<axis=0>(old, x)", FIXED)
