"""The passes, in order."""

from __future__ import annotations

from tactica.ir.graph import Graph

from .attention import recognize_attention
from .channels import shape_channels
from .concat import place_concats
from .eight_bit import multiply_in_eight_bits
from .epilogues import fuse_epilogues
from .graph_io import isolate_graph_io
from .hoisting import assign_phases
from .horizontal_fusion import fuse_horizontally
from .inline import inline_loops
from .layout import choose_layouts
from .multi_output_fusion import fuse_multi_output
from .operands import prepare_operands
from .precision import choose_storage
from .scales import fold_scales
from .simplify import compose_views, remove_dead
from .slice_pushdown import push_down_slices
from .state import State


def optimize(graph: Graph, state: State, fuse: bool = True) -> None:
    """Leave one operation for each kernel, in this graph and those inside it. Without `fuse`, all is stored."""
    # Outer graphs come first, since they decide when the tensors that blocks capture exist.
    for block in graph.nested():
        _optimize_block(block, state, block is graph, fuse)


def _optimize_block(graph: Graph, state: State, outermost: bool, fuse: bool) -> None:
    remove_dead(graph)
    compose_views(graph)
    recognize_attention(graph)  # Before the dead views go: a softmax may name one as its input.
    shape_channels(graph, state)
    compose_views(graph)
    remove_dead(graph)
    assign_phases(graph, state, outermost)
    if fuse and push_down_slices(graph, state):
        compose_views(graph)
        remove_dead(graph)
        assign_phases(graph, state, outermost)
    fuse_horizontally(graph, state)
    compose_views(graph)
    multiply_in_eight_bits(graph, state)
    isolate_graph_io(graph, state)
    remove_dead(graph)
    assign_phases(graph, state, outermost)

    # From here on, addresses matter: types and layouts first, then shared memory, then what needs a copy after all.
    choose_storage(graph, state)
    choose_layouts(graph, state)
    if fuse:
        place_concats(graph, state)
    prepare_operands(graph, state)
    remove_dead(graph)
    assign_phases(graph, state, outermost)
    inline_loops(graph, state, fuse)
    remove_dead(graph)
    if fuse:
        fuse_epilogues(graph, state)
        fold_scales(graph, state)
        fuse_multi_output(graph, state)
