// The parts of a float32 GEMM for AVX2 and AVX-512. The registers hold a tile of 6 rows by 2 vectors. See tiled_gemm.py.
#if defined(__AVX2__) && defined(__FMA__)
#ifdef __AVX512F__
#define VECTOR 16
#else
#define VECTOR 8
#endif
#define PANEL (2 * VECTOR)
typedef float float8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef float floats __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int int8 __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int8){__VA_ARGS__})
#endif
// Contraction is off, and the header with the intrinsic takes longer to read than most kernels take to compile.
#define FMA(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define EACH_ROW(X) X(0) X(1) X(2) X(3) X(4) X(5)

// Makes panel[k][PANEL] of b[column][k]. The last of `columns` stands in for those that are missing.
static __attribute__((noinline)) void pack_panel(
    float *panel, const float *b, i64 stride, i64 k_stride, i64 columns, i64 k_extent) {
  if (stride == 1 && columns >= PANEL) {
    for (i64 k = 0; k < k_extent; ++k) __builtin_memcpy(panel + k * PANEL, b + k * k_stride, 4 * PANEL);
    return;
  }
  for (int first = 0; first < PANEL; first += 8) {
    const float *from[8];
    for (int j = 0; j < 8; ++j) from[j] = b + (first + j < columns ? first + j : columns - 1) * stride;
    i64 k = 0;
    for (; k_stride == 1 && k + 8 <= k_extent; k += 8) {
#define PAIR(n, j) \
  const float8 low##n = SHUFFLE(*(float8 *)(from[j] + k), *(float8 *)(from[j + 1] + k), 0, 8, 1, 9, 4, 12, 5, 13); \
  const float8 high##n = SHUFFLE(*(float8 *)(from[j] + k), *(float8 *)(from[j + 1] + k), 2, 10, 3, 11, 6, 14, 7, 15);
#define PUT(step, side, ...) { \
    const float8 left = SHUFFLE(side##0, side##1, __VA_ARGS__), right = SHUFFLE(side##2, side##3, __VA_ARGS__); \
    *(float8 *)(panel + (k + step) * PANEL + first) = SHUFFLE(left, right, 0, 1, 2, 3, 8, 9, 10, 11); \
    *(float8 *)(panel + (k + step + 4) * PANEL + first) = SHUFFLE(left, right, 4, 5, 6, 7, 12, 13, 14, 15); \
  }
      PAIR(0, 0) PAIR(1, 2) PAIR(2, 4) PAIR(3, 6)
      PUT(0, low, 0, 1, 8, 9, 4, 5, 12, 13) PUT(1, low, 2, 3, 10, 11, 6, 7, 14, 15)
      PUT(2, high, 0, 1, 8, 9, 4, 5, 12, 13) PUT(3, high, 2, 3, 10, 11, 6, 7, 14, 15)
    }
    for (; k < k_extent; ++k)
      for (int j = 0; j < 8; ++j) panel[k * PANEL + first + j] = from[j][k * k_stride];
  }
}

// rows[tap][row] points to that row's channels under a tap. It prefetches an eighth of a panel from `ahead`.
static __attribute__((noinline)) void multiply_tile(
    float *result, i64 stride, const float *(*rows)[6], i64 taps, i64 channels, const float *panel, const char *ahead) {
#define START(r) floats left##r = {0}, right##r = {0};
#define POINT(r) const float *const a##r = rows[tap][r];
#define STEP(r) { \
    const floats a = a##r[k] - (floats){0}; \
    FMA(left##r, a, left); FMA(right##r, a, right); \
  }
#define FINISH(r) *(floats *)(result + r * stride) = left##r, *(floats *)(result + r * stride + VECTOR) = right##r;
  EACH_ROW(START)
  for (i64 tap = 0; tap < taps; ++tap, ahead += VECTOR * channels) {
    EACH_ROW(POINT)
    for (i64 k = 0; k < channels; ++k, panel += PANEL) {
      const floats left = *(floats *)panel, right = *(floats *)(panel + VECTOR);
      __builtin_prefetch(ahead + VECTOR * k, 0, 2);
      EACH_ROW(STEP)
    }
  }
  EACH_ROW(FINISH)
}

// The dot products of one row with four columns. The last of `columns` stands in for those that are missing.
static __attribute__((noinline)) void multiply_row(
    float *result, const float *a, const float *b, i64 stride, i64 columns, i64 k_extent) {
#define EACH_COLUMN(X) X(0) X(1) X(2) X(3)
#define START_SUM(j) floats sum##j = {0}; const float *const b##j = b + (j < columns ? j : columns - 1) * stride;
#define ADD_TO_SUM(j) FMA(sum##j, x, *(floats *)(b##j + k));
#define FINISH_SUM(j) { \
    float total = 0; \
    _Pragma("omp simd reduction(+:total)") for (int lane = 0; lane < VECTOR; ++lane) total += sums[j][lane]; \
    for (i64 rest = k; rest < k_extent; ++rest) total += a[rest] * b##j[rest]; \
    result[j] = total; \
  }
  EACH_COLUMN(START_SUM)
  i64 k = 0;
  for (; k + VECTOR <= k_extent; k += VECTOR) {
    const floats x = *(floats *)(a + k);
    EACH_COLUMN(ADD_TO_SUM)
  }
  const floats sums[] = {sum0, sum1, sum2, sum3};
  EACH_COLUMN(FINISH_SUM)
}
#endif
