// The parts of a float32 GEMM for AVX2, whose 16 registers hold a tile of 6 rows by 16 columns. See tiled_gemm.py.
#if defined(__AVX2__) && defined(__FMA__)
typedef float float8 __attribute__((vector_size(32), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int int8 __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int8){__VA_ARGS__})
#endif
// Contraction is off, and the header with the intrinsic takes longer to read than most kernels take to compile.
#define FMA(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define EACH_ROW(X) X(0) X(1) X(2) X(3) X(4) X(5)

// Makes panel[k][16] of b[column][k]. The last of `columns` stands in for those that are missing.
static __attribute__((noinline)) void pack_panel(float *panel, const float *b, i64 stride, i64 columns, i64 k_extent) {
  for (int half = 0; half < 16; half += 8) {
    const float *from[8];
    for (int j = 0; j < 8; ++j) from[j] = b + (half + j < columns ? half + j : columns - 1) * stride;
    i64 k = 0;
    for (; k + 8 <= k_extent; k += 8) {
#define PAIR(n, j) \
  const float8 low##n = SHUFFLE(*(float8 *)(from[j] + k), *(float8 *)(from[j + 1] + k), 0, 8, 1, 9, 4, 12, 5, 13); \
  const float8 high##n = SHUFFLE(*(float8 *)(from[j] + k), *(float8 *)(from[j + 1] + k), 2, 10, 3, 11, 6, 14, 7, 15);
#define PUT(step, side, ...) { \
    const float8 left = SHUFFLE(side##0, side##1, __VA_ARGS__), right = SHUFFLE(side##2, side##3, __VA_ARGS__); \
    *(float8 *)(panel + (k + step) * 16 + half) = SHUFFLE(left, right, 0, 1, 2, 3, 8, 9, 10, 11); \
    *(float8 *)(panel + (k + step + 4) * 16 + half) = SHUFFLE(left, right, 4, 5, 6, 7, 12, 13, 14, 15); \
  }
      PAIR(0, 0) PAIR(1, 2) PAIR(2, 4) PAIR(3, 6)
      PUT(0, low, 0, 1, 8, 9, 4, 5, 12, 13) PUT(1, low, 2, 3, 10, 11, 6, 7, 14, 15)
      PUT(2, high, 0, 1, 8, 9, 4, 5, 12, 13) PUT(3, high, 2, 3, 10, 11, 6, 7, 14, 15)
    }
    for (; k < k_extent; ++k)
      for (int j = 0; j < 8; ++j) panel[k * 16 + half + j] = from[j][k];
  }
}

// rows[tap][row] points to that row's channels under a tap. It prefetches 8 bytes from `ahead` for each step along K.
static __attribute__((noinline)) void multiply_tile(
    float *result, i64 stride, const float *(*rows)[6], i64 taps, i64 channels, const float *panel, const char *ahead) {
#define START(r) float8 left##r = {0}, right##r = {0};
#define POINT(r) const float *const a##r = rows[tap][r];
#define STEP(r) { \
    const float x = a##r[k]; \
    const float8 a = {x, x, x, x, x, x, x, x}; \
    FMA(left##r, a, left); FMA(right##r, a, right); \
  }
#define FINISH(r) *(float8 *)(result + r * stride) = left##r, *(float8 *)(result + r * stride + 8) = right##r;
  EACH_ROW(START)
  for (i64 tap = 0; tap < taps; ++tap, ahead += 8 * channels) {
    EACH_ROW(POINT)
    for (i64 k = 0; k < channels; ++k, panel += 16) {
      const float8 left = *(float8 *)panel, right = *(float8 *)(panel + 8);
      __builtin_prefetch(ahead + 8 * k, 0, 2);
      EACH_ROW(STEP)
    }
  }
  EACH_ROW(FINISH)
}
#endif
