// The parts of a float32 GEMM for AVX2 and AVX-512. Registers hold a tile of some rows by 1 or 2 vectors. See tiled_gemm.py.
#if defined(__AVX2__) && defined(__FMA__)
#define EIGHT(X, first, n) X(first, n), X(first + 1, n), X(first + 2, n), X(first + 3, n), \
  X(first + 4, n), X(first + 5, n), X(first + 6, n), X(first + 7, n)
#ifdef __AVX512F__
#define VECTOR 16
#define EACH_LANE(X, n) EIGHT(X, 0, n), EIGHT(X, 8, n)
#else
#define VECTOR 8
#define EACH_LANE(X, n) EIGHT(X, 0, n)
#endif
#define PANEL (2 * VECTOR)
typedef float floats __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int ints __attribute__((vector_size(4 * VECTOR)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif
// Contraction is off, and the header with the intrinsic takes longer to read than most kernels take to compile.
#define FMA(acc, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

// A square is transposed by swapping the blocks off its diagonal, at each size n of block.
#define UPPER(lane, n) ((lane) & n ? VECTOR + lane - n : lane)
#define LOWER(lane, n) ((lane) & n ? VECTOR + lane : lane + n)
#define SWAP_BLOCKS(square, n) UNROLLED(i, VECTOR) if (!(i & n)) { \
    const floats upper = square[i], lower = square[i + n]; \
    square[i] = SHUFFLE(upper, lower, EACH_LANE(UPPER, n)); \
    square[i + n] = SHUFFLE(upper, lower, EACH_LANE(LOWER, n)); \
  }

// Makes panel[k][PANEL] of b[column][k]. The last of `columns` stands in for those that a vector lacks.
static __attribute__((noinline)) void pack_panel(
    float *panel, const float *b, i64 stride, i64 k_stride, i64 columns, i64 k_extent) {
  for (int first = 0; first < PANEL && first < columns; first += VECTOR) {
    const float *from[VECTOR];
    for (int j = 0; j < VECTOR; ++j) from[j] = b + LESSER(first + j, columns - 1) * stride;
    i64 k = 0;
    for (; stride == 1 && first + VECTOR <= columns && k < k_extent; ++k)
      *(floats *)(panel + k * PANEL + first) = *(floats *)(from[0] + k * k_stride);
    for (; k_stride == 1 && k + VECTOR <= k_extent; k += VECTOR) {
      floats square[VECTOR];
      UNROLLED(j, VECTOR) square[j] = *(floats *)(from[j] + k);
      SWAP_BLOCKS(square, 1) SWAP_BLOCKS(square, 2) SWAP_BLOCKS(square, 4)
#if VECTOR > 8
      SWAP_BLOCKS(square, 8)
#endif
      UNROLLED(j, VECTOR) *(floats *)(panel + (k + j) * PANEL + first) = square[j];
    }
    for (; k < k_extent; ++k)
      for (int j = 0; j < VECTOR; ++j) panel[k * PANEL + first + j] = from[j][k * k_stride];
  }
}

// rows[tap][row] points to that row's channels under a tap. For each k it prefetches `step` more bytes from `ahead`.
#define TILE_PARAMETERS \
  float *result, const float **rows, i64 taps, i64 channels, const float *panel, const char *ahead, i64 step
INLINE void multiply_tile(const int height, const int vectors, TILE_PARAMETERS) {
  floats acc[8][2];
  UNROLLED(r, height) UNROLLED(v, vectors) acc[r][v] = (floats){0};
  for (i64 tap = 0; tap < taps; ++tap, rows += height) {
    const float *a[8];
    UNROLLED(r, height) a[r] = rows[r];
    for (i64 k = 0; k < channels; ++k, panel += PANEL, ahead += step) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLLED(r, height) UNROLLED(v, vectors) {
        floats one = acc[r][v];
        FMA(one, a[r][k] - (floats){0}, ((floats *)panel)[v]);
        acc[r][v] = one;
      }
    }
  }
  UNROLLED(r, height) UNROLLED(v, vectors) ((floats *)(result + r * PANEL))[v] = acc[r][v];
}

#define TILE(height, vectors) static __attribute__((noinline)) void multiply_##height##x##vectors(TILE_PARAMETERS) { \
    multiply_tile(height, vectors, result, rows, taps, channels, panel, ahead, step); \
  }
TILE(5, 1) TILE(5, 2) TILE(6, 1) TILE(6, 2) TILE(7, 1) TILE(7, 2) TILE(8, 1) TILE(8, 2)

// The dot products of one row with four columns. The last of `columns` stands in for those that are missing.
static __attribute__((noinline)) void multiply_row(
    float *result, const float *a, const float *b, i64 stride, i64 columns, i64 k_extent) {
#define EACH_COLUMN(X) X(0) X(1) X(2) X(3)
#define START_ACC(j) floats acc##j = {0}; const float *const b##j = b + LESSER(j, columns - 1) * stride;
#define ACCUMULATE(j) FMA(acc##j, x, *(floats *)(b##j + k));
#define REDUCE_ACC(j) { \
    float total = 0; \
    _Pragma("omp simd reduction(+:total)") for (int lane = 0; lane < VECTOR; ++lane) total += acc[j][lane]; \
    for (i64 rest = k; rest < k_extent; ++rest) total += a[rest] * b##j[rest]; \
    result[j] = total; \
  }
  EACH_COLUMN(START_ACC)
  i64 k = 0;
  for (; k + VECTOR <= k_extent; k += VECTOR) {
    const floats x = *(floats *)(a + k);
    EACH_COLUMN(ACCUMULATE)
  }
  const floats acc[] = {acc0, acc1, acc2, acc3};
  EACH_COLUMN(REDUCE_ACC)
}
#endif
