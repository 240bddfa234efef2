// A GEMM of at most ROWS rows, whose time is that of reading its weights once. The weights are the tensor cores' M
// operand, and A, which waits in shared memory a panel at a time, is their N operand.
//
// A warp takes 16 columns, and of each a segment of 128 bytes at a step, through a ring of STAGES copies that is its own.
// SPLIT_K warps share those columns and take turns along K. Weights of fewer than 16 BITS are unpacked in registers,
// and their scales are applied to the accumulators of each BLOCK. See ir/packed_weights.py for their layout.
constexpr int THREADS = 32 * WARPS, SEGMENT = 1024 / BITS, SEGMENTS = (K_EXTENT + SEGMENT - 1) / SEGMENT;
constexpr int STEPS = (SEGMENTS + SPLIT_K - 1) / SPLIT_K, ROW_TILES = (ROWS + 7) / 8;
constexpr int BLOCKS = SEGMENT / BLOCK, SCALE_CHUNKS = BITS < 16 ? BLOCKS * sizeof(Scale) : 0, ZERO_CHUNKS = HAS_ZEROS * BLOCKS * 2;
constexpr int STAGE = 128 + SCALE_CHUNKS + ZERO_CHUNKS;
// The padding of these rows keeps a warp's accesses in different banks.
constexpr int PANEL_CHUNKS = PANEL_SEGMENTS * SEGMENT / 8, PANEL_PITCH = PANEL_CHUNKS + 1, PARTIALS_PITCH = 20;
constexpr int PANEL_STEPS = (PANEL_SEGMENTS + SPLIT_K - 1) / SPLIT_K, ROW_THREADS = THREADS / ROWS;

INLINE float widen(u32 pair, int odd) {
  return IS_FLOAT16 ? from_float16((u16)(pair >> 16 * odd)) : float_of_bits(odd ? pair & 0xffff0000u : pair << 16);
}
INLINE u32 narrow(float a, float b) { return IS_FLOAT16 ? pair_float16(a, b) : pair_bfloat16(a, b); }

// One step's copies of a warp.
struct Fetch {
  Copy weights[4], scales[SCALE_CHUNKS / 32 + 1], zeros[ZERO_CHUNKS / 32 + 1];

  template <int CHUNKS> INLINE static void run(Copy *copies, Chunk *target, const void *source, int at, bool starting) {
#pragma unroll
    for (int i = 0; i < (CHUNKS + 31) / 32; ++i) {
      const int chunk = 32 * i + threadIdx.x % 32;
      if (chunk >= CHUNKS) continue;
      if (starting) copies[i].start(target + chunk, {(const Chunk *)source + at * CHUNKS + chunk, true});
      else copies[i].end(target + chunk);
    }
  }

  INLINE void copy(Chunk *stage, int tile, int segment, bool starting, PARAMETERS) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 4 * i + threadIdx.x % 32 / 8, chunk = threadIdx.x % 8;
      Chunk *target = stage + swizzled<8>(column, chunk);
      if (starting) weights[i].start(target, origin_b(0, 16 * tile + column, 8 * segment + chunk, ARGUMENTS));
      else weights[i].end(target);
    }
    run<SCALE_CHUNKS>(scales, stage + 128, SCALES, tile * SEGMENTS + segment, starting);
    run<ZERO_CHUNKS>(zeros, stage + 128 + SCALE_CHUNKS, ZEROS, tile * SEGMENTS + segment, starting);
  }
};

// Two neighbouring levels of a word, less their zero point.
INLINE u32 unpack(u32 word, int pair, u16 zero) {
  constexpr u32 MASK = (1u << BITS) - 1;
  word >>= BITS * pair;
#if IS_FLOAT16
  u32 levels;  // In the low bits of a float16 of 1024, a level counts in ones.
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(levels) : "r"(word), "r"(MASK * 0x10001u), "r"(0x64006400u));
  asm("sub.f16x2 %0, %0, %1;" : "+r"(levels) : "r"((0x6400u + ZERO) * 0x10001u));
  if (HAS_ZEROS) asm("sub.f16x2 %0, %0, %1;" : "+r"(levels) : "r"(zero * 0x10001u));
  return levels;
#else
  auto level = [&](u32 bits) {
    return float_of_bits((bits & MASK) | 0x4b000000u) - (8388608.0f + ZERO) - (HAS_ZEROS ? from_float16(zero) : 0.0f);
  };
  return pair_bfloat16(level(word), level(word >> 16));
#endif
}

template <class T> struct alignas(BLOCKS * sizeof(T) < 16 ? BLOCKS * sizeof(T) : 16) OfBlocks { T at[BLOCKS]; };
INLINE float scale_of(u16 scale) { return from_float16(scale); }
INLINE float scale_of(float scale) { return scale; }

