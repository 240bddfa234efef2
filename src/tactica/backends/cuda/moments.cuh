// The statistics of one row of a GEMM's A, of which each of four neighbouring threads sees a quarter.
// A thread sums its values' distances from its first one, so that a mean far from 0 costs no digits.
struct Moments {
  float origin = 0, sum = 0, squares = 0;

  template <int N> INLINE void add(Words<N> pairs, bool is_first) {
    if (IS_CENTRED && is_first) origin = WIDEN((u16)pairs.w[0]);
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const float value = WIDEN((u16)(pairs.w[i / 2] >> i % 2 * 16)), distance = IS_CENTRED ? value - origin : value;
      if (IS_CENTRED) sum += distance;
      squares = fmaf(distance, distance, squares);
    }
  }

  // Gives the mean, the variance and the mean square, in the order in which an epilogue takes them.
  INLINE void finish(float (&statistics)[3]) const {
    const float shift = sum * (4.0f / K_EXTENT), mean = IS_CENTRED ? quad_sum(origin + shift) / 4 : 0;
    const float apart = origin + shift - mean, own = IS_CENTRED ? squares - sum * shift + K_EXTENT / 4 * apart * apart : squares;
    const float variance = nan_max(quad_sum(own) * (1.0f / K_EXTENT), 0);
    statistics[0] = mean, statistics[1] = variance, statistics[2] = fmaf(mean, mean, variance);
  }
};
