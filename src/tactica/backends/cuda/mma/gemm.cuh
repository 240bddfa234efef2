// DOWN by ACROSS warps each compute WARP_ROWS by WARP_COLUMNS results, taking CHUNKS times 16 bytes of depth at a step.
constexpr int THREADS = 32 * DOWN * ACROSS, TILE_ROWS = DOWN * WARP_ROWS, TILE_COLUMNS = ACROSS * WARP_COLUMNS;
constexpr int STAGE = (TILE_ROWS + TILE_COLUMNS) * CHUNKS, PASS = THREADS / CHUNKS;
constexpr int A_COPIES = (TILE_ROWS + PASS - 1) / PASS, B_COPIES = (TILE_COLUMNS + PASS - 1) / PASS;

// The tensor cores give a thread columns 2q and 2q + 1 of every 8. This order of B's rows makes those neighbours.
INLINE int column_in_row(int row) {
  return row / (4 * LANES) * (4 * LANES) + row % 8 / 2 * LANES + row % (4 * LANES) / 8 * 2 + row % 2;
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = threadIdx.x % CHUNKS, own = threadIdx.x / CHUNKS;
  const int top = warp / ACROSS * WARP_ROWS, left = warp % ACROSS * WARP_COLUMNS;
  const Tile tile = locate(blockIdx.x, ARGUMENTS);
  Copy copies[A_COPIES + B_COPIES];
  auto copy = [&](int step, int stage, bool starting) {
#pragma unroll
    for (int i = 0; i < A_COPIES + B_COPIES; ++i) {
      const bool is_a = i < A_COPIES;
      const int row = own + (is_a ? i : i - A_COPIES) * PASS, rows = is_a ? TILE_ROWS : TILE_COLUMNS;
      if (rows % PASS && row >= rows) continue;
      Chunk *target = memory + stage * STAGE + (is_a ? 0 : TILE_ROWS * CHUNKS) + swizzled<CHUNKS>(row, chunk);
      if (!starting) copies[i].end(target);
      else if (is_a) copies[i].start(target, origin_a(tile.batch, tile.row + row, step * CHUNKS + chunk, ARGUMENTS));
      else copies[i].start(target, origin_b(tile.batch, tile.column + column_in_row(row), step * CHUNKS + chunk, ARGUMENTS));
    }
  };
  wait_for_previous();
  let_next_start();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < STEPS) copy(step, step, true), copy(step, step, false);
    commit_copies();
  }

  Accumulator sums[WARP_ROWS / 16][WARP_COLUMNS / 2] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, free = STAGES - 1; step < STEPS; ++step, free = stage, stage = (stage + 1) % STAGES) {
    wait_copies<STAGES - 2>();
    const bool more = step + STAGES - 1 < STEPS;
    if (more) copy(step + STAGES - 1, free, true);
    commit_copies();
    const Chunk *a = memory + stage * STAGE, *b = a + TILE_ROWS * CHUNKS;
#pragma unroll
    for (int k = 0; k < CHUNKS; k += 2) {
      Chunk rows[WARP_ROWS / 16];
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) rows[m] = fragments(a + 16 * m * CHUNKS + swizzled<CHUNKS>(top + lane % 16, k + lane / 16));
#pragma unroll
      for (int n = 0; n < WARP_COLUMNS / 16; ++n) {
        const Chunk columns = fragments(b + 16 * n * CHUNKS + swizzled<CHUNKS>(left + lane / 16 * 8 + lane % 8, k + lane / 8 % 2));
#pragma unroll
        for (int m = 0; m < WARP_ROWS / 16; ++m) {
          multiply(sums[m] + 8 * n, rows[m], columns.w[0], columns.w[1]);
          multiply(sums[m] + 8 * n + 4, rows[m], columns.w[2], columns.w[3]);
        }
      }
    }
    if (more) copy(step + STAGES - 1, free, false);
  }

#pragma unroll
  for (int group = 0; group < WARP_COLUMNS / (4 * LANES); ++group) {
    const int first = tile.row + top + lane / 4, column = (tile.column + left) / LANES + 4 * group + lane % 4;
    Epilogue epilogues[WARP_ROWS / 8];
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 8; ++m) epilogues[m].load(tile.batch, first + 8 * m, column, ARGUMENTS);
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 8; ++m) {
      Accumulator result[LANES];
#pragma unroll
      for (int i = 0; i < LANES; ++i) result[i] = sums[m / 2][(group * LANES / 2 + i / 2) * 4 + m % 2 * 2 + i % 2];
      epilogues[m].finish(result, tile.batch, first + 8 * m, column, ARGUMENTS);
    }
  }
}
