"""The generic kernels of `ir.primitives`. Each is written once in C for both devices, and once in NumPy."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from tactica.ir import primitives, sizes
from tactica.ir.dtypes import F64, U32, U64, DType
from tactica.ir.sizes import Shape, Size

from . import box_iou
from . import c_operations as c
from .specs import PrimitiveSpec, Scratch, Slot

_COPY_BYTES = 4096


@dataclass(frozen=True)
class PortableKernel:
    """`c` is the body of a function that runs once for each `task` below `tasks`. It runs on LANES threads, numbered
    `lane`, which meet at SYNC() and share what is declared SHARED. `numpy` does all the tasks at once.

    Both see `arrays` and `parameters` by their names, as flat arrays and as int64.
    """

    arrays: dict[str, Slot]
    parameters: dict[str, Size]
    tasks: Size
    c: str
    numpy: str
    scratch: Shape


def _kernel(
    spec: PrimitiveSpec, names: str, tasks: Size, c: str, numpy: str, *spare: tuple[DType, Size], **parameters: Size
) -> PortableKernel:
    """`names` are those of the outputs, of the inputs, and of a temporary for each type and count in `spare`."""
    scratch = Scratch(spec)
    slots = (*spec.outputs, *spec.inputs, *(scratch.take(*one) for one in spare))
    return PortableKernel(dict(zip(names.split(), slots, strict=True)), parameters, tasks, c, numpy, scratch.sizes)


def _typedef(name: str, dtype: DType) -> str:
    return f"typedef {c.storage_type(dtype)} {name};"


def total_type(dtype: DType) -> DType:
    """The type in which a scan combines. Integers are unsigned, so that overflow wraps."""
    return dtype.compute if dtype.is_float else U64 if dtype.bits > 32 else U32


# Each lane totals a slice of the row. This leaves in `total` that of the slices before its own.
_SLICES = """
SHARED Total totals[LANES];
const i64 share = (length + LANES - 1) / LANES, first = lane * share;
const i64 last = first + share < length ? first + share : length;
Total total = {nothing};
if (last < length) for (i64 i = first; i < last; ++i) {{ const Total next = (Total){term}; total = {joined}; }}
totals[lane] = total;
SYNC();
total = {nothing};
for (i64 other = 0; other < lane; ++other) {{ const Total next = totals[other]; total = {joined}; }}
"""
_SCAN = """
const i64 origin = (task / inner * length + (reverse ? length - 1 : 0)) * inner + task % inner;
const i64 step = reverse ? -inner : inner;
{slices}
for (i64 i = first; i < last; ++i) {{
  const Total before = total, next = (Total){term};
  total = {joined};
  y[origin + i * step] = {result};
}}
"""
_SCAN_IN_NUMPY = """
x, y = (array.reshape(-1, length, inner)[:, :: -1 if reverse else 1] for array in (x, y))
totals = np.{function}.accumulate(x.astype(named({wide!r}).numpy), 1)
y[:, :{skipped}], y[:, {skipped}:] = {nothing}, totals[:, : length - {skipped}]
"""
_COMBINING = {
    "add": ("total + next", "add", 0),
    "mul": ("total * next", "multiply", 1),
    "max": ("total > next ? total : next", "maximum", 0),
}


def _scan(scan: primitives.Scan, spec: PrimitiveSpec) -> PortableKernel:
    dtype, (joined, function, nothing) = spec.outputs[0].dtype, _COMBINING[scan.combine]
    # One thread may add a whole row, which would lose digits in float32.
    wide = F64 if dtype.is_float and scan.combine == "add" else total_type(dtype)
    parts = {"joined": joined, "nothing": nothing, "term": c.decoded(dtype, "x[origin + i * step]")}
    result = c.encoded(dtype, f"({c.value_type(dtype)}){'before' if scan.exclusive else 'total'}")
    in_c = _typedef("Total", wide) + _SCAN.format(slices=_SLICES.format(**parts), result=result, **parts)
    in_numpy = _SCAN_IN_NUMPY.format(function=function, nothing=nothing, wide=wide.name, skipped=int(scan.exclusive))
    tasks = scan.outer * scan.inner * sizes.ge(scan.length, 1)
    return _kernel(spec, "y x", tasks, in_c, in_numpy, length=scan.length, inner=scan.inner, reverse=int(scan.reverse))


_COMPACT = f"""
typedef i64 Total;
{_SLICES.format(nothing=0, joined="total + next", term="(flags[task * length + i] != 0)")}
for (i64 i = first; i < last; ++i) if (flags[task * length + i]) positions[task * length + total++] = i;
if (lane == (length ? (length - 1) / share : 0)) counts[task] = total;
"""
_COMPACT_IN_NUMPY = """
for row in range(counts.size):
    found = np.flatnonzero(flags[row * length :][:length])
    positions[row * length :][: found.size], counts[row] = found, found.size
