// The statistics of a thread's rows of a GEMM's A, from the sums that the GEMM before stored for each block of columns.
// Four neighbouring threads have the same rows, and share the blocks out.
template <int ROWS, class RowOf> INLINE void gather_statistics(float (&statistics)[ROWS][3], RowOf row_of, PARAMETERS) {
  float sums[ROWS][2] = {};
#pragma unroll 8
  for (int first = 0; first < MOMENT_BLOCKS; first += 4) {
    const int block = first + threadIdx.x % 4;
    const bool exists = MOMENT_BLOCKS % 4 == 0 || block < MOMENT_BLOCKS;
#pragma unroll
    for (int own = 0; own < ROWS; ++own) {
      const Words<2> found = moments_of(exists ? block : 0, row_of(own), ARGUMENTS);
#pragma unroll
      for (int i = 0; i < 2; ++i) sums[own][i] += exists ? float_of_bits(found.w[i]) : 0;
    }
  }
#pragma unroll
  for (int own = 0; own < ROWS; ++own) {
    const float mean = quad_sum(sums[own][0]) * (1.0f / K_EXTENT), mean_square = quad_sum(sums[own][1]) * (1.0f / K_EXTENT);
    statistics[own][0] = mean, statistics[own][1] = nan_max(fmaf(-mean, mean, mean_square), 0), statistics[own][2] = mean_square;
  }
}
