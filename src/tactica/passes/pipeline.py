"""The passes in order, and the pass manager that runs them and cleans up after each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tactica.ir.graph import Graph
from tactica.ir.verifier import verify

from .affine_indices import resolve_affine_indices
from .attention import recognize_attention
from .attention_masks import find_key_ranges, fold_uniform_masks
from .bias_packing import pack_biases
from .channel_pitch import keep_channel_pitch
from .channels import shape_channels
from .concat import place_concats
from .context import Context
from .digits import keep_digits
from .eight_bit import multiply_in_eight_bits
from .epilogue_outputs import add_epilogue_outputs
from .epilogues import fuse_epilogues
from .gated_epilogues import fuse_gates
from .graph_io import isolate_graph_io
from .hoisting import assign_phases
from .horizontal_fusion import fuse_horizontally
from .index_tables import pack_index_tables
from .inline import inline_loops
from .k_padding import pad_k
from .layout import choose_layouts
from .loop_grouping import group_loops
from .multi_output_fusion import fuse_multi_output
from .norm_folding import fold_norms
from .operand_swapping import swap_operands
from .operands import prepare_operands, prepare_recurrent_weights
from .overflow_checks import defer_overflow_checks
from .precision import choose_storage
from .projection_shortcuts import merge_projection_shortcuts
from .rolls import recognize_rolls
from .row_permutations import move_row_permutations
from .scales import fold_scales
from .scattered_stores import avoid_scattered_stores
from .simplify import compose_views, remove_dead
from .slice_pushdown import push_down_slices
from .small_gemms import unroll_small_gemms
from .upsampling import fold_upsampling
from .weight_packing import pack_weights

Pass: TypeAlias = Callable[[Graph, Context], None]
Observer: TypeAlias = Callable[[str, Graph], None]

ALGEBRA: list[Pass] = [
    resolve_affine_indices,
    fold_uniform_masks,
    recognize_attention,
    shape_channels,
    push_down_slices,
    fuse_horizontally,
    move_row_permutations,
    multiply_in_eight_bits,
    fold_upsampling,  # After eight bits, whose weights cannot be summed.
    merge_projection_shortcuts,
    unroll_small_gemms,
    pad_k,  # After eight bits, which pad for themselves.
    find_key_ranges,  # After all that rewrites a score.
]
"""These change what is computed, and know nothing of memory."""
MEMORY: list[Pass] = [
    isolate_graph_io,
    keep_digits,
    choose_storage,
    pack_biases,  # After types, which its copies take over.
    choose_layouts,
    place_concats,  # After types and layouts, on which a piece and its whole must agree.
    prepare_operands,  # After all that decides addresses, since it copies what a kernel still cannot address.
    prepare_recurrent_weights,
    avoid_scattered_stores,
    inline_loops,
    pack_index_tables,
    fuse_epilogues,
    keep_channel_pitch,
    fold_scales,
    fuse_gates,
    fold_norms,
    pack_weights,  # After all that rearranges or scales weights.
    swap_operands,  # After all that takes the weights to be the second operand.
    fuse_multi_output,
    add_epilogue_outputs,
    group_loops,
    defer_overflow_checks,  # After all that changes an epilogue or a tensor's readers.
]
"""These decide what is stored, and how. Their copies are deliberate, so views are no longer composed."""
_FUSING = {
    move_row_permutations,
    fold_norms,
    fuse_gates,
    fold_upsampling,
    merge_projection_shortcuts,
    push_down_slices,
    place_concats,
    fuse_epilogues,
    fold_scales,
    fuse_multi_output,
    add_epilogue_outputs,
    group_loops,
}
"""Left out of a build that must not fuse."""

verify_each_pass = False
"""The tests set it."""


def optimize(graph: Graph, context: Context, after_pass: Observer | None = None) -> None:
    """Leave one operation for each kernel, in this graph and those inside it."""
    # Outer graphs come first, since they decide when the tensors that blocks capture exist.
    for block in graph.nested():
        with block.editing():
            _optimize_block(block, context, block is graph, after_pass)


def _optimize_block(graph: Graph, context: Context, outermost: bool, after_pass: Observer | None) -> None:
    def finish(name: str, changed: bool, compose: bool) -> None:
        if changed:
            remove_dead(graph)
            if compose:
                compose_views(graph)
                remove_dead(graph)
            assign_phases(graph, outermost)
        if after_pass:
            after_pass(name, graph)
        if verify_each_pass:
            verify(graph, outermost, after=name)

    recognize_rolls(graph)  # Its slices are hard to tell once other views have been composed into them.
    finish("simplify", changed=True, compose=True)
    for run in (*ALGEBRA, *MEMORY):
        if context.fuse or run not in _FUSING:
            edits = graph.edits
            run(graph, context)
            finish(run.__name__, graph.edits != edits, compose=run in ALGEBRA)
