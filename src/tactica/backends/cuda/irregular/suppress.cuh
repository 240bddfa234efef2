// Greedy non-maximum suppression. One block sweeps each task's candidates, best first, THREADS at a time.
//
// Most of the work is to test a candidate against the boxes kept from earlier groups. For the first `masked`
// candidates the whole card can do that beforehand, against every earlier candidate, into a bit mask of
// [task, earlier / 32, candidate]. `masked` is a multiple of the sweep's group, and at most MOST_MASKED.

#define LESSER fminf
#define GREATER fmaxf

struct alignas(16) Box { float fields[FIELDS]; };

constexpr int UNROLLED = IS_ROTATED ? 1 : 8;

struct Task {
  const Box *boxes;
  const Position *order;
  u32 count;
  float threshold;

  INLINE Task(u32 task, const float *all_boxes, const Position *orders, const Position *counts, const float *overlap,
              i64 length, i64 ranked, u32 classes)
      : boxes((const Box *)all_boxes + task / classes * length), order(orders + task * ranked),
        count(min((i64)counts[task], ranked)), threshold(*overlap) {}

  INLINE bool overlaps(Box one, Box other) const {
    const float *a = one.fields, *b = other.fields, above = threshold;
    OVERLAPS  // See backends/box_iou.py.
    return overlaps;
  }

  INLINE u32 overlapped(Box own, const Box *others) const {
    u32 bits = 0;
#pragma unroll UNROLLED
    for (u32 at = 0; at < 32; ++at) bits |= (u32)overlaps(own, others[at]) << at;
    return bits;
  }
};

// A block tests THREADS candidates against as many earlier ones. Its task is blockIdx.x / (masked / THREADS)^2.
template <u32 GROUP> INLINE void mask_overlaps(const Task task, u32 masked, u32 *mask) {
  __shared__ Box earlier[THREADS];
  const u32 tiles = masked / THREADS, first = blockIdx.x % tiles * THREADS, start = blockIdx.x / tiles % tiles * THREADS;
  if (start >= task.count || first >= start / GROUP * GROUP) return;
  const u32 candidate = start + threadIdx.x;
  earlier[threadIdx.x] = task.boxes[task.order[first + threadIdx.x]];
  const Box own = task.boxes[task.order[min(candidate, task.count - 1)]];
  __syncthreads();
  mask += ((i64)(blockIdx.x / tiles / tiles) * (masked / 32) + first / 32) * masked + candidate;
  for (u32 word = 0; word < THREADS / 32; ++word) mask[word * masked] = task.overlapped(own, earlier + 32 * word);
}

INLINE void sweep(
    const Task task, i64 wanted, i64 most, u32 masked, const u32 *mask, Position *kept, Position *kept_counts) {
  __shared__ Box group[THREADS];
  __shared__ u32 winners[THREADS / 32], kept_bits[MOST_MASKED / 32 + 1];
  const u32 limit = max(min(wanted, most), (i64)0), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  mask += (i64)blockIdx.x * (masked / 32) * masked, kept += blockIdx.x * most;
  u32 taken = 0;
  for (u32 start = 0; start < task.count && taken < limit; start += THREADS) {
    const u32 candidate = start + threadIdx.x;
    const Position number = task.order[min(candidate, task.count - 1)];
    const Box own = task.boxes[number];
    bool alive = candidate < task.count;
    if (start < masked) {
      u32 hits = 0;
      if (alive) {
#pragma unroll 16
        for (u32 word = 0; word < start / 32; ++word) hits |= mask[word * masked + candidate] & kept_bits[word];
      }
      alive &= !hits;
    } else {
      for (u32 first = 0; first < taken; first += THREADS) {
        __syncthreads();
        if (first + threadIdx.x < taken) group[threadIdx.x] = task.boxes[kept[first + threadIdx.x]];
        __syncthreads();
        const u32 held = min(taken - first, (u32)THREADS);
        for (u32 at = 0; alive && at < held; ++at) alive = !task.overlaps(own, group[at]);
      }
    }
    __syncthreads();
    group[threadIdx.x] = own;
    __syncthreads();
    const u32 suppressors = alive ? task.overlapped(own, group + 32 * warp) & earlier_lanes() : 0;
    // The warps settle their candidates in turn, and the later ones test theirs against the winners.
    for (u32 turn = 0; turn < THREADS / 32 && start + 32 * turn < task.count && taken < limit; ++turn) {
      if (warp == turn) {
        // Each round settles at least one more lane, and only the greedy answer is left unchanged by a round.
        u32 wins = __ballot_sync(~0u, alive);
        for (u32 before = 0; wins != before;) before = wins, wins = __ballot_sync(~0u, alive && !(suppressors & before));
        const u32 place = taken + __popc(wins & earlier_lanes());
        if (wins >> lane & 1 && place < limit) kept[place] = number;
        if (lane == 0) winners[turn] = wins;
        if (lane == 0 && start < masked) kept_bits[start / 32 + turn] = wins;
      }
      __syncthreads();
      taken += __popc(winners[turn]);
      if (warp > turn)
        for (u32 rest = winners[turn]; alive && rest; rest &= rest - 1)
          alive = !task.overlaps(own, group[32 * turn + __ffs(rest) - 1]);
    }
  }
  if (threadIdx.x == 0) kept_counts[blockIdx.x] = min(taken, limit);
}