"""

# A merge sort that keeps only the first `keep` of each run. In each pass the lanes share out the results evenly, and
# each finds by bisection how far into the two runs its own share begins.
_SORT = """
const i64 count = {count};
const Key *own = keys + task * length * words;
Key *key = spare_keys + 2 * task * length, *next_key = key + length;
Position *from = spare_positions + 2 * task * length, *to = from + length;
for (i64 i = lane; i < count; i += LANES) from[i] = {position}, key[i] = own[from[i] * words];
SYNC();
for (i64 width = 1; width < count; width *= 2) {{
  const i64 run = width < keep ? width : keep, both = 2 * width < count ? 2 * width : count;
  const i64 each = both < keep ? both : keep, total = (count + 2 * width - 1) / (2 * width) * each;
  const i64 share = (total + LANES - 1) / LANES;
  i64 left = total - lane * share < share ? total - lane * share : share;
  i64 base = left > 0 ? lane * share / each * 2 * width : 0, k = left > 0 ? lane * share % each : 0;
  for (; left > 0; base += 2 * width, k = 0) {{
    const i64 na = count - base < run ? count - base : run, rest = count - base - width;
    const i64 nb = rest < 0 ? 0 : rest < run ? rest : run;
    i64 stop = k + left < each ? k + left : each;
    left -= stop - k;
    if (stop > na + nb) stop = na + nb;
    i64 i = k > nb ? k - nb : 0, most = k < na ? k : na;
    while (i < most) {{
      const i64 middle = (i + most) / 2, a = base + middle, b = base + width + k - 1 - middle;{b_is_less}
      if (b_is_less) most = middle; else i = middle + 1;
    }}
    i64 j = k - i;
    for (; k < stop && i < na && j < nb; ++k) {{
      const i64 a = base + i, b = base + width + j;{b_is_less}
      const i64 taken = a + (b - a) * b_is_less;
      to[base + k] = from[taken], next_key[base + k] = key[taken];
      j += b_is_less, i += !b_is_less;
    }}
    for (; k < stop; ++k) {{
      const i64 taken = i < na ? base + i++ : base + width + j++;
      to[base + k] = from[taken], next_key[base + k] = key[taken];
    }}
  }}
  Key *const free_keys = key;
  Position *const free_positions = from;
  key = next_key, next_key = free_keys, from = to, to = free_positions;
  SYNC();
}}
for (i64 i = lane; i < count && i < keep; i += LANES) order[task * keep + i] = from[i];
"""
_BY_ONE_WORD = """
      const bool b_is_less = key[b] < key[a];"""
_BY_ALL_WORDS = """
      i64 word = 0;
      while (word + 1 < words && own[from[a] * words + word] == own[from[b] * words + word]) ++word;
      const bool b_is_less = own[from[b] * words + word] < own[from[a] * words + word];"""
_SORT_IN_NUMPY = """
for row, own in enumerate(keys.reshape(-1, length, words)):
    among = {among}
    found = among[np.lexsort(own[among].T[::-1])][:keep]
    order[row * keep :][: found.size] = found
