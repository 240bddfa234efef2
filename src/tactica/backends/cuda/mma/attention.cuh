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
  softmax.prefetch(span.begin, ARGUMENTS);
#pragma unroll 1
  for (int start = span.begin; start < span.end; start += KEYS) {
    wait_copies<0>();
    copy_rows<KEYS, WIDTH_CHUNKS>(v, [&](int row, int chunk) { return origin_v(tile.batch, start + row, chunk, ARGUMENTS); });
    float scores[KEYS / 2] = {};
    multiply_qk(scores, q, warp * 16 + lane % 16, k, lane);
    int weights[KEYS / 4];
    softmax.exponentiate(scores, start, start + KEYS, span.end, ARGUMENTS);
    if (start != span.begin) softmax.rescale();
    softmax.pack(scores, weights);
    wait_copies<0>();
    if (start + KEYS < span.end) copy_keys(start + KEYS);
    multiply_pv(softmax.output, weights, v, lane);
  }
  softmax.store(ARGUMENTS);
}
