struct alignas(64) TensorMap { u64 opaque[16]; };

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }
INLINE u32 rank_in_cluster() { u32 rank; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank)); return rank; }
INLINE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}
// The shuffle tells the compiler that a warp's threads agree, so that what follows from it stays in uniform registers.
INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void prefetch_map(const TensorMap *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

INLINE void init_barrier(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
template <bool CLUSTERED> INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (CLUSTERED) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
INLINE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
INLINE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}
// Stores 16 bytes in another block of the cluster, where they count toward a barrier.
INLINE void send(u32 address, u32 barrier, float a, float b, float c, float d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(address), "r"(barrier), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}
INLINE void wait_barrier(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// A position in a ring of buffers, with the parity of the pass.
template <int LENGTH> struct Ring {
  u32 stage = 0, parity = 0;
  INLINE void advance() { if (++stage == LENGTH) stage = 0, parity ^= 1; }
  INLINE void skip(u32 count) { stage += count, parity ^= stage / LENGTH & 1, stage %= LENGTH; }
};

// Describes swizzled rows of BYTES in shared memory to the tensor cores. An operand that lies across its K may be
// several swizzle atoms wide, APART bytes from each other.
template <int BYTES, int APART = 16> INLINE u64 operand_at(u32 address) {
  constexpr u64 MODE = BYTES == 128 ? 1 : BYTES == 64 ? 2 : 3;
  return MODE << 62 | (u64)(BYTES / 2) << 32 | (u32)(APART / 16) << 16 | (address & 0x3ffff) >> 4;
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of these registers across the asynchronous wgmmas.
template <int N> INLINE void pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> INLINE void pin(int (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}
