// Written as `?:`, a run of these may become a branch, and shuffles in its two arms would wait for each other.
INLINE float choose(int condition, float a, float b) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; selp.f32 %0, %2, %3, p; }" : "=f"(chosen) : "r"(condition), "f"(a), "f"(b));
  return chosen;
}
INLINE float fast_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// The keys that a tile of ROWS queries must visit: whole tiles of keys, and at least one.
struct KeySpan { int begin, end; };
template <int ROWS> INLINE KeySpan key_span(Tile tile, PARAMETERS) {
  if (!HAS_RANGES) return {0, KEY_COUNT};
  int begin = KEY_COUNT - 1, end = 0;
#pragma unroll
  for (int row = 0; row < ROWS; row += QUERY_GROUP) {
    const KeyRanges ranges = key_ranges(tile.batch, tile.row + row, ARGUMENTS);
    begin = min(begin, ranges.begin), end = max(end, ranges.end);
  }
  begin = begin / KEYS * KEYS;
  return {begin, max(end, begin + 1)};
}

// Flash attention's online softmax for a warp's 16 queries, in the tensor cores' layout: a thread has two rows, and two
// of every eight columns. `output` holds the PV product so far.
template <int COLUMNS> struct Softmax {
  // A row's peak moves only when a score passes it by this much, so that `output` is seldom rescaled.
  static constexpr float SLACK = 5.5f;
  // Beyond this, scaling and subtracting in one FMA would lose digits. A mask may be close to the largest float.
  static constexpr float LARGE = 512;
  static constexpr float LOG2_E = 1.44269504f;
  float output[COLUMNS / 2] = {}, peaks[2], totals[2] = {}, decays[2];
  int batch, band, top, quad;
  KeyRanges ranges;
  Score inputs[KEYS / 16];

  INLINE static float lowest() { return float_of_bits(0xff800000u); }
  INLINE Softmax(int batch, int first_row, PARAMETERS)
      : batch(batch), band(first_row >> 4), top(first_row + threadIdx.x % 32 / 4), quad(threadIdx.x % 4),
        ranges(key_ranges(batch, first_row, ARGUMENTS)) {
    peaks[0] = peaks[1] = lowest();
  }

  // Starts the loads of a bias, where every tile has one. A kernel calls it only for its first tile.
  INLINE void prefetch(int start, PARAMETERS) {
#pragma unroll
    for (int block = 0; block < KEYS / 16; ++block)
      if (!HAS_SCALE) inputs[block].load(batch, band, (start >> 4) + block, ARGUMENTS);
  }

  // Turns QK products into softmax weights. `rescale` must follow before they are multiplied by V. The bias of the tile at
  // `next`, if that is before `end`, is asked for as soon as its registers are free, since it takes longer than a GEMM.
  INLINE void exponentiate(float (&scores)[KEYS / 2], int start, int next, int end, PARAMETERS) {
    float scale = SCALE;
    if (!HAS_SCALE || (HAS_RANGES && (start < ranges.plain_begin || min(start + KEYS, KEY_COUNT) > ranges.plain_end))) {
      scale = 1;
#pragma unroll
      for (int block = 0; block < KEYS / 16; ++block) {
        if (HAS_SCALE) inputs[block].load(batch, band, (start >> 4) + block, ARGUMENTS);
        inputs[block].finish(scores + 8 * block, batch, band, (start >> 4) + block, ARGUMENTS);
      }
    } else if (SOFTCAP > 0) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] = fast_tanh(scores[i] * SOFTCAP);
    }
    if (!HAS_SCALE && next < end) prefetch(next, ARGUMENTS);
    if (KEY_COUNT % KEYS && start + KEYS > KEY_COUNT) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        if (i / 4 * 8 + i % 2 >= KEY_COUNT - start - 2 * quad) scores[i] = lowest();
    }
    float shifts[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 2 * row + 4; i < KEYS / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float peak = exact_mulf(fmaxf(even, odd), scale);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      const bool moves = peak > peaks[row] + SLACK;
      decays[row] = choose(moves, fast_exp(peaks[row] - peak), 1);
      peaks[row] = choose(moves, peak, peaks[row]);
      shifts[row] = choose(peaks[row] == lowest(), 0, peaks[row]);
    }
    if (__builtin_expect(__any_sync(~0u, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > LARGE), 0)) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] = exact_mulf(scores[i], scale) - shifts[i / 2 % 2];
      scale = 1, shifts[0] = shifts[1] = 0;
    }
    scale *= LOG2_E;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float offset = -LOG2_E * shifts[row];
      float even = totals[row] * decays[row], odd = 0;
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4) {
        even += scores[i] = fast_exp2(fmaf(scores[i], scale, offset));
        odd += scores[i + 1] = fast_exp2(fmaf(scores[i + 1], scale, offset));
      }
      totals[row] = even + odd;
    }
  }

  INLINE void rescale() {
    if (__any_sync(~0u, fminf(decays[0], decays[1]) < 1)) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) output[i] *= decays[i / 2 % 2];
    }
  }

  INLINE static void pack(const float (&scores)[KEYS / 2], int (&weights)[KEYS / 4]) {
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; ++pair) weights[pair] = PAIR(scores[2 * pair], scores[2 * pair + 1]);
  }

  // For split-KV, a thread hands over all that it has found as PART_COUNT vectors.
  static constexpr int PART_COUNT = COLUMNS / 8 + 1;
  struct alignas(16) Part { float x[4]; };
  INLINE Part part(int at) const {
    if (at == 0) return {{peaks[0], peaks[1], totals[0], totals[1]}};
    return {{output[4 * at - 4], output[4 * at - 3], output[4 * at - 2], output[4 * at - 1]}};
  }

  // Takes in what the same lane of another warp found among other keys. Its parts lie 32 apart.
  INLINE void merge(const Part *parts) {
    const Part sums = *parts;
    float own[2], theirs[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Equal peaks may both be -inf.
      const float peak = fmaxf(peaks[row], sums.x[row]);
      own[row] = choose(peaks[row] == peak, 1, fast_exp(peaks[row] - peak));
      theirs[row] = choose(sums.x[row] == peak, 1, fast_exp(sums.x[row] - peak));
      peaks[row] = peak, totals[row] = totals[row] * own[row] + sums.x[2 + row] * theirs[row];
    }
#pragma unroll
    for (int at = 1; at < PART_COUNT; ++at) {
      const Part got = parts[32 * at];
#pragma unroll
      for (int i = 0; i < 4; ++i) output[4 * at - 4 + i] = output[4 * at - 4 + i] * own[i / 2] + got.x[i] * theirs[i / 2];
    }
  }

  // Every shuffle comes before the first store, whose branch the compiler might otherwise copy them into.
  INLINE void store(PARAMETERS) {
    constexpr int GROUPS = COLUMNS / 32;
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
          const float sum = output[group * 16 + i / 2 * 4 + 2 * row + i % 2];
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
