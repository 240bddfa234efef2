// The statistics of a thread's rows of a GEMM's A, from the sums that the GEMM before stored for each block of columns.
// Four neighbouring threads have the same rows, and share the blocks out.
// With IS_HELD, `load` only starts the loads, so that the main loop hides their latency.
template <int ROWS, bool IS_HELD> struct BlockMoments {
  static constexpr int ROUNDS = (MOMENT_BLOCKS + 3) / 4, KEPT = IS_HELD ? ROUNDS : 1, UNROLLED = IS_HELD ? ROUNDS : 8;
  float sums[KEPT][ROWS][2];

  template <class RowOf> INLINE void load(RowOf row_of, PARAMETERS) {
#pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) sums[0][i / 2][i % 2] = 0;
#pragma unroll UNROLLED
    for (int round = 0; round < ROUNDS; ++round) {
      const int block = 4 * round + threadIdx.x % 4;
#pragma unroll
      for (int own = 0; own < ROWS; ++own) {
        Words<2> found = {};
        if (MOMENT_BLOCKS % 4 == 0 || block < MOMENT_BLOCKS) found = moments_of(block, row_of(own), ARGUMENTS);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (IS_HELD) sums[round % KEPT][own][i] = float_of_bits(found.w[i]);
          else sums[0][own][i] += float_of_bits(found.w[i]);
        }
      }
    }
  }

  INLINE void finish(float (&statistics)[ROWS][3]) {
#pragma unroll
    for (int own = 0; own < ROWS; ++own) {
      float sum = sums[0][own][0], squares = sums[0][own][1];
#pragma unroll
      for (int round = 1; round < KEPT; ++round) sum += sums[round][own][0], squares += sums[round][own][1];
      const float mean = quad_sum(sum) * (1.0f / K_EXTENT), mean_square = quad_sum(squares) * (1.0f / K_EXTENT);
      statistics[own][0] = mean, statistics[own][1] = nan_max(fmaf(-mean, mean, mean_square), 0), statistics[own][2] = mean_square;
    }
  }
};
