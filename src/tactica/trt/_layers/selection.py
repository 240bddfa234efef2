"""Layers that take or give indices."""

from __future__ import annotations

import math

import numpy as np
from onnx import numpy_helper

from .._enums import BoundingBoxFormat, DataType, GatherMode, ScatterMode, TopKOperation, numpy_type
from .records import ILayer, Setting
from .writer import Value, Writer, axis_of, type_code


class IGatherLayer(ILayer):
    axis, num_elementwise_dims, mode = Setting(int, 0), Setting(int, 0), Setting(GatherMode, GatherMode.DEFAULT)

    def _write(self, w: Writer, x: Value, indices: Value) -> str:
        shared = self.num_elementwise_dims
        if self.mode == GatherMode.ND:
            return w.GatherND(x, w.integers(indices), batch_dims=shared)
        if not shared:
            operator = "Gather" if self.mode == GatherMode.DEFAULT else "GatherElements"
            return w.node(operator, [x, indices], axis=self.axis)[0]
        if shared != 1 or self.mode == GatherMode.ELEMENT or not 0 < self.axis < x.rank:
            raise ValueError(f"it cannot have {shared} elementwise dims in mode {self.mode.name} on axis {self.axis}")

        def stretched(name: str, rank: int, like: str) -> str:
            return w.Expand(name, w.Concat(w.dims(like, 0, 1), w.constant([1] * (rank - 1)), axis=0))

        order = [0, self.axis, *(axis for axis in range(1, x.rank) if axis != self.axis)]
        data = stretched(w.transpose(x, order), x.rank, indices)
        y = w.GatherND(data, w.unsqueeze(stretched(w.integers(indices), indices.rank, x), [-1]), batch_dims=1)
        rest = range(indices.rank, indices.rank + x.rank - 2)
        return w.transpose(y, [0, *rest[: self.axis - 1], *range(1, indices.rank), *rest[self.axis - 1 :]])


class IScatterLayer(ILayer):
    axis, mode = Setting(int, 0), Setting(ScatterMode)

    def _write(self, w: Writer, x: Value, indices: Value, updates: Value) -> str:
        data, new = w.alike(x, updates)
        if self.mode == ScatterMode.ND:
            return w.ScatterND(data, w.integers(indices), new)
        return w.ScatterElements(data, indices, new, axis=self.axis)


class IOneHotLayer(ILayer):
    axis = Setting(int)

    def _write(self, w: Writer, indices: Value, values: Value, depth: Value) -> str:
        return w.OneHot(indices, depth, values, axis=self.axis)


class _GivesIndices(ILayer):
    indices_type = Setting(DataType, DataType.INT32)

    def _indices(self, w: Writer, name: str) -> str:
        if self.indices_type not in (DataType.INT32, DataType.INT64):
            raise ValueError(f"its indices_type is INT32 or INT64, not {self.indices_type.name}")
        return w.Cast(name, to=type_code(numpy_type(self.indices_type)))


class INonZeroLayer(_GivesIndices):
    def _write(self, w: Writer, x: Value) -> str:
        return self._indices(w, w.NonZero(x))


class ITopKLayer(_GivesIndices):
    _MOST_INPUTS = 2
    op, k, axes = Setting(TopKOperation), Setting(int, replaces=1), Setting(int)

    def _write(self, w: Writer, x: Value, k: Value | None = None) -> list[str]:
        inputs, largest = [x, w.reshape(w.integers(k, [self.k]), 1)], int(self.op == TopKOperation.MAX)
        values, indices = w.node("TopK", inputs, 2, axis=axis_of(self.axes, x.rank), largest=largest)
        return [values, self._indices(w, indices)]


class INMSLayer(_GivesIndices):
    _MOST_INPUTS = 5
    bounding_box_format = Setting(BoundingBoxFormat, BoundingBoxFormat.CORNER_PAIRS)
    topk_box_limit = Setting(int, 5000)

    def _write(
        self, w: Writer, boxes: Value, scores: Value, most: Value, iou: Value | None = None, floor: Value | None = None
    ) -> list[str]:
        if scores.rank != 3 or boxes.rank not in (3, 4):
            raise ValueError("its boxes must be [batch, box, 4] or [batch, box, class, 4], and its scores of rank 3")
        images, count, classes = (w.dims(scores, axis, axis + 1) for axis in range(3))
        by_class = w.transpose(self._competing(w, scores), [0, 2, 1])
        settings = [
            w.integers(most),
            *(w.cast(x, np.float32) if x else w.constant(0, np.float32) for x in (iou, floor)),
        ]
        centered = int(self.bounding_box_format == BoundingBoxFormat.CENTER_SIZES)

        def column(rows: str, at: int) -> str:
            return w.Gather(rows, w.constant([at]), axis=1)

        if boxes.rank == 3 or boxes.shape[2] == 1:
            shared = w.reshape(boxes, images, count, 4)
            rows = w.NonMaxSuppression(shared, by_class, *settings, center_point_box=centered)
        else:  # Each class of each image is a problem of its own.
            tasks = w.Mul(images, classes)
            own = w.reshape(w.transpose(boxes, [0, 2, 1, 3]), tasks, count, 4)
            rows = w.NonMaxSuppression(own, w.reshape(by_class, tasks, 1, count), *settings, center_point_box=centered)
            task = column(rows, 0)
            rows = w.Concat(w.Div(task, classes), w.Mod(task, classes), column(rows, 2), axis=1)
        found = w.dims(rows, 0, 1)
        # Two stable sorts: by falling score, and then by image.
        rows = w.Gather(rows, w.node("TopK", [w.GatherND(by_class, rows), found], 2)[1])
        rows = w.Gather(rows, w.node("TopK", [w.Gather(rows, w.constant(0), axis=1), found], 2, largest=0)[1])
        return [self._indices(w, rows), w.Cast(w.reshape(found), to=type_code(np.int32))]

    def _competing(self, w: Writer, scores: Value) -> str:
        """The scores, with minus infinity for all but the best of each image."""
        _, count, classes = scores.shape
        if count is not None and classes is not None and count * classes <= self.topk_box_limit:
            return scores
        pairs = w.Mul(w.dims(scores, 1, 2), w.dims(scores, 2, 3))
        flat = w.reshape(scores, w.dims(scores, 0, 1), pairs)
        best, places = w.node("TopK", [flat, w.Min(pairs, w.constant([self.topk_box_limit]))], 2)
        lowest = w.ConstantOfShape(w.Shape(flat), value=numpy_helper.from_array(np.full(1, -math.inf, scores.dtype)))
        return w.reshape(w.ScatterElements(lowest, places, best, axis=1), w.Shape(scores))
