struct alignas(16) Chunk { u32 w[4]; };
// Where a chunk comes from. One that is not `inside` is zeros.
struct Origin { const void *pointer; bool inside; };

// Rows of WIDTH chunks, permuted so that the eight rows of a fragment lie in different banks.
template <int WIDTH> INLINE int swizzled(int row, int chunk) {
  constexpr int SPAN = WIDTH % 8 == 0 ? 8 : WIDTH % 4 == 0 ? 4 : 2;
  return row * WIDTH + (chunk ^ row / (8 / SPAN) % SPAN);
}

constexpr bool COPIES_ASYNC = __CUDA_ARCH__ >= 800;
// A copy to shared memory, in two halves so that MMAs can run between them on cards with no asynchronous one.
struct Copy {
#if __CUDA_ARCH__ >= 800
  INLINE void start(Chunk *target, Origin origin) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"((u32)__cvta_generic_to_shared(target)), "l"(origin.pointer), "r"(origin.inside ? 16 : 0) : "memory");
  }
  // A branch would keep the compiler from placing the copy among the MMAs.
  INLINE void start_if(bool is_wanted, Chunk *target, Origin origin) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                 ::"r"((u32)__cvta_generic_to_shared(target)), "l"(origin.pointer), "r"(origin.inside ? 16 : 0), "r"((u32)is_wanted) : "memory");
  }
  INLINE void end(Chunk *) {}
#else
  Chunk held;
  INLINE void start(Chunk *, Origin origin) { held = origin.inside ? *(const Chunk *)origin.pointer : Chunk{}; }
  INLINE void start_if(bool is_wanted, Chunk *target, Origin origin) { if (is_wanted) start(target, origin); }
  INLINE void end(Chunk *target) { *target = held; }
#endif
};
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> INLINE void wait_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
template <int PENDING> INLINE void wait_copies() {
  wait_own_copies<PENDING>();
  __syncthreads();
}

#define FRAGMENTS(name, suffix) \
  INLINE Chunk name(const Chunk *row) { \
    Chunk x; \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(x.w[0]), "=r"(x.w[1]), "=r"(x.w[2]), "=r"(x.w[3]) : "r"((u32)__cvta_generic_to_shared(row)) : "memory"); \
    return x; \
  }
FRAGMENTS(fragments, "")
FRAGMENTS(transposed_fragments, ".trans")

// The tensor cores drop a float's last 13 bits, which would shrink every product. This rounds them away instead.
INLINE u32 rounded_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_of_bits(bits)));
#endif
  return bits;
}

// d += a . b, for 16 rows, 8 columns and 32 bytes of K.
INLINE void multiply(Accumulator *d, Chunk a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned." INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : ACCUMULATOR(d[0]), ACCUMULATOR(d[1]), ACCUMULATOR(d[2]), ACCUMULATOR(d[3]) : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int k = 0; k < 2; ++k) {
#if IS_FLOAT
    asm("mma.sync.aligned." INSTRUCTION " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : ACCUMULATOR(d[0]), ACCUMULATOR(d[1]), ACCUMULATOR(d[2]), ACCUMULATOR(d[3]) : "r"(a.w[2 * k]), "r"(a.w[2 * k + 1]), "r"(k ? b1 : b0));
#else
#pragma unroll
    for (int half = 0; half < 2; ++half)
      asm("mma.sync.aligned." INSTRUCTION " {%0, %1}, {%2}, {%3}, {%0, %1};"
          : ACCUMULATOR(d[2 * half]), ACCUMULATOR(d[2 * half + 1]) : "r"(a.w[2 * k + half]), "r"(k ? b1 : b0));
#endif
  }
#endif
}
