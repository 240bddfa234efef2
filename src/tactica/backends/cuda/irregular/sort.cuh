// Stable sorts of each row's positions by their keys. An item carries both, so no two items of a row are equal.
//
// Key and Position are the types of the tensors. With HAS_COUNTS, only the first counts[row] of `positions` take part.
// With FROM_ITEMS, a kernel reads the items that an earlier one wrote.

struct alignas(2 * sizeof(Key)) Item { Key key; u32 position; };
constexpr u32 NOWHERE = ~0u;  // The position of padding, which sorts last.

struct Rows {
  const Key *keys;
  const Position *positions, *counts;
  const Item *items;
  i64 length, words;

  INLINE u32 count(i64 row) const { return HAS_COUNTS ? counts[row] : length; }

  INLINE Item item(i64 row, u32 at) const {
    if (FROM_ITEMS) return items[row * length + at];
    const u32 position = HAS_COUNTS ? positions[row * length + at] : at;
    return {keys[(row * length + position) * words], position};
  }

  INLINE Item padded(i64 row, u32 at, u32 end) const { return at < end ? item(row, at) : Item{~(Key)0, NOWHERE}; }

  INLINE bool precedes(i64 row, Item a, Item b) const {
    if (words > 1 && a.key == b.key && a.position != NOWHERE && b.position != NOWHERE)
      for (i64 word = 1; word < words && a.key == b.key; ++word) {
        a.key = keys[(row * length + a.position) * words + word];
        b.key = keys[(row * length + b.position) * words + word];
      }
    return (a.key < b.key) | ((a.key == b.key) & (a.position < b.position));
  }
};

INLINE u32 blocks_of(u32 count, u32 each) { return (count + each - 1) / each; }

// Merge sort. Of each run only the first `keep` items are written, and the kernel that leaves one run writes `order`.

// A bitonic sort in shared memory of each run of RUN items. A block holds several only where a row is a single run.
template <u32 RUN> INLINE void sort_runs(const Rows rows, i64 row_count, u32 keep, Item *runs, Position *order) {
  constexpr u32 TILE = 2 * THREADS;
  __shared__ Item tile[TILE];
  const u32 per_row = blocks_of(rows.length, RUN), start = RUN < TILE ? 0 : blockIdx.x % per_row * RUN;
  const auto row_of = [&](u32 slot) -> i64 {
    return RUN < TILE ? (i64)blockIdx.x * (TILE / RUN) + slot / RUN : blockIdx.x / per_row;
  };
  const auto end_of = [&](u32 slot) -> u32 { return row_of(slot) < row_count ? rows.count(row_of(slot)) : 0; };
  const u32 longest = RUN < TILE ? (u32)rows.length : end_of(0);
  if (longest <= start) return;
  const u32 used = min(longest - start, RUN);
#pragma unroll
  for (u32 turn = 0; turn < 2; ++turn) {
    const u32 slot = turn * THREADS + threadIdx.x;
    tile[slot] = rows.padded(row_of(slot), start + slot % RUN, end_of(slot));
  }
  __syncthreads();
  // Every comparator puts the lesser item first, so those that reach past the used items can be left out.
  for (u32 half = 1; half < used; half *= 2)
    for (u32 apart = half; apart; apart /= 2) {
      const u32 low = threadIdx.x + (threadIdx.x & -apart), high = apart == half ? low ^ (2 * half - 1) : low + apart;
      if (high % RUN < used) {
        const Item a = tile[low], b = tile[high];
        if (rows.precedes(row_of(low), b, a)) tile[low] = b, tile[high] = a;
      }
      // A warp's comparators stay among its own 64 items for as long as they are at most 32 apart.
      if (apart > 32 || (apart == 1 && half >= 32)) __syncthreads();
      else __syncwarp();
    }
  __syncthreads();
#pragma unroll
  for (u32 turn = 0; turn < 2; ++turn) {
    const u32 slot = turn * THREADS + threadIdx.x, at = slot % RUN;
    if (at >= keep || start + at >= end_of(slot)) continue;
    if (per_row == 1) order[row_of(slot) * keep + at] = tile[slot].position;
    else runs[row_of(slot) * rows.length + start + at] = tile[slot];
  }
}

