"""Tactics for `Suppress`: a sweep by one block for each task, which may read a bit mask of overlaps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from tactica.backends import box_iou, portable
from tactica.backends import c_operations as c
from tactica.backends.cuda.families import CUDA, Request
from tactica.backends.specs import PrimitiveSpec, Scratch, Slot
from tactica.backends.tactics import Candidate, Implementation
from tactica.ir import sizes
from tactica.ir.dtypes import U32
from tactica.ir.primitives import Suppress
from tactica.ir.sizes import Size

from .templates import MAX_LENGTH, TRIED, header, launch

_MASK_THREADS = 256
_MASK_BITS = 1 << 29
"""The most for all tasks together, at the shape that it is made for: 64 MiB."""
_FEW_KEPT = 512
"""A sweep that stops after this many is seldom slower than making the mask."""


def _render(spec: PrimitiveSpec, nms: Suppress, group: int, most_masked: int, request: Request) -> Implementation:
    # With far more tasks than it was made for, they fill the card without a mask, which would only grow.
    fits = sizes.le(nms.tasks * most_masked**2, 4 * _MASK_BITS)
    masked, scratch = sizes.minimum(sizes.ceildiv(nms.ranked, group) * group, most_masked) * fits, Scratch(spec)
    generic, mask = portable.kernel(spec), scratch.take(U32, nms.tasks * (masked // 32) * masked)
    given: dict[str, Slot | Size] = {**generic.arrays, "mask": mask, "masked": masked, **generic.parameters}
    before = header(
        "suppress", Position=c.storage_type(spec.outputs[0].dtype), MOST_MASKED=most_masked, FIELDS=nms.fields,
        IS_ROTATED=nms.geometry == "rotated", OVERLAPS=" ".join(box_iou.IN_C[nms.geometry].split()),
    )  # fmt: skip
    task = "Task(blockIdx.x{}, boxes, order, counts, threshold, length, ranked, classes)".format
    launches = []
    if most_masked:
        call = f"mask_overlaps<{group}>({task(' / (u32)per_task')}, masked, mask);"
        per_task = (masked // _MASK_THREADS) * (masked // _MASK_THREADS)
        blocks = nms.tasks * per_task * sizes.lt(group, masked)
        launches.append(
            launch(request, "overlaps", before, call, blocks, _MASK_THREADS, given | {"per_task": per_task})
        )
    call = f"sweep({task('')}, *limit, most, masked, mask, kept, kept_counts);"
    launches.append(launch(request, "sweep", before, call, nms.tasks, group, given))
    return Implementation(tuple(launches), (sizes.le(nms.length, MAX_LENGTH),), scratch.sizes)


@CUDA.offers(PrimitiveSpec)
def _sweeps(spec: PrimitiveSpec, request: Request) -> Iterator[Candidate]:
    if not isinstance(nms := spec.operation, Suppress):
        return
    tasks, most = request.options.point.all((nms.tasks, nms.most))
    maskable = math.isqrt(_MASK_BITS // max(tasks, 1)) // 1024 * 1024
    ways = [(256, 0), (512, 0), (1024, 0)]
    if sizes.hi(nms.ranked) > 1024 and 4 * tasks <= request.target.processors:
        is_likelier = sizes.hi(nms.most) > _FEW_KEPT and (most > _FEW_KEPT or not isinstance(nms.most, int))
        ways.insert(0 if is_likelier else 1, (512, maskable))
        ways[2:2] = [(256, maskable), (1024, maskable)]
    # Even untimed there are two, since the second stands in where the workspace holds no mask.
    for group, masked in ways[: max(request.count(TRIED), 2)]:
        yield Candidate("cuda", f"sweep g{group} m{masked}", partial(_render, spec, nms, group, masked, request))
