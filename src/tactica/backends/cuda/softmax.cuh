// Written as `?:`, a run of these may become a branch, and shuffles in its two arms would wait for each other.
INLINE float choose(int condition, float a, float b) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; selp.f32 %0, %2, %3, p; }" : "=f"(chosen) : "r"(condition), "f"(a), "f"(b));
  return chosen;
}

// A warp's running softmax over 16 queries, in the tensor cores' layout: a thread has two rows, and two of every eight
// columns. The weighted sums are PIECES pieces of COLUMNS columns.
template <int PIECES, int COLUMNS> struct Softmax {
  float sums[PIECES][COLUMNS / 2] = {}, peaks[2], totals[2] = {};
  int batch, top, quad;
  Score inputs[KEYS / 4];

  INLINE static float lowest() { return float_of_bits(0xff800000u); }
  INLINE Softmax(int batch, int first_row) : batch(batch), top(first_row + threadIdx.x % 32 / 4), quad(threadIdx.x % 4) {
    peaks[0] = peaks[1] = lowest();
  }

  INLINE void load(int start, PARAMETERS) {
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; ++pair)
      inputs[pair].load(batch, top + pair % 2 * 8, start / 2 + pair / 2 * 4 + quad, ARGUMENTS);
  }

  // Whether the keys from `start` on can change nothing in the block. All of its threads must ask.
  INLINE bool is_complete(int start, int first_masked) const {
    return IS_CAUSAL && start >= first_masked && __syncthreads_and(fminf(peaks[0], peaks[1]) > NEGLIGIBLE_ABOVE);
  }

  // Turns products into packed weights, and scales the sums so far to match them.
  INLINE void update(float (&scores)[KEYS / 2], int (&weights)[KEYS / 4], int start, PARAMETERS) {
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; ++pair)
      inputs[pair].finish(scores + 2 * pair, batch, top + pair % 2 * 8, start / 2 + pair / 2 * 4 + quad, ARGUMENTS);
    if (KEY_COUNT % KEYS && start + KEYS > KEY_COUNT) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        if (i / 4 * 8 + i % 2 >= KEY_COUNT - start - 2 * quad) scores[i] = lowest();
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = peaks[row], odd = lowest();
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float peak = fmaxf(even, odd);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      // The peak is subtracted before anything is scaled, since a mask may be close to the largest float.
      const float shift = peak == lowest() ? 0 : peak, decay = fast_exp(peaks[row] - shift);
      peaks[row] = peak, even = totals[row] * decay, odd = 0;
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4) {
        even += scores[i] = fast_exp(scores[i] - shift);
        odd += scores[i + 1] = fast_exp(scores[i + 1] - shift);
      }
      totals[row] = even + odd;
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
        for (int i = 2 * row; i < COLUMNS / 2; i += 4) sums[piece][i] *= decay, sums[piece][i + 1] *= decay;
    }
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; ++pair) weights[pair] = PAIR(scores[2 * pair], scores[2 * pair + 1]);
  }

  // Every shuffle comes before the first store, whose branch the compiler might otherwise copy them into.
  INLINE void store(PARAMETERS) {
    constexpr int GROUPS = PIECES * COLUMNS / 32;
    float results[2][GROUPS][8];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = totals[row] + __shfl_xor_sync(~0u, totals[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const float scale = fast_reciprocal(total);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        float *result = results[row][group];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float sum = sums[group * 32 / COLUMNS][group * 16 % (COLUMNS / 2) + i / 2 * 4 + 2 * row + i % 2];
          result[i] = ZERO_NANS ? choose(total > 0, sum * scale, 0) : sum * scale;
        }
        // Four threads trade pairs until each has eight neighbouring columns.
#pragma unroll
        for (int bit = 1; bit <= 2; ++bit)
#pragma unroll
          for (int i = 0; i < 8; ++i)
            if (!(i & 2 * bit)) {
              const float got = __shfl_xor_sync(~0u, choose(quad & bit, result[i], result[i + 2 * bit]), bit);
              result[i] = choose(quad & bit, got, result[i]);
              result[i + 2 * bit] = choose(quad & bit, result[i + 2 * bit], got);
            }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Epilogue epilogues[GROUPS];
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) epilogues[group].load(batch, top + 8 * row, 4 * group + quad, ARGUMENTS);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group)
        epilogues[group].finish(results[row][group], batch, top + 8 * row, 4 * group + quad, ARGUMENTS);
    }
  }
};
