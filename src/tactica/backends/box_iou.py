"""Whether the IoU of two boxes of a `Suppress` is above its threshold, for each geometry, in C and in NumPy.

The C reads the arrays `a` and `b` and the float `above`, and declares `overlaps`. Its user defines LESSER and GREATER.
The NumPy has one box in `a` and many in `b`, and gives the area that they share as `common`.
"""

from __future__ import annotations

_UPRIGHT = """
const float high = LESSER(a[2], b[2]) - GREATER(a[0], b[0]), wide = LESSER(a[3], b[3]) - GREATER(a[1], b[1]);
const float common = exact_mulf(high, wide);
"""
_AREAS = "(exact_mulf(a[2] - a[0], a[3] - a[1]) + exact_mulf(b[2] - b[0], b[3] - b[1]))"
# In a's frame the shared area is the integral of clamp(x) dy along the parts of b's edges that lie in a's rows. It is
# continuous in the boxes, so edges that coincide need no care.
_ROTATED = """
const float dx = b[0] - a[0], dy = b[1] - a[1], reach = a[2] + a[3] + b[2] + b[3];
float common = 0;
if (fabsf(dx) < reach && fabsf(dy) < reach) {
  const float c = a[4] * b[4] + a[5] * b[5], s = a[4] * b[5] - a[5] * b[4];
  const float mx = dx * a[4] + dy * a[5], my = dy * a[4] - dx * a[5];
  float x0 = mx + c * b[2] + s * b[3], y0 = my + s * b[2] - c * b[3];
  for (int edge = 0; edge < 4; ++edge) {
    const float u = edge == 0 || edge == 3 ? b[2] : -b[2], v = edge < 2 ? b[3] : -b[3];
    const float x1 = mx + c * u - s * v, y1 = my + s * u + c * v;
    const float top = LESSER(GREATER(y0, -a[3]), a[3]), end = LESSER(GREATER(y1, -a[3]), a[3]);
    if (top != end) {
      const float p = x0 + (top - y0) / (y1 - y0) * (x1 - x0), q = x0 + (end - y0) / (y1 - y0) * (x1 - x0);
      const float low = LESSER(p, q), high = GREATER(p, q);
      const float left = LESSER(GREATER(low, -a[2]), a[2]), right = LESSER(GREATER(high, -a[2]), a[2]);
      const float before = GREATER(LESSER(high, -a[2]) - low, 0.f), after = GREATER(high - GREATER(low, a[2]), 0.f);
      const float span = before + (right - left) + after;
      const float sum = a[2] * (after - before) + (right - left) * (left + right) / 2;
      common += (end - top) * (span > 0 ? sum / span : left);
    }
    x0 = x1, y0 = y1;
  }
}
"""
IN_C = {
    "corners": f"{_UPRIGHT}const bool overlaps = high > 0 && wide > 0 && common / ({_AREAS} - common) > above;",
    "grouped": _UPRIGHT
    + "const bool overlaps = a[5] == b[5] && high > 0 && wide > 0 && common / (a[4] + b[4] - common) > above;",
    "rotated": f"{_ROTATED}const bool overlaps = common > 0 && common / (a[6] + b[6] - common) > above;",
}

_UPRIGHT_IN_NUMPY = """
common = np.maximum(np.minimum(a[2:4], b[:, 2:4]) - np.maximum(a[:2], b[:, :2]), 0).prod(1)
"""
IN_NUMPY = {
    "corners": f"{_UPRIGHT_IN_NUMPY}areas = (a[2:] - a[:2]).prod() + (b[:, 2:] - b[:, :2]).prod(1)",
    "grouped": f"{_UPRIGHT_IN_NUMPY}common, areas = common * (a[5] == b[:, 5]), a[4] + b[:, 4]",
    "rotated": """
corners = b[:, 2:3] * np.array([1, 1, -1, -1, 1]) + 1j * b[:, 3:4] * np.array([-1, 1, 1, -1, -1])
corners = corners * (b[:, 4:5] + 1j * b[:, 5:6]) + (b[:, :1] - a[0]) + 1j * (b[:, 1:2] - a[1])
corners = corners * (a[4] - 1j * a[5])
x, y, rows = corners.real, corners.imag, corners.imag.clip(-a[3], a[3])
slopes = np.diff(x) / np.where(np.diff(rows) == 0, np.inf, np.diff(y))
low, high = np.sort([x[:, :4] + (ends - y[:, :4]) * slopes for ends in (rows[:, :4], rows[:, 1:])], 0)
left, right = low.clip(-a[2], a[2]), high.clip(-a[2], a[2])
before, after = np.maximum(np.minimum(high, -a[2]) - low, 0), np.maximum(high - np.maximum(low, a[2]), 0)
span, sums = before + (right - left) + after, a[2] * (after - before) + (right - left) * (left + right) / 2
common, areas = (np.diff(rows) * np.where(span > 0, sums / span, left)).sum(1), a[6] + b[:, 6]""",
}