// Adds one segment's products. A thread's accumulators are those of columns lane / 4 and 8 more, by rows 2 * (lane % 4) and 1 more.
INLINE void multiply_segment(float (&acc)[2][ROW_TILES][4], const Chunk *stage, const Chunk *rows) {
  const int lane = threadIdx.x % 32;
  Chunk words[4], inputs[ROW_TILES];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = fragments(stage + swizzled<8>(lane % 16, 2 * i + lane / 16));
#if BITS < 16
  OfBlocks<Scale> scales[2];
  OfBlocks<u16> zeros[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scales[half] = ((const OfBlocks<Scale> *)(stage + 128))[8 * half + lane / 4];
    if (HAS_ZEROS) zeros[half] = ((const OfBlocks<u16> *)(stage + 128 + SCALE_CHUNKS))[8 * half + lane / 4];
  }
#endif
#pragma unroll
  for (int i = 0; i < SEGMENT / 16; ++i) {
#if BITS < 16
    const int chunk = i / (8 / BITS), pair = i % (8 / BITS) * 2, block = 16 * i / BLOCK;
    Chunk weights;
#pragma unroll
    for (int j = 0; j < 4; ++j) weights.w[j] = unpack(words[chunk / 2].w[chunk % 2 * 2 + j % 2], pair + j / 2, zeros[j % 2].at[block]);
#endif
#pragma unroll
    for (int n = 0; n < ROW_TILES; ++n) {
      if (i % 2 == 0) inputs[n] = fragments(rows + min(8 * n + lane % 8, ROWS - 1) * PANEL_PITCH + 2 * i + lane / 8);
      const u32 low = inputs[n].w[i % 2 * 2], high = inputs[n].w[i % 2 * 2 + 1];
#if BITS < 16
      multiply(acc[1][n], weights, low, high);
      if (16 * (i + 1) % BLOCK == 0) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          acc[0][n][j] = fmaf(acc[1][n][j], scale_of(scales[j / 2].at[block]), acc[0][n][j]);
          acc[1][n][j] = 0;
        }
      }
#else
      multiply(acc[i % 2][n], words[i], low, high);
#endif
    }
  }
}

// Copies A to shared memory, ROW_THREADS threads to a row. On the way it finds the rows' statistics and applies the gains.
struct Panels {
  // The sums are of distances from a row's first value, so that a mean far from 0 costs no digits.
  float origin = 0, moments[2] = {};

  INLINE void copy(Chunk *panel, int first, PARAMETERS) {
    constexpr int TURNS = (PANEL_CHUNKS + ROW_THREADS - 1) / ROW_THREADS, MOST = HAS_GAINS ? 4 : 8, BATCH = TURNS < MOST ? TURNS : MOST;
    const int row = threadIdx.x / ROW_THREADS;
    if (IS_CENTRED) origin = widen(*(const u32 *)origin_a(0, row, 0, ARGUMENTS).pointer, 0);
#pragma unroll 1
    for (int start = threadIdx.x % ROW_THREADS; start < PANEL_CHUNKS; start += BATCH * ROW_THREADS) {
      Chunk values[BATCH], gains[BATCH][2];
      bool inside[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int chunk = min(first + start + i * ROW_THREADS, K_EXTENT / 8 - 1);
        const Origin from = origin_a(0, row, chunk, ARGUMENTS);
        inside[i] = from.inside && start + i * ROW_THREADS < min(PANEL_CHUNKS, K_EXTENT / 8 - first);
        values[i] = *(const Chunk *)from.pointer;
        if (HAS_GAINS) gains[i][0] = ((const Chunk *)GAINS)[2 * chunk], gains[i][1] = ((const Chunk *)GAINS)[2 * chunk + 1];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          u32 &pair = values[i].w[j];
          const u32 *gain = gains[i][j / 2].w + j % 2 * 2;
#pragma unroll
          for (int odd = 0; odd < 2 * HAS_STATISTICS; ++odd) {
            const float distance = inside[i] ? widen(pair, odd) - origin : 0;
            moments[0] += distance, moments[1] = fmaf(distance, distance, moments[1]);
          }
          if (HAS_GAINS) pair = narrow(widen(pair, 0) * float_of_bits(gain[0]), widen(pair, 1) * float_of_bits(gain[1]));
          pair = inside[i] ? pair : 0;
        }
        if (start + i * ROW_THREADS < PANEL_CHUNKS) panel[row * PANEL_PITCH + start + i * ROW_THREADS] = values[i];
      }
    }
  }

  // Gives each row's mean, variance and mean square, in the order in which an epilogue takes them.
  INLINE void finish(float *statistics, void *exchange) {
    across_threads<ROW_THREADS, 1>(moments, exchange, [](float a, float b) { return a + b; });
    const float shift = IS_CENTRED ? moments[0] * (1.0f / K_EXTENT) : 0, mean = origin + shift;
    const float variance = nan_max(moments[1] * (1.0f / K_EXTENT) - shift * shift, 0);
    float *own = statistics + threadIdx.x / ROW_THREADS * 4;
    if (threadIdx.x % ROW_THREADS == 0) own[0] = mean, own[1] = variance, own[2] = fmaf(mean, mean, variance);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, ROWS <= 16 ? 2 : 1) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  // The shuffle tells the compiler that a warp's threads agree, so that its branches need no test for divergence.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, part = warp % SPLIT_K;
  Chunk *ring = memory + warp * STAGES * STAGE, *panel = memory + WARPS * STAGES * STAGE;
  float *statistics = (float *)(panel + ROWS * PANEL_PITCH), *partial = statistics + 4 * ROWS;
  auto tile_at = [&](int position) { return position * (WARPS / SPLIT_K) + warp / SPLIT_K; };
  auto exists = [&](int position, int step) { return 16 * tile_at(position) < COLUMNS && step * SPLIT_K + part < SEGMENTS; };
  auto meet = [] { if (SPLIT_K > 1) __syncthreads(); else __syncwarp(); };

  Fetch fetch;
  int next_position = blockIdx.x, next_step = 0;
  auto refill = [&](int stage, bool starting) {
    if (exists(next_position, next_step))
      fetch.copy(ring + stage * STAGE, tile_at(next_position), next_step * SPLIT_K + part, starting, ARGUMENTS);
    if (starting) return;
    commit_copies();
    if (++next_step < STEPS) return;
    // The next kernel starts as the last weights are asked for, so that its own keep the memory busy while this one ends.
    next_step = 0, next_position += gridDim.x;
    if (next_position >= POSITIONS) let_next_start();
  };
  if (HAS_GAINS)
    for (int at = 32 * threadIdx.x; at < K_EXTENT; at += 32 * THREADS) asm volatile("prefetch.global.L2 [%0];" ::"l"((const float *)GAINS + at));
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) refill(stage, true), refill(stage, false);
  wait_for_previous();

  Panels panels;
