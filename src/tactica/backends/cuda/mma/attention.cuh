// Each of WARPS warps takes 16 queries through the keys, KEYS at a time. V arrives while K is used, and the reverse.
constexpr int THREADS = 32 * WARPS, TILE_ROWS = 16 * WARPS;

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
  Chunk *q = memory, *k = q + TILE_ROWS * HEAD_CHUNKS, *v = k + KEYS * HEAD_CHUNKS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Tile tile = locate(blockIdx.x, ARGUMENTS);
  auto copy_keys = [&](int start) {
    copy_rows<KEYS, HEAD_CHUNKS>(k, [&](int row, int chunk) { return origin_k(tile.batch, start + row, chunk, ARGUMENTS); });
  };
  wait_for_previous();
  let_next_start();
  copy_rows<TILE_ROWS, HEAD_CHUNKS>(q, [&](int row, int chunk) { return origin_q(tile.batch, tile.row + row, chunk, ARGUMENTS); });
  const KeySpan span = key_span<TILE_ROWS>(tile, ARGUMENTS);
  copy_keys(span.begin);

  Softmax<WIDTH_CHUNKS * 8> softmax(tile.batch, tile.row + warp * 16, ARGUMENTS);
#pragma unroll 1
  for (int start = span.begin; start < span.end; start += KEYS) {
    softmax.prefetch(start, ARGUMENTS);
    wait_copies<0>();
    copy_rows<KEYS, WIDTH_CHUNKS>(v, [&](int row, int chunk) { return origin_v(tile.batch, start + row, chunk, ARGUMENTS); });
    float scores[KEYS / 2] = {};
#pragma unroll
    for (int at = 0; at < HEAD_CHUNKS; at += 2) {
      const Chunk rows = fragments(q + swizzled<HEAD_CHUNKS>(warp * 16 + lane % 16, at + lane / 16));
#pragma unroll
      for (int n = 0; n < KEYS / 16; ++n) {
        const Chunk keys = fragments(k + 16 * n * HEAD_CHUNKS + swizzled<HEAD_CHUNKS>(lane / 16 * 8 + lane % 8, at + lane / 8 % 2));
        multiply(scores + 8 * n, rows, keys.w[0], keys.w[1]);
        multiply(scores + 8 * n + 4, rows, keys.w[2], keys.w[3]);
      }
    }
    int weights[KEYS / 4];
    softmax.exponentiate(scores, start, ARGUMENTS);
    if (start != span.begin) softmax.rescale();
    softmax.pack(scores, weights);
    wait_copies<0>();
    if (start + KEYS < span.end) copy_keys(start + KEYS);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      const int *own = weights + 4 * step;
      const Chunk rows = {{(u32)own[0], (u32)own[1], (u32)own[2], (u32)own[3]}};
#pragma unroll
      for (int at = 0; at < WIDTH_CHUNKS; at += 2) {
        const Chunk values = transposed_fragments(v + 16 * step * WIDTH_CHUNKS + swizzled<WIDTH_CHUNKS>(lane % 16, at + lane / 16));
        multiply(softmax.output + 4 * at, rows, values.w[0], values.w[1]);
        multiply(softmax.output + 4 * at + 4, rows, values.w[2], values.w[3]);
      }
    }
  }
  softmax.store(ARGUMENTS);
}
