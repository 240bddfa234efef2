"""ONNX for the operators that models of PyTorch use and its exporter lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18


def _size(x: Any, axis: int) -> Any:
    return op.Squeeze(op.Shape(x, start=axis, end=axis + 1))


def _rounded_up(count: Any, unit: Any) -> Any:
    return op.Div(op.Add(count, op.Sub(unit, 1)), unit)


def _owners(ends: Any, positions: Any) -> Any:
    """The group of each position, given where each group ends. One past them all counts to the last."""
    passed = op.LessOrEqual(op.Slice(ends, [0], [-1]), op.Unsqueeze(positions, [1]))
    return op.ReduceSum(op.Cast(passed, to=TensorProto.INT64), [1], keepdims=0)


def _by_groups(rows: Any, weights: Any, offsets: Any) -> Any:
    """Multiplies each run of rows by its own matrix, as a mixture of experts does.

    Slices would make the host wait for their sizes, and every matrix on every row would multiply the work by their
    number. So runs are cut into tiles of the mean run's length, of which there are at most two for each matrix.
    """
    count, groups, ends = _size(rows, 0), _size(weights, 0), op.Cast(offsets, to=TensorProto.INT64)
    starts = op.Pad(op.Slice(ends, [0], [-1]), [1, 0])
    height, tiles = op.Max(_rounded_up(count, groups), op.Constant(value_int=1)), op.Min(op.Mul(groups, 2), count)
    own_tiles = _rounded_up(op.Sub(ends, starts), height)
    tile_ends = op.CumSum(own_tiles, 0)
    padding = op.Sub(op.Mul(op.Sub(tile_ends, own_tiles), height), starts)  # The rows added before each run.

    room, owners = op.Mul(tiles, height), _owners(tile_ends, op.Range(0, tiles, 1))
    places = op.Add(op.Unsqueeze(op.Range(0, room, height), [1]), op.Range(0, height, 1))
    sources = op.Min(op.Sub(places, op.Unsqueeze(op.Gather(padding, owners), [1])), op.Sub(count, 1))
    products = op.Flatten(op.MatMul(op.Gather(rows, sources), op.Gather(weights, owners)), axis=2)

    # Rows past the last run get any value, as in PyTorch.
    each = op.Range(0, count, 1)
    return op.Gather(products, op.Min(op.Add(each, op.Gather(padding, _owners(ends, each))), op.Sub(room, 1)))


def _grouped_mm(self: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: int = -1) -> Any:
    if bias is not None or (offs is not None and (len(self.shape), len(mat2.shape)) != (2, 3)):
        raise NotImplementedError("a grouped GEMM can have groups of rows, but no bias and no groups on other axes")
    product = op.MatMul(self, mat2) if offs is None else _by_groups(self, mat2, offs)
    return product if out_dtype in (None, -1) else op.Cast(product, to=out_dtype)


def _grouped_mm_fallback(input: Any, weight: Any, offs: Any) -> Any:
    return _by_groups(input, weight, offs)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_mm,
    "transformers::grouped_mm_fallback": _grouped_mm_fallback,
}


def translations(program: Any) -> dict[Any, Callable[..., Any]]:
    """Those that the program needs. Another library's operator exists only once that has been imported."""
    graphs = (module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    targets = {
        node.target for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)
    }
    return {target: _BY_NAME[target.name()] for target in targets if target.name() in _BY_NAME}
