// DOWN by ACROSS warps each compute WARP_ROWS by WARP_COLUMNS results, taking CHUNKS times 16 bytes of K at a step.
constexpr int THREADS = 32 * DOWN * ACROSS, TILE_ROWS = DOWN * WARP_ROWS, TILE_COLUMNS = ACROSS * WARP_COLUMNS;
constexpr int STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * CHUNKS * sizeof(Chunk), PASS = THREADS / CHUNKS;
constexpr int A_COPIES = (TILE_ROWS + PASS - 1) / PASS, B_COPIES = (TILE_COLUMNS + PASS - 1) / PASS;
constexpr int ROW_FRAGMENTS = WARP_ROWS / 16, COLUMN_FRAGMENTS = WARP_COLUMNS / 16;
constexpr int COPIES = A_COPIES + B_COPIES, MMAS = CHUNKS / 2;
// A step's copies are spread over its MMAs, unless those are too few or too short to hide their latency.
constexpr int SLICES = STAGES > 2 && WARP_ROWS * WARP_COLUMNS > 2048 ? MMAS : 1;
// Where several blocks share an SM they hide each other's loads, and a second set of fragments would cost one of them.
constexpr bool LOADS_AHEAD = WARP_ROWS * WARP_COLUMNS > 2048 || (WARP_ROWS * WARP_COLUMNS <= 1024 && CHUNKS >= 8);

// The tensor cores give a thread columns 2q and 2q + 1 of every 8. This order of B's rows makes those neighbours.
INLINE int column_in_row(int row) {
  return row / (4 * LANES) * (4 * LANES) + row % 8 / 2 * LANES + row % (4 * LANES) / 8 * 2 + row % 2;
}

// Tiles run down bands of BAND columns, so that those which run together share their operands in L2.
INLINE u32 in_bands(u32 position, u32 rows, u32 columns) {
  const u32 own = position % (rows * columns), first = own / (rows * BAND) * BAND;
  const u32 within = own - first * rows, width = min(columns - first, (u32)BAND);
  return position - own + within / width * columns + first + within % width;
}

// A warp's operands for one MMA of 32 bytes of K.
struct Fragments {
  Chunk rows[ROW_FRAGMENTS], columns[COLUMN_FRAGMENTS];