"""


def _sort(sort: primitives.Sort, spec: PrimitiveSpec) -> PortableKernel:
    (order,), (keys, *compacted), scratch = spec.outputs, spec.inputs, Scratch(spec)
    spare = [scratch.take(slot.dtype, 2 * sort.rows * sort.length) for slot in (keys, order)]
    arrays = dict(zip(("order", "keys", "spare_keys", "spare_positions"), (order, keys, *spare), strict=True))
    count, position, among = "length", "i", "np.arange(length)"
    if compacted:
        arrays["positions"], arrays["counts"] = compacted
        count, position = "counts[task]", "positions[task * length + i]"
        among = "positions[row * length :][: counts[row]]"
    body = _SORT.format(count=count, position=position, b_is_less=_BY_ONE_WORD if sort.words == 1 else _BY_ALL_WORDS)
    return PortableKernel(
        arrays,
        {"length": sort.length, "keep": sort.keep, "words": sort.words},
        sort.rows * sizes.ge(sort.keep, 1),
        _typedef("Key", keys.dtype) + _typedef("Position", order.dtype) + body,
        _SORT_IN_NUMPY.format(among=among),
        scratch.sizes,
    )


# Each lane holds one candidate against the boxes kept so far. The lanes whose candidates survive then take turns.
_SUPPRESS = """
#define LESSER(x, y) ((x) < (y) ? (x) : (y))
#define GREATER(x, y) ((x) > (y) ? (x) : (y))
SHARED bool alive[LANES];
const float *of_image = boxes + task / classes * length * {fields}, above = threshold[0];
const i64 count = counts[task] < ranked ? counts[task] : ranked, wanted = limit[0] < most ? limit[0] : most;
i64 taken = 0;
for (i64 start = 0; start < count && taken < wanted; start += LANES) {{
  const i64 number = order[task * ranked + (start + lane < count ? start + lane : start)];
  float a[{fields}];
  for (int field = 0; field < {fields}; ++field) a[field] = of_image[number * {fields} + field];
  bool survives = start + lane < count;
  for (i64 turn = 0, tested = 0; turn < LANES && taken < wanted; ++turn) {{
    for (; survives && lane >= turn && tested < taken; ++tested) {{
      const float *b = of_image + (i64)kept[task * most + tested] * {fields};{overlaps}
      survives = !overlaps;
    }}
    if (lane == turn) alive[turn] = survives;
    if (lane == turn && survives) kept[task * most + taken] = number;
    SYNC();
    taken += alive[turn];
  }}
}}
if (lane == 0) kept_counts[task] = taken;
"""
_SUPPRESS_IN_NUMPY = """
for task, count in enumerate(counts):
    of_image = boxes.reshape(-1, {fields})[task // classes * length :][:length]
    rest, taken = order[task * ranked :][: min(count, ranked)], 0
    while rest.size and taken < min(limit[0], most):
        best, rest = rest[0], rest[1:]
        kept[task * most + taken], taken = best, taken + 1
        a, b = of_image[best], of_image[rest]{common}
        rest = rest[~((common > 0) & (common / (areas - common) > threshold[0]))]
    kept_counts[task] = taken
"""


def _suppress(suppress: primitives.Suppress, spec: PrimitiveSpec) -> PortableKernel:
    fields, common = suppress.fields, textwrap.indent(box_iou.IN_NUMPY[suppress.geometry], " " * 8)
    in_c = _SUPPRESS.format(fields=fields, overlaps=box_iou.IN_C[suppress.geometry])
    in_numpy = _SUPPRESS_IN_NUMPY.format(fields=fields, common=common)
    given = {"length": suppress.length, "ranked": suppress.ranked, "classes": suppress.classes, "most": suppress.most}
    names = "kept kept_counts boxes order counts limit threshold"
    return _kernel(spec, names, suppress.tasks, in_c, in_numpy, **given)


# Gaussian elimination with row swaps. Every lane finds the pivot for itself, and they share the updates.
_DETERMINANT = """
double *a = spare + task * n * n, product = 1;
for (i64 e = lane; e < n * n; e += LANES) a[e] = x[task * n * n + e];
SYNC();
for (i64 k = 0; k < n; ++k) {
  i64 best = k;
  for (i64 i = k + 1; i < n; ++i) if (!(fabs(a[i * n + k]) <= fabs(a[best * n + k]))) best = i;
  const double pivot = a[best * n + k];
  product *= best == k ? pivot : -pivot;
  SYNC();
  for (i64 j = k + lane; j < n; j += LANES) {
    const double moved = a[k * n + j];
    a[k * n + j] = a[best * n + j];
    a[best * n + j] = moved;
  }
  SYNC();
  const i64 rest = pivot == 0 ? 0 : n - k - 1;
  for (i64 e = lane; e < rest * rest; e += LANES) {
    const i64 i = k + 1 + e / rest, j = k + 1 + e % rest;
    a[i * n + j] -= a[i * n + k] / pivot * a[k * n + j];
  }
  SYNC();
}
if (lane == 0) y[task] = product;
"""
_DETERMINANT_IN_NUMPY = "y[:] = np.linalg.det(x.reshape(y.size, n, n))"

# Gauss-Jordan elimination with row swaps, of the matrix with the identity beside it.
_INVERSE = """
const i64 width = 2 * n;
double *a = spare + task * n * width;
for (i64 e = lane; e < n * width; e += LANES)
  a[e] = e % width < n ? x[(task * n + e / width) * n + e % width] : e % width - n == e / width;
SYNC();
for (i64 k = 0; k < n; ++k) {
  i64 best = k;
  for (i64 i = k + 1; i < n; ++i) if (fabs(a[i * width + k]) > fabs(a[best * width + k])) best = i;
  const double pivot = a[best * width + k];
  SYNC();
  for (i64 j = k + lane; j < width; j += LANES) {
    const double chosen = a[best * width + j];
    a[best * width + j] = a[k * width + j];
    a[k * width + j] = chosen / pivot;
  }
  SYNC();
  for (i64 e = lane; e < n * width; e += LANES)
    if (e / width != k && e % width > k) a[e] -= a[e / width * width + k] * a[k * width + e % width];
  SYNC();
}
for (i64 e = lane; e < n * n; e += LANES) y[task * n * n + e] = a[e / n * width + n + e % n];
"""
_INVERSE_IN_NUMPY = """
for matrix, result in zip(x.reshape(count, n, n), y.reshape(count, n, n)):
    result[:] = np.linalg.inv(matrix) if np.linalg.slogdet(matrix)[0] else np.nan
"""

_REINTERPRET = f"""
for (i64 at = task * {_COPY_BYTES} + lane; at < nbytes && at < (task + 1) * {_COPY_BYTES}; at += LANES)
  ((u8 *)y)[at] = ((const u8 *)x)[at];
"""
_REINTERPRET_IN_NUMPY = "y.view(np.uint8)[:] = x.view(np.uint8)"

_ENTROPY = """
if (lane == 0) {
#ifdef __CUDA_ARCH__
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  key[0] = now * 0x9e3779b97f4a7c15ULL + clock64();
#else
  extern int getentropy(void *, __SIZE_TYPE__);
  getentropy(key, 8);
#endif
}
"""
_ENTROPY_IN_NUMPY = "key[0] = np.random.default_rng().integers(2**63)"

# A word depends on none of the 226 before it.
_TWISTER = """
if (lane == 0) {
  words[0] = (u32)seed[0];
  for (int at = 1; at < 624; ++at) words[at] = 1812433253u * (words[at - 1] ^ words[at - 1] >> 30) + at;
}
for (i64 first = 0; first < count; first += 227) {
  SYNC();
  for (i64 at = first + lane; at < first + 227 && at < count; at += LANES) {
    u32 joined = (words[at] & 0x80000000u) | (words[at + 1] & 0x7fffffffu);
    words[at + 624] = words[at + 397] ^ joined >> 1 ^ (joined & 1) * 0x9908b0dfu;
  }
}
"""
_TWISTER_IN_NUMPY = """
words[:624] = np.random.RandomState(int(seed[0]) % 2**32).get_state()[1]
for first in range(0, count, 227):
    at = np.arange(first, min(first + 227, count))
    joined = (words[at] & 0x80000000) | (words[at + 1] & 0x7FFFFFFF)
    words[at + 624] = words[at + 397] ^ joined >> 1 ^ (joined & 1) * np.uint32(0x9908B0DF)
"""


def kernel(spec: PrimitiveSpec) -> PortableKernel:
    match operation := spec.operation:
        case primitives.Scan():
            return _scan(operation, spec)
        case primitives.Sort():
            return _sort(operation, spec)
        case primitives.Suppress():
            return _suppress(operation, spec)
        case primitives.Compact(rows, length):
            return _kernel(spec, "positions counts flags", rows, _COMPACT, _COMPACT_IN_NUMPY, length=length)
        case primitives.Determinant(count, side):
            spare = F64, spec.inputs[0].count
            return _kernel(spec, "y x spare", count, _DETERMINANT, _DETERMINANT_IN_NUMPY, spare, n=side)
        case primitives.Inverse(count, side):
            spare = F64, 2 * spec.inputs[0].count
            return _kernel(spec, "y x spare", count, _INVERSE, _INVERSE_IN_NUMPY, spare, n=side, count=count)
        case primitives.Reinterpret(nbytes):
            tasks = sizes.ceildiv(nbytes, _COPY_BYTES)
            return _kernel(spec, "y x", tasks, _REINTERPRET, _REINTERPRET_IN_NUMPY, nbytes=nbytes)
        case primitives.Entropy():
            return _kernel(spec, "key", 1, _ENTROPY, _ENTROPY_IN_NUMPY)
        case primitives.Twister(count):
            return _kernel(spec, "words seed", 1, _TWISTER, _TWISTER_IN_NUMPY, count=count)
    raise NotImplementedError(f"{operation.kind} has no portable kernel")