// Merges WAYS runs into one. An item's new place is its old one plus the items of the other runs that precede it.
template <u32 WAYS> INLINE void merge_runs(const Rows rows, i64 run, u32 keep, Item *merged, Position *order) {
  const u32 each = min((u32)run, keep), runs = blocks_of(rows.length, run), per_row = blocks_of(runs * each, THREADS);
  const i64 row = blockIdx.x / per_row, count = rows.count(row);
  const u32 thread = blockIdx.x % per_row * THREADS + threadIdx.x, own_run = thread / each, at = thread % each;
  const auto held = [&](u32 number) -> u32 { return max(min(count - number * run, (i64)each), (i64)0); };
  if (at >= held(own_run)) return;
  const u32 first_run = own_run / WAYS * WAYS, own_place = (own_run - first_run) * run + at;
  const Item *group = rows.items + row * rows.length + first_run * run, own = group[own_place];
  u32 lengths[WAYS - 1], starts[WAYS - 1], preceding[WAYS - 1];
#pragma unroll
  for (u32 way = 0; way < WAYS - 1; ++way) {
    const u32 other = (own_run + 1 + way) % WAYS;
    lengths[way] = held(first_run + other), starts[way] = other * run, preceding[way] = 0;
  }
  // The binary searches go in step, so that their loads overlap. A probe past a run's end reads the item itself.
  for (u32 step = 0x80000000u >> __clz(each); step; step /= 2) {
    Item probed[WAYS - 1];
#pragma unroll
    for (u32 way = 0; way < WAYS - 1; ++way)
      probed[way] = group[preceding[way] + step <= lengths[way] ? starts[way] + preceding[way] + step - 1 : own_place];
#pragma unroll
    for (u32 way = 0; way < WAYS - 1; ++way) preceding[way] += rows.precedes(row, probed[way], own) ? step : 0;
  }
  u32 place = at;
#pragma unroll
  for (u32 way = 0; way < WAYS - 1; ++way) place += preceding[way];
  if (place >= keep) return;
  if (runs <= WAYS) order[row * keep + place] = own.position;
  else merged[row * rows.length + first_run * run + place] = own;
}

// Radix select. A block finds the `keep` least items of a part of a row, one byte at a time, and writes them in any
// order. The bytes of the position follow those of the key, which settles ties.

template <class Visit> INLINE void for_each_item(const Rows &rows, i64 row, u32 start, u32 end, Visit visit) {
  constexpr u32 BATCH = 8;
  for (u32 first = start + threadIdx.x; first < end; first += BATCH * THREADS) {
    Item items[BATCH];
#pragma unroll
    for (u32 turn = 0; turn < BATCH; ++turn) items[turn] = rows.item(row, min(first + turn * THREADS, end - 1));
#pragma unroll
    for (u32 turn = 0; turn < BATCH; ++turn)
      if (first + turn * THREADS < end) visit(items[turn]);
  }
}

INLINE void select_least(const Rows rows, u32 span, u32 keep, i64 survivors_per_row, Item *survivors) {
  __shared__ u32 counts[256], chosen, still_wanted, in_chosen, written;
  const u32 parts = blocks_of(rows.length, span), part = blockIdx.x % parts, start = part * span;
  const u32 end = min(start + span, (u32)rows.length);
  const i64 row = blockIdx.x / parts;
  Item last = {0, 0}, known = {0, 0};  // The leading bytes of the last survivor, and a mask of those that are found.
  if (threadIdx.x == 0) written = 0;
  for (u32 byte = 0, wanted = keep, among = end - start; wanted < among; ++byte) {
    const bool of_key = byte < sizeof(Key);
    const u32 shift = 8 * (sizeof(Key) + (of_key ? 0 : 4) - 1 - byte);
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    __syncthreads();
    for_each_item(rows, row, start, end, [&](Item item) {
      if ((item.key & known.key) == last.key && (item.position & known.position) == last.position)
        atomicAdd(&counts[(of_key ? item.key : item.position) >> shift & 255], 1u);
    });
    __syncthreads();
    if (threadIdx.x < 32) {
      u32 own[8], total = 0;
#pragma unroll
      for (u32 at = 0; at < 8; ++at) total += own[at] = counts[8 * threadIdx.x + at];
      u32 before = within_warp<32, Sum>(total).before;
#pragma unroll
      for (u32 at = 0; at < 8; before += own[at++])
        if (before < wanted && wanted <= before + own[at])
          chosen = 8 * threadIdx.x + at, still_wanted = wanted - before, in_chosen = own[at];
    }
    __syncthreads();
    wanted = still_wanted, among = in_chosen;
    if (of_key) last.key |= (Key)chosen << shift, known.key |= (Key)255 << shift;
    else last.position |= chosen << shift, known.position |= 255u << shift;
  }
  __syncthreads();
  for_each_item(rows, row, start, end, [&](Item item) {
    const Key key = item.key & known.key;
    if (key < last.key || (key == last.key && (item.position & known.position) <= last.position))
      survivors[row * survivors_per_row + part * keep + atomicAdd(&written, 1u)] = item;
  });
}

// LSD radix sort, with three kernels for each byte of the key. A block has one thread for each of a byte's 256 values.
// `counts` is [row, value, tile], and `totals` is [row, value].

