// The two GEMMs of attention, for a warp's 16 queries and a tile of KEYS keys in shared memory.

// scores += Q . K', where `row` is the query whose address this lane gives to ldmatrix.
INLINE void multiply_qk(float *scores, const Chunk *q, int row, const Chunk *k, int lane) {
#pragma unroll
  for (int at = 0; at < HEAD_CHUNKS; at += 2) {
    const Chunk rows = fragments(q + swizzled<HEAD_CHUNKS>(row, at + lane / 16));
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) {
      const Chunk keys = fragments(k + 16 * n * HEAD_CHUNKS + swizzled<HEAD_CHUNKS>(lane / 16 * 8 + lane % 8, at + lane / 8 % 2));
      multiply(scores + 8 * n, rows, keys.w[0], keys.w[1]);
      multiply(scores + 8 * n + 4, rows, keys.w[2], keys.w[3]);
    }
  }
}

// output += P . V, where `weights` holds P in 16 bits.
INLINE void multiply_pv(float *output, const int *weights, const Chunk *v, int lane) {
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    const int *own = weights + 4 * step;
    const Chunk rows = {{(u32)own[0], (u32)own[1], (u32)own[2], (u32)own[3]}};
#pragma unroll
    for (int at = 0; at < WIDTH_CHUNKS; at += 2) {
      const Chunk values = transposed_fragments(v + 16 * step * WIDTH_CHUNKS + swizzled<WIDTH_CHUNKS>(lane % 16, at + lane / 16));
      multiply(output + 4 * at, rows, values.w[0], values.w[1]);
      multiply(output + 4 * at + 4, rows, values.w[2], values.w[3]);
    }
  }
}
