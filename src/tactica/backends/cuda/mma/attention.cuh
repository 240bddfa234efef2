// Each of WARPS warps takes 16 queries through the keys, KEYS at a time. V arrives while K is used, and the reverse.
// With SPLIT_KV, so many warps share each 16 queries, take turns with the keys, and merge in shared memory.
constexpr int THREADS = 32 * WARPS * SPLIT_KV, TILE_ROWS = 16 * WARPS, STEP = KEYS * SPLIT_KV;

template <int ROWS, int CHUNKS, class Source> INLINE void copy_rows(Chunk *target, Source source) {
#pragma unroll
  for (int first = 0; first < ROWS * CHUNKS; first += THREADS) {
    const int row = (first + threadIdx.x) / CHUNKS, chunk = (first + threadIdx.x) % CHUNKS;
    if (ROWS * CHUNKS % THREADS == 0 || row < ROWS) {
      Copy copy;
      copy.start(target + swizzled<CHUNKS>(row, chunk), source(row, chunk));
      copy.end(target + swizzled<CHUNKS>(row, chunk));
    }
  }
  commit_copies();
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  Chunk *q = memory, *k = q + TILE_ROWS * HEAD_CHUNKS, *v = k + STEP * HEAD_CHUNKS;
  const int warp = threadIdx.x / 32 % WARPS, lane = threadIdx.x % 32, split = SPLIT_KV > 1 ? threadIdx.x / 32 / WARPS : 0;
  const Tile tile = locate(blockIdx.x, ARGUMENTS);
  auto copy_keys = [&](int start) {
    copy_rows<STEP, HEAD_CHUNKS>(k, [&](int row, int chunk) { return origin_k(tile.batch, start + row, chunk, ARGUMENTS); });
  };
  wait_for_previous();
  let_next_start();
  copy_rows<TILE_ROWS, HEAD_CHUNKS>(q, [&](int row, int chunk) { return origin_q(tile.batch, tile.row + row, chunk, ARGUMENTS); });
  const KeySpan span = key_span<TILE_ROWS>(tile, ARGUMENTS);
  const int begin = span.begin / STEP * STEP;
  auto has_keys = [&](int start) { return SPLIT_KV == 1 || start + split * KEYS < span.end; };
  copy_keys(begin);

  using Sums = Softmax<WIDTH_CHUNKS * 8>;
  Sums softmax(tile.batch, tile.row + warp * 16, ARGUMENTS);
  if (has_keys(begin)) softmax.prefetch(begin + split * KEYS, ARGUMENTS);
#pragma unroll 1
  for (int start = begin; start < span.end; start += STEP) {
    wait_copies<0>();
    copy_rows<STEP, WIDTH_CHUNKS>(v, [&](int row, int chunk) { return origin_v(tile.batch, start + row, chunk, ARGUMENTS); });
    int weights[KEYS / 4] = {};
    if (has_keys(start)) {
      float scores[KEYS / 2] = {};
      multiply_qk(scores, q, warp * 16 + lane % 16, k + split * KEYS * HEAD_CHUNKS, lane);
      softmax.exponentiate(scores, start + split * KEYS, start + split * KEYS + STEP, span.end, ARGUMENTS);
      if (start != begin) softmax.rescale();
      softmax.pack(scores, weights);
    }
    wait_copies<0>();
    if (start + STEP < span.end) copy_keys(start + STEP);
    if (has_keys(start)) multiply_pv(softmax.output, weights, v + split * KEYS * WIDTH_CHUNKS, lane);
  }
  if (SPLIT_KV > 1) {
    // The parts take the place of the operands.
    auto parts_of = [&](int other) { return (Sums::Part *)memory + ((other - 1) * WARPS + warp) * Sums::PART_COUNT * 32 + lane; };
    __syncthreads();
#pragma unroll
    for (int at = 0; at < Sums::PART_COUNT; ++at)
      if (split) parts_of(split)[32 * at] = softmax.part(at);
    __syncthreads();
    if (split) return;
#pragma unroll
    for (int other = 1; other < SPLIT_KV; ++other) softmax.merge(parts_of(other));
  }
  softmax.store(ARGUMENTS);
}