template <u32 ITEMS> INLINE void count_digits(const Rows rows, u32 shift, u32 *counts) {
  __shared__ u32 seen[256];
  const u32 tiles = blocks_of(rows.length, 256 * ITEMS), tile = blockIdx.x % tiles, start = tile * 256 * ITEMS;
  const i64 row = blockIdx.x / tiles;
  seen[threadIdx.x] = 0;
  __syncthreads();
  for_each_item(rows, row, start, min(start + 256 * ITEMS, rows.count(row)), [&](Item item) {
    atomicAdd(&seen[item.key >> shift & 255], 1u);
  });
  __syncthreads();
  counts[(row * 256 + threadIdx.x) * tiles + tile] = seen[threadIdx.x];
}

INLINE void scan_counts(u32 tiles, u32 *counts, u32 *totals) {
  counts += (i64)blockIdx.x * tiles;
  u32 total = 0;
  for (u32 first = 0; first < tiles; first += 256) {
    const u32 tile = first + threadIdx.x;
    const Prefix<u32> found = within_group<256, Sum>(tile < tiles ? counts[tile] : 0);
    if (tile < tiles) counts[tile] = total + found.before;
    total += found.total;
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

// Sorts a tile by one byte in shared memory, so that the items of each value leave it as one run of addresses.
template <u32 ITEMS> INLINE void distribute(
    const Rows rows, u32 shift, const u32 *counts, const u32 *totals, bool is_last, u32 keep, Item *moved,
    Position *order) {
  constexpr u32 TILE = 256 * ITEMS;
  __shared__ Item sorted[TILE];
  __shared__ u32 seen[8][256], offsets[256];
  const u32 tiles = blocks_of(rows.length, TILE), tile = blockIdx.x % tiles, start = tile * TILE, warp = threadIdx.x / 32;
  const i64 row = blockIdx.x / tiles;
  const u32 end = rows.count(row);
  if (start >= end) return;
  const auto digit_of = [&](Item item) -> u32 { return item.key >> shift & 255; };
  Item items[ITEMS];
  u32 ranks[ITEMS];
#pragma unroll
  for (u32 at = 0; at < ITEMS; ++at)
    items[at] = rows.padded(row, start + (warp * ITEMS + at) * 32 + threadIdx.x % 32, end);
  const u32 in_earlier_tiles = counts[(row * 256 + threadIdx.x) * tiles + tile], in_row = totals[row * 256 + threadIdx.x];
#pragma unroll
  for (u32 other = 0; other < 8; ++other) seen[other][threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (u32 at = 0; at < ITEMS; ++at) {
    const u32 digit = digit_of(items[at]);
    u32 alike = ~0u;
#pragma unroll
    for (u32 bit = 1; bit < 256; bit *= 2) alike &= __ballot_sync(~0u, digit & bit) ^ (digit & bit ? 0 : ~0u);
    ranks[at] = seen[warp][digit] + __popc(alike & earlier_lanes());
    __syncwarp();
    if (!(alike & earlier_lanes())) seen[warp][digit] = ranks[at] + __popc(alike);
    __syncwarp();
  }
  __syncthreads();
  u32 of_warps[8], in_tile = 0;
#pragma unroll
  for (u32 other = 0; other < 8; ++other) in_tile += of_warps[other] = seen[other][threadIdx.x];
  u32 place = within_group<256, Sum>(in_tile).before;
  offsets[threadIdx.x] = within_group<256, Sum>(in_row).before + in_earlier_tiles - place;
#pragma unroll
  for (u32 other = 0; other < 8; place += of_warps[other++]) seen[other][threadIdx.x] = place;
  __syncthreads();
#pragma unroll
  for (u32 at = 0; at < ITEMS; ++at) sorted[seen[warp][digit_of(items[at])] + ranks[at]] = items[at];
  __syncthreads();
#pragma unroll
  for (u32 turn = 0; turn < ITEMS; ++turn) {
    const u32 at = turn * 256 + threadIdx.x;
    if (start + at >= end) break;
    const Item item = sorted[at];
    const u32 target = offsets[digit_of(item)] + at;
    if (!is_last) moved[row * rows.length + target] = item;
    else if (target < keep) order[row * keep + target] = item.position;
  }
}

// For sorted rows: where a run of equal keys below `limit` starts, `ends` gets its end. Elsewhere it gets 0.
INLINE void find_runs(const Key *keys, const Position *order, u32 total, u32 length, Key limit, Position *ends) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, at = thread % length;
  if (thread >= total) return;
  keys += thread - at, order += thread - at;
  const Key key = keys[order[at]];
  const auto in_run = [&](u32 other) { return other < length && keys[order[other]] == key; };
  u32 end = 0;
  if (key < limit && !(at && in_run(at - 1))) {
    u32 last = at, step = 1;
    for (; in_run(last + step); step *= 2) last += step;
    while (step /= 2) last += in_run(last + step) ? step : 0;
    end = last + 1;
  }
  ends[thread] = end;
}
