#define INLINE __device__ __forceinline__

INLINE float float_of_bits(unsigned x) { return __uint_as_float(x); }
INLINE unsigned bits_of_float(float x) { return __float_as_uint(x); }
INLINE double double_of_bits(unsigned long long x) { return __longlong_as_double(x); }
INLINE unsigned long long bits_of_double(double x) { return __double_as_longlong(x); }
INLINE float exact_mulf(float a, float b) { return __fmul_rn(a, b); }
INLINE double exact_mul(double a, double b) { return __dmul_rn(a, b); }

INLINE float from_float16(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE unsigned short to_float16(float x) { unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE unsigned short to_bfloat16(float x) {
  unsigned bits = bits_of_float(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

#if __CUDA_ARCH__ >= 800
#define ON_FLOATS(name, type, code, instruction) \
  INLINE type name(float a, float b) { type y; asm(instruction : "=" code(y) : "f"(a), "f"(b)); return y; }
ON_FLOATS(pair_float16, unsigned, "r", "cvt.rn.f16x2.f32 %0, %2, %1;")
ON_FLOATS(pair_bfloat16, unsigned, "r", "cvt.rn.bf16x2.f32 %0, %2, %1;")
ON_FLOATS(nan_max, float, "f", "max.NaN.f32 %0, %1, %2;")
ON_FLOATS(nan_min, float, "f", "min.NaN.f32 %0, %1, %2;")
#else
INLINE unsigned pair_float16(float a, float b) { return to_float16(a) | (unsigned)to_float16(b) << 16; }
INLINE unsigned pair_bfloat16(float a, float b) { return to_bfloat16(a) | (unsigned)to_bfloat16(b) << 16; }
INLINE float nan_max(float a, float b) { return a > b || a != a ? a : b; }
INLINE float nan_min(float a, float b) { return a < b || a != a ? a : b; }
#endif

// Tests for overflow, two float16s at a time. They have no branch, which would stall an epilogue at every store.
INLINE unsigned halves_of_size(unsigned pair, unsigned size) {
  unsigned found;
  asm("{ .reg .b32 x; abs.f16x2 x, %1; set.eq.u32.f16x2 %0, x, %2; }" : "=r"(found) : "r"(pair), "r"(size * 0x10001u));
  return found;
}
INLINE unsigned nonfinite_halves(unsigned pair) {
  unsigned found;
  asm("{ .reg .b32 x; abs.f16x2 x, %1; set.geu.u32.f16x2 %0, x, %2; }" : "=r"(found) : "r"(pair), "r"(0x7c007c00u));
  return found;
}
INLINE unsigned infinite_halves(float a, float b) { return halves_of_size(pair_float16(a, b), 0x7c00u); }
// A GEMM keeps its largest half of each tile, which costs one instruction a pair, and tests only that.
template <bool NAN_WINS> INLINE unsigned larger_halves(unsigned largest, unsigned pair) {
#if __CUDA_ARCH__ >= 800
  if (NAN_WINS) asm("{ .reg .b32 x; abs.f16x2 x, %1; max.NaN.f16x2 %0, %0, x; }" : "+r"(largest) : "r"(pair));
  else asm("{ .reg .b32 x; abs.f16x2 x, %1; max.f16x2 %0, %0, x; }" : "+r"(largest) : "r"(pair));
  return largest;
#else
  return largest | (NAN_WINS ? nonfinite_halves(pair) : halves_of_size(pair, 0x7c00u)) & 0x7c007c00u;
#endif
}
// Rounding toward zero keeps an infinity, and gives 65504 for every finite float from there on.
INLINE unsigned overflowing_halves(float a, float b) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rz.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
#else
  asm("{ .reg .b16 x, y; cvt.rz.f16.f32 x, %1; cvt.rz.f16.f32 y, %2; mov.b32 %0, {x, y}; }" : "=r"(pair) : "f"(a), "f"(b));
#endif
  return halves_of_size(pair, 0x7bffu);
}

// For results that are stored in 16 bits: their errors are about those of that rounding.
INLINE float fast_exp(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f)); return y; }
INLINE float fast_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
#if __CUDA_ARCH__ >= 750
INLINE float fast_tanh(float x) { float y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#else
INLINE float fast_tanh(float x) { return tanhf(x); }
#endif

INLINE int divide(int n, unsigned long long magic) { return (int)__umul64hi(2u * (unsigned)n, magic); }

template <int N> struct alignas(4 * N) Words { unsigned w[N]; };

// A kernel may start before the one ahead of it ends. Until it has waited, it may touch nothing but weights.
INLINE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Over four neighbouring threads, the sum of x in the even ones, and that of y in the odd ones.
INLINE float quad_sums(float x, float y) {
  const bool is_odd = threadIdx.x % 2;
  const float own = (is_odd ? y : x) + __shfl_xor_sync(~0u, is_odd ? x : y, 1);
  return own + __shfl_xor_sync(~0u, own, 2);
}

// Combines each x over each group of COUNT threads that lie STRIDE apart. Every thread of the block must call it.
template <int COUNT, int STRIDE, int N, class T, class Combine> INLINE void across_threads(T (&x)[N], void *shared, Combine combine) {
  constexpr int SPAN = COUNT * STRIDE, STEP = STRIDE > 32 ? STRIDE : 32, DISTINCT = STRIDE < 32 ? STRIDE : 32;
#pragma unroll
  for (int apart = STRIDE; apart < 32 && apart < SPAN; apart *= 2)
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = combine(x[i], (T)__shfl_xor_sync(~0u, x[i] + 0, apart));
  if (SPAN > STEP) {
    T *parts = (T *)shared + threadIdx.x % DISTINCT * N;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (threadIdx.x % 32 < DISTINCT) parts[threadIdx.x / 32 * DISTINCT * N + i] = x[i];
    __syncthreads();
    parts += (threadIdx.x / SPAN * SPAN + threadIdx.x % STEP) / 32 * DISTINCT * N;
#pragma unroll
    for (int warp = 0; warp < SPAN / 32; warp += STEP / 32)
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = warp ? combine(x[i], parts[warp * DISTINCT * N + i]) : parts[i];
  }
}
