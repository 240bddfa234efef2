// Cards that convert float8_e4m3fn themselves. For sm_89 that takes NVRTC 12.1.
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
INLINE u32 saturated_pair(float a, float b) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(a), "f"(b));
  return pair;
}
INLINE u32 pair_float8_e4m3fn(float a, float b) {
  const float NOT_A_NUMBER = float_of_bits(0x7fc00000u);
  return saturated_pair(fabsf(a) > 464 ? NOT_A_NUMBER : a, fabsf(b) > 464 ? NOT_A_NUMBER : b);
}
INLINE float widened_float8_e4m3fn(u8 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
  return from_float16(pair);
}
#define from_float8_e4m3fn widened_float8_e4m3fn
#define to_float8_e4m3fn(x) ((u8)pair_float8_e4m3fn(x, 0))
#else
INLINE u32 pair_float8_e4m3fn(float a, float b) { return to_float8_e4m3fn(a) | (u32)to_float8_e4m3fn(b) << 8; }
INLINE u32 saturated_pair(float a, float b) {
  return pair_float8_e4m3fn(nan_min(nan_max(a, -448), 448), nan_min(nan_max(b, -448), 448));
}
#endif

INLINE u32 saturated_float8_e4m3fn(float a, float b, float c, float d) {
  return saturated_pair(a, b) | saturated_pair(c, d) << 16;
}

// Rounds four floats to the nearest int8 each, in a word. NaN gives 0.
INLINE u32 saturated_int8(float a, float b, float c, float d) {
  u32 word;
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high;"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      "cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, high; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// The conversion instruction for bytes is eight times as slow as an addition.
INLINE float float_of_byte(u32 word, int place) {
#if __CUDA_ARCH__ >= 610
  u32 biased;  // NVRTC 11 has no __dp4a.
  asm("dp4a.s32.s32 %0, %1, %2, 0x4b400000;" : "=r"(biased) : "r"(word), "r"(1 << 8 * place));
  return float_of_bits(biased) - 12582912.f;
#else
  return (i8)(word >> 8 * place);
#endif
}