  INLINE void round() {
#pragma unroll
    for (int i = 0; i < 4 * (ROW_FRAGMENTS + COLUMN_FRAGMENTS); ++i) {
      u32 &word = (i / 4 < ROW_FRAGMENTS ? rows[i / 4] : columns[i / 4 - ROW_FRAGMENTS]).w[i % 4];
      word = rounded_to_tf32(word);
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = threadIdx.x % CHUNKS, own = threadIdx.x / CHUNKS;
  const int top = warp / ACROSS * WARP_ROWS, left = warp % ACROSS * WARP_COLUMNS;
  const Tile tile = locate(BAND > 1 ? in_bands(blockIdx.x, ROW_TILES, COLUMN_TILES) : blockIdx.x, ARGUMENTS);
  // A stage is named by its offset in bytes. Rows that lie a multiple of 8 apart are swizzled alike.
  auto in_stage = [&](int stage, int own_chunk, int rows_on) { return (Chunk *)((char *)(memory + own_chunk) + stage) + rows_on * CHUNKS; };
  Copy copies[COPIES];
  // Starts or ends some of a thread's copies for a step. Those of A come first.
  auto copy = [&](int step, int stage, int first, int last, bool starting) {
#pragma unroll
    for (int i = first; i < last; ++i) {
      const bool is_a = i < A_COPIES;
      const int on = (is_a ? i : i - A_COPIES) * PASS, row = own + on, at = step * CHUNKS + chunk;
      const int rows = is_a ? TILE_ROWS : TILE_COLUMNS;
      const bool is_wanted = step < STEPS && (on + PASS <= rows || row < rows);
      Chunk *target = in_stage(stage, swizzled<CHUNKS>(own, chunk), on + (is_a ? 0 : TILE_ROWS));
      if (!starting) { if (is_wanted) copies[i].end(target); }
      else if (is_a) copies[i].start_if(is_wanted, target, origin_a(tile.batch, tile.row + row, at, ARGUMENTS));
      else copies[i].start_if(is_wanted, target, origin_b(tile.batch, tile.column + column_in_row(row), at, ARGUMENTS));
    }
  };
  Fragments now, next;
  auto load = [&](int stage, int k) {
    const int a = swizzled<CHUNKS>(top + lane % 16, 2 * k + lane / 16);
    const int b = swizzled<CHUNKS>(left + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
    next.rows[0] = fragments(in_stage(stage, a, 0));
#pragma unroll
    for (int n = 0; n < COLUMN_FRAGMENTS; ++n) next.columns[n] = fragments(in_stage(stage, b, TILE_ROWS + 16 * n));
#pragma unroll
    for (int m = 1; m < ROW_FRAGMENTS; ++m) next.rows[m] = fragments(in_stage(stage, a, 16 * m));
  };

  constexpr int LATE_COPIES = EARLY_WEIGHTS ? A_COPIES : COPIES;
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) copy(step, step * STAGE_BYTES, LATE_COPIES, COPIES, true);
  wait_for_previous();
  let_next_start();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) {
    copy(step, step * STAGE_BYTES, 0, LATE_COPIES, true), copy(step, step * STAGE_BYTES, 0, LATE_COPIES, false);
    commit_copies();
  }
  const int first = tile.row + top + lane / 4;
#if MOMENT_BLOCKS
  // A large tile has no registers to spare until its last MMA.
  BlockMoments<WARP_ROWS / 8, false> moments;
  auto gather = [&] { moments.load([&](int m) { return first + 8 * m; }, ARGUMENTS); };
  if (WARP_ROWS <= 32) gather();
#endif
  wait_copies<STAGES - 2>();
  int stage = 0, free = (STAGES - 1) * STAGE_BYTES;
  load(stage, 0);
  copy(STAGES - 1, free, 0, COPIES / SLICES, true);

  // The barrier between two steps comes before the last MMA, whose fragments are in registers by then. Its stage
  // is thus free an MMA sooner, and the tensor cores have work while the next step's first fragments are loaded.
  Accumulator acc[ROW_FRAGMENTS][WARP_COLUMNS / 2] = {};
#pragma unroll 1
  for (int step = 0; step < STEPS;) {
#pragma unroll
    for (int k = 1; k <= MMAS; ++k) {
      now = next;
      if (IS_TF32) now.round();
      if (k == MMAS) {
        copy(step + STAGES - 1, free, 0, COPIES, false);
        commit_copies();
        wait_copies<STAGES - 2>();
        ++step, free = stage, stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
      }
      const int slice = k % MMAS;
      if (LOADS_AHEAD) load(stage, slice);
      if (slice < SLICES) copy(step + STAGES - 1, free, COPIES * slice / SLICES, COPIES * (slice + 1) / SLICES, true);
#pragma unroll
      for (int m = 0; m < ROW_FRAGMENTS; ++m) {
#pragma unroll
        for (int i = 0; i < 2 * COLUMN_FRAGMENTS; ++i) {
          const int n = m % 2 ? 2 * COLUMN_FRAGMENTS - 1 - i : i;  // To and fro, so that neighbours share an operand.
          multiply(acc[m] + 4 * n, now.rows[m], now.columns[n / 2].w[n % 2 * 2], now.columns[n / 2].w[n % 2 * 2 + 1]);
        }
      }
      if (!LOADS_AHEAD) load(stage, slice);
    }
  }

#if MOMENT_BLOCKS
  if (WARP_ROWS > 32) gather();
  float statistics[WARP_ROWS / 8][3];
  moments.finish(statistics);
#endif
  u32 largest = 0;
#pragma unroll
  for (int group = 0; group < WARP_COLUMNS / (4 * LANES); ++group) {
    const int column = (tile.column + left) / LANES + 4 * group + lane % 4;
    Epilogue epilogues[WARP_ROWS / 8];
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 8; ++m) epilogues[m].load(tile.batch, first + 8 * m, column, ARGUMENTS);
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 8; ++m) {
      Accumulator result[LANES + 3];
#if MOMENT_BLOCKS
#pragma unroll
      for (int i = 0; i < 3; ++i) result[LANES + i] = statistics[m][i];
#endif
#pragma unroll
      for (int i = 0; i < LANES; ++i) result[i] = acc[m / 2][(group * LANES / 2 + i / 2) * 4 + m % 2 * 2 + i % 2];
      epilogues[m].finish(result, largest, tile.batch, first + 8 * m, column, ARGUMENTS);
    }
  }
  watch_tile(largest, ARGUMENTS);
}
