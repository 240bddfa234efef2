"""NonMaxSuppression."""

from __future__ import annotations

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import graph, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, I32, I64, DType
from tactica.ir.graph import CustomKernel, Tensor
from tactica.ir.scalars import Scalar, apply, maximum, minimum, select
from tactica.ir.sizes import Size

from .indexing import stored_index
from .scans import SHARED, counted, packed, running, shifted, tally
from .sorting import merge_sorted, sort_key

_OVERLAPS = """
      const float high = (y2 < other[2] ? y2 : other[2]) - (y1 > other[0] ? y1 : other[0]);
      const float wide = (x2 < other[3] ? x2 : other[3]) - (x1 > other[1] ? x1 : other[1]);
      const float common = exact_mulf(high, wide);
      const bool overlaps = high > 0 && wide > 0 && common / (area + other[4] - common) > threshold;"""

# Candidates come best first, one to a lane. Each lane holds its box against those kept so far, and marks which
# earlier boxes of its group would suppress it: four words of bits, and a fifth for having survived. One lane
# then settles the group from those marks, and turns the fifth into each winner's place.
_SUPPRESS = """
{shared} u64 marks[LANES * 5];
const i64 n = p0, count = b2[task], limit = b3[0], group = LANES < 256 ? LANES : 256;
const float *boxes = b0 + task / p1 * n * 5, threshold = b4[0];
const {T} *order = b1 + task * n;
{T} *kept = b5 + task * n;
if (lane == 0) b6[task] = 0;
for (i64 start = 0, taken = 0; start < count && taken < limit; start += group) {{
  const i64 size = count - start < group ? count - start : group;
  if (lane < size) {{
    const float *own = boxes + (i64)order[start + lane] * 5;
    const float y1 = own[0], x1 = own[1], y2 = own[2], x2 = own[3], area = own[4];
    bool alive = 1;
    for (i64 k = 0; alive && k < taken; ++k) {{
      const float *other = boxes + (i64)kept[k] * 5;{overlaps}
      alive = !overlaps;
    }}
    for (i32 word = 0; word < 5; ++word) marks[lane * 5 + word] = word == 4 && alive;
    u64 bits = 0;
    for (i32 k = 0; alive && k < lane; ++k) {{
      const float *other = boxes + (i64)order[start + k] * 5;{overlaps}
      bits = (k % 64 ? bits : 0) | (u64)overlaps << k % 64;
      if (k % 64 == 63 || k + 1 == lane) marks[lane * 5 + k / 64] = bits;
    }}
  }}
  SYNC();
  if (lane == 0) {{
    u64 a = 0, b = 0, c = 0, d = 0;
    i64 total = taken;
    for (i32 k = 0; k < size; ++k) {{
      u64 *own = marks + k * 5;
      const bool wins = own[4] && total < limit && !((own[0] & a) | (own[1] & b) | (own[2] & c) | (own[3] & d));
      const u64 bit = (u64)wins << k % 64;
      if (k < 64) a |= bit; else if (k < 128) b |= bit; else if (k < 192) c |= bit; else d |= bit;
      total += wins;
      own[4] = wins ? total : 0;
    }}
    b6[task] = total;
  }}
  SYNC();
  if (lane < size && marks[lane * 5 + 4]) kept[marks[lane * 5 + 4] - 1] = order[start + lane];
  taken = b6[task];
  SYNC();
}}
"""
_SUPPRESS_IN_PYTHON = """
for task, count in enumerate(b2):
    boxes, rest = b0[task // p1 * p0 * 5 :][: p0 * 5].reshape(p0, 5), b1[task * p0 :][:count]
    b6[task] = 0
    while rest.size and b6[task] < b3[0]:
        b5[task * p0 + b6[task]], own, rest = rest[0], boxes[rest[0]], rest[1:]
        b6[task] += 1
        sides = np.minimum(own[2:4], boxes[rest, 2:4]) - np.maximum(own[:2], boxes[rest, :2])
        common = sides.prod(1)
        rest = rest[~((sides > 0).all(1) & (common / (own[4] + boxes[rest, 4] - common) > b4[0]))]
"""


def _corners(g: Builder, boxes: Tensor, centered: int) -> Tensor:
    """Each box as its least corner, its greatest corner and its area."""

    def element(image: Size, box: Size, field: Size) -> Scalar:
        a, b, c, d = (boxes[image, box, k].to(F32) for k in range(4))
        if centered:
            fields = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
        else:
            fields = [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]
        result = apply("exact_mul", fields[2] - fields[0], fields[3] - fields[1])
        for k, value in enumerate(fields):
            result = select(sizes.eq(field, k), value, result)
        return result

    return g.loop((*boxes.shape[:2], 5), element)


def _setting(given: Tensor | None, default: float, dtype: DType) -> Scalar:
    if given is None:
        return scalars.const(default, dtype)
    present = sizes.ge(given.numel, 1)
    return select(present, given.masked((0,) * given.rank, present).to(dtype), default)


@lowering("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    floor: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if boxes.rank != 3 or scores.rank != 3:
        raise ValueError("its boxes must be [batch, box, 4] and its scores [batch, class, box]")
    g.same(boxes.shape[2], 4, "the numbers of a box and 4")
    g.same(boxes.shape[0], scores.shape[0], "the batch sizes of its boxes and its scores")
    g.same(boxes.shape[1], scores.shape[2], "the counts of its boxes and its scores")
    images, classes, n = scores.shape
    tasks = images * classes

    def is_candidate(score: Scalar) -> Scalar:
        return scalars.const(1, BOOL) if floor is None or floor.numel == 0 else score.to(F32) > _setting(floor, 0, F32)

    flags = g.map(is_candidate, scores)
    ranks, counts = tally(g, flags)
    keys = g.map(lambda score: sort_key(score, descending=True), scores)
    order = merge_sorted(g, keys, packed(g, flags, ranks, n), counts, n)
    settings = [g.loop([], lambda: _setting(limit, 0, I64)), g.loop([], lambda: _setting(overlap, 0, F32))]
    op = CustomKernel(
        outputs=[Tensor(order.dtype, (tasks, n)), Tensor(I64, (tasks,))],
        arguments=[_corners(g, boxes, center_point_box), order, counts, *settings],
        parameters=(n, classes),
        tasks=tasks,
        source=_SUPPRESS.format(shared=SHARED, T="i32" if order.dtype is I32 else "i64", overlaps=_OVERLAPS),
        python=_SUPPRESS_IN_PYTHON,
    )
    kept, taken = g.add(op).outputs
    ends = running(g, "add", taken)
    starts = shifted(g, "add", ends)
    count = counted(g, g.loop([], lambda: ends.masked([tasks - 1], sizes.ge(tasks, 1))), tasks * n)
    owners = g.loop([count], lambda k: graph.reduce("add", [tasks], lambda t: (ends[t] <= k).to(I64)))

    def element(k: Size, field: Size) -> Scalar:
        task = stored_index(owners[k], tasks)
        box = kept[task, stored_index(scalars.of_size(k) - starts[task], n)].to(I64)
        place = select(sizes.eq(field, 0), scalars.of_size(task // classes), task % classes)
        return select(sizes.eq(field, 2), box, place)

    return g.loop([count, 3], element)