#pragma unroll 1
  for (int position = blockIdx.x, stage = 0; position < POSITIONS; position += gridDim.x) {
    // The threads of the warps that share a tile each finish pairs of its columns.
    constexpr int PAIRS = 8 * ROWS, OWN = (PAIRS + 32 * SPLIT_K - 1) / (32 * SPLIT_K);
    const int first_pair = 32 * part + lane, column = 8 * tile_at(position) + lane % 8;
    Epilogue epilogues[OWN];
#pragma unroll
    for (int own = 0, pair = first_pair; own < OWN; ++own, pair += 32 * SPLIT_K)
      if (pair < PAIRS) epilogues[own].load(0, pair / 8, column, ARGUMENTS);

    float acc[2][ROW_TILES][4] = {};
#pragma unroll 1
    for (int first = 0; first < STEPS; first += PANEL_STEPS) {
      if (PANEL_STEPS < STEPS || position == blockIdx.x) {
        if (PANEL_STEPS < STEPS) __syncthreads();
        panels.copy(panel, first * SPLIT_K * SEGMENT / 8, ARGUMENTS);
        if (HAS_STATISTICS && position == blockIdx.x && first + PANEL_STEPS >= STEPS) panels.finish(statistics, partial);
        __syncthreads();
      }
#pragma unroll 1
      for (int step = first; step < min(first + PANEL_STEPS, STEPS); ++step, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        if (!COPIES_ASYNC) refill(stage, true);
        wait_own_copies<STAGES - 1>();
        __syncwarp();
        if (exists(position, step)) multiply_segment(acc, ring + stage * STAGE, panel + ((step - first) * SPLIT_K + part) * (SEGMENT / 8));
        __syncwarp();
        if (COPIES_ASYNC) refill(stage, true);
        refill(stage, false);
      }
    }

    if (position != blockIdx.x) meet();
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row < ROWS) partial[(warp * ROWS + row) * PARTIALS_PITCH + i / 2 % 2 * 8 + lane / 4] = acc[0][i / 4][i % 4] + acc[1][i / 4][i % 4];
    }
    meet();
#pragma unroll
    for (int own = 0, pair = first_pair; own < OWN; ++own, pair += 32 * SPLIT_K) {
      if (pair >= PAIRS) continue;
      float result[5] = {};
#pragma unroll
      for (int other = 0; other < SPLIT_K; ++other) {
        const Words<2> two = *(const Words<2> *)(partial + ((warp - part + other) * ROWS + pair / 8) * PARTIALS_PITCH + lane % 8 * 2);
        result[0] += float_of_bits(two.w[0]), result[1] += float_of_bits(two.w[1]);
      }
#pragma unroll
      for (int i = 0; i < 3 * HAS_STATISTICS; ++i) result[2 + i] = statistics[pair / 8 * 4 + i];
      epilogues[own].finish(result, 0, pair / 8, column, ARGUMENTS);
    }
  }
}
