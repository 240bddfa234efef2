// Reduce-then-scan over the middle axis of [outer, length, inner]. Each row is cut into parts of `span` elements, and
// a group of GROUP_SIZE threads takes a part, one tile at a time. A thread holds ITEMS vectors of VECTOR elements of a tile.
//
// Stored is the input's type, and Total the one in which Op combines. TERM(x) makes a Total of a Stored, and
// RESULT(x) does the reverse.

constexpr u32 WARP = GROUP_SIZE < 32 ? GROUP_SIZE : 32, TILE = GROUP_SIZE * ITEMS * VECTOR;
struct alignas(sizeof(Stored) * VECTOR) Vector { Stored at[VECTOR]; };

struct Part {
  u32 group, member, outer, number, parts, inner, start, end;
  i64 origin, step;  // Element i of the row is at origin + i * step.

  INLINE Part(i64 length, i64 inner_count, i64 span, i64 part_count) : parts(part_count), inner(inner_count) {
    group = blockIdx.x * (THREADS / GROUP_SIZE) + threadIdx.x / GROUP_SIZE, member = threadIdx.x % GROUP_SIZE;
    number = group / inner % parts, outer = group / inner / parts;
    start = number * span, end = min(start + span, length);
    origin = (outer * length + (REVERSE ? length - 1 : 0)) * inner + group % inner;
    step = REVERSE ? -inner_count : inner_count;
  }

  // Each warp takes a run of the tile, and neighbouring lanes take neighbouring vectors.
  INLINE u32 position(u32 tile, u32 item) const {
    return tile + ((member / WARP * ITEMS + item) * WARP + member % WARP) * VECTOR;
  }

  INLINE void load(const Stored *input, u32 tile, Total (&terms)[ITEMS][VECTOR]) const {
    Vector loaded[ITEMS];
#pragma unroll
    for (u32 item = 0; item < ITEMS; ++item)
      loaded[item] = *(const Vector *)(input + origin + min(position(tile, item), end - VECTOR) * step);
#pragma unroll
    for (u32 item = 0; item < ITEMS; ++item)
#pragma unroll
      for (u32 lane = 0; lane < VECTOR; ++lane)
        terms[item][lane] = position(tile, item) < end ? (Total)TERM(loaded[item].at[lane]) : (Total)Op::NOTHING;
  }
};

INLINE void total_parts(const Part part, u32 groups, const Stored *input, Total *totals) {
  if (part.group >= groups || part.number + 1 == part.parts) return;
  Total total = Op::NOTHING, terms[ITEMS][VECTOR];
  for (u32 tile = part.start; tile < part.end; tile += TILE) {
    part.load(input, tile, terms);
#pragma unroll
    for (u32 at = 0; at < ITEMS * VECTOR; ++at) total = Op::of(total, terms[at / VECTOR][at % VECTOR]);
  }
  total = within_group<GROUP_SIZE, Op>(total).total;
  if (part.member == 0) totals[part.group] = total;
}

// Calls visit(position, the total of all before it, terms) for each vector. Gives the total up to the part's end.
template <class Visit> INLINE Total scan_part(const Part &part, const Stored *input, const Total *totals, Visit visit) {
  Total carry = Op::NOTHING, terms[ITEMS][VECTOR], before[ITEMS];
  if (part.number) {
#pragma unroll 4
    for (u32 back = 1 + part.member; back <= part.number; back += GROUP_SIZE)
      carry = Op::of(totals[part.group - back * part.inner], carry);
    carry = within_group<GROUP_SIZE, Op>(carry).total;
  }
  for (u32 tile = part.start; tile < part.end; tile += TILE) {
    part.load(input, tile, terms);
    Total of_warp = Op::NOTHING;
#pragma unroll
    for (u32 item = 0; item < ITEMS; ++item) {
      Total own = terms[item][0];
#pragma unroll
      for (u32 lane = 1; lane < VECTOR; ++lane) own = Op::of(own, terms[item][lane]);
      const Prefix<Total> lanes = within_warp<GROUP_SIZE, Op>(own);
      before[item] = Op::of(of_warp, lanes.before);
      of_warp = Op::of(of_warp, lanes.total);
    }
    const Prefix<Total> warps = across_warps<GROUP_SIZE, Op>(of_warp);
#pragma unroll
    for (u32 item = 0; item < ITEMS; ++item)
      if (part.position(tile, item) < part.end)
        visit(part.position(tile, item), Op::of(Op::of(carry, warps.before), before[item]), terms[item]);
    carry = Op::of(carry, warps.total);
  }
  return carry;
}

template <bool EXCLUSIVE>
INLINE void scan(const Part part, u32 groups, const Stored *input, const Total *totals, Stored *output) {
  if (part.group >= groups) return;
  scan_part(part, input, totals, [&](u32 position, Total total, const Total (&terms)[VECTOR]) {
    Vector results;
#pragma unroll
    for (u32 lane = 0; lane < VECTOR; ++lane) {
      const Total next = Op::of(total, terms[lane]), result = EXCLUSIVE ? total : next;
      results.at[lane] = RESULT(result);
      total = next;
    }
    *(Vector *)(output + part.origin + position * part.step) = results;
  });
}

template <class Position> INLINE void compact(
    const Part part, u32 groups, const Stored *flags, const Total *totals, Position *positions, Position *counts) {
  if (part.group >= groups) return;
  const Total count = scan_part(part, flags, totals, [&](u32 position, Total total, const Total (&set)[VECTOR]) {
#pragma unroll
    for (u32 lane = 0; lane < VECTOR; ++lane)
      if (set[lane]) positions[part.origin + total++] = position + lane;
  });
  if (part.member == 0 && part.number + 1 == part.parts) counts[part.outer] = count;
}
