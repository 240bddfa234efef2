#define INLINE static inline __attribute__((always_inline))
#define bool _Bool
#define MATH1(name) double name(double); float name##f(float);
#define MATH2(name) double name(double, double); float name##f(float, float);
MATH1(exp) MATH1(expm1) MATH1(log) MATH1(log1p) MATH1(sqrt) MATH1(erf) MATH1(fabs) MATH1(floor) MATH1(ceil) MATH1(rint)
MATH1(sin) MATH1(cos) MATH1(tan) MATH1(asin) MATH1(acos) MATH1(atan)
MATH1(sinh) MATH1(cosh) MATH1(tanh) MATH1(asinh) MATH1(acosh) MATH1(atanh) MATH2(pow) MATH2(fmod)

INLINE float float_of_bits(unsigned x) { float y; __builtin_memcpy(&y, &x, 4); return y; }
INLINE unsigned bits_of_float(float x) { unsigned y; __builtin_memcpy(&y, &x, 4); return y; }
INLINE double double_of_bits(unsigned long long x) { double y; __builtin_memcpy(&y, &x, 8); return y; }
INLINE unsigned long long bits_of_double(double x) { unsigned long long y; __builtin_memcpy(&y, &x, 8); return y; }

// Contraction is off for the whole file, so every product is rounded.
#define exact_mulf(a, b) ((a) * (b))
#define exact_mul(a, b) ((a) * (b))

INLINE float from_float16(unsigned short x) {
  unsigned magnitude = (x & 0x7fffu) << 13;
  float value = magnitude >= 0x0f800000u ? float_of_bits(magnitude | 0x70000000u) : float_of_bits(magnitude) * 0x1p112f;
  return float_of_bits(bits_of_float(value) | (x & 0x8000u) << 16);
}

INLINE unsigned short to_float16(float x) {
  unsigned bits = bits_of_float(x), magnitude = bits & 0x7fffffffu;
  unsigned normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  unsigned tiny = bits_of_float(float_of_bits(magnitude) + 0.5f) - 0x3f000000u;  // The addition does the rounding.
  unsigned huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return (magnitude >= 0x47800000u ? huge : magnitude < 0x38800000u ? tiny : normal) | (bits >> 16 & 0x8000u);
}

INLINE unsigned short to_bfloat16(float x) {
  unsigned bits = bits_of_float(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// The C library's versions cannot be vectorized. These are within a few units in the last place.
INLINE float inline_expf(float x) {
  float bounded = x < -104.0f ? -104.0f : x > 89.0f ? 89.0f : x;
  float shifted = bounded * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  float tail = 1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))));
  int power = (int)(bits_of_float(shifted) - 0x4b400000u), half = power >> 1;
  float scale = float_of_bits((unsigned)(half + 127) << 23), rest = float_of_bits((unsigned)(power - half + 127) << 23);
  return (1 + (r + r * r * tail)) * scale * rest;
}

INLINE float inline_erff(float x) {
  float a = fabsf(x), s = x * x, t = 1 / (1 + 0.3275911f * a);
  float series = 1 + s * (-1 / 3.f + s * (1 / 10.f + s * (-1 / 42.f + s * (1 / 216.f + s * (-1 / 1320.f + s / 9360.f)))));
  // Abramowitz and Stegun, formula 7.1.26.
  float fit = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return a < 0.7f ? 1.12837917f * x * series : __builtin_copysignf(1 - fit * inline_expf(s > 30 ? -30 : -s), x);
}

INLINE float inline_tanhf(float x) {
  float a = fabsf(x), s = x * x;
  float series = x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f - s * (1382 / 155925.f)))));
  return a < 0.35f ? series : __builtin_copysignf(1 - 2 / (inline_expf(2 * a) + 1), x);
}

#define expf inline_expf
#define erff inline_erff
#define tanhf inline_tanhf
#define LANES 1
#define SYNC()
#define SHARED
