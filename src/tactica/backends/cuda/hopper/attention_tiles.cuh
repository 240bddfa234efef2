// What Hopper's two attention kernels share. Each warpgroup takes 64 queries through the keys, KEYS at a time.
// A row of Q or K lies in shared memory as HEAD_ATOMS swizzle atoms of HEAD_BYTES, and one of V likewise.
constexpr int TILE_ROWS = 64 * WARPGROUPS, COLUMNS = WIDTH_ATOMS * WIDTH_BYTES / 2;
constexpr int Q_BYTES = TILE_ROWS * HEAD_ATOMS * HEAD_BYTES;
constexpr int K_BYTES = KEYS * HEAD_ATOMS * HEAD_BYTES, V_BYTES = KEYS * WIDTH_ATOMS * WIDTH_BYTES;
constexpr int K_START = Q_STAGES * Q_BYTES, V_START = K_START + STAGES * K_BYTES, BARRIERS = V_START + STAGES * V_BYTES;

struct Tiles {
  u32 base;

  INLINE void load_q(const TensorMap *map, u32 barrier, u32 stage, Tile tile, PARAMETERS) const {
#pragma unroll
    for (int atom = 0; atom < HEAD_ATOMS; ++atom)
      copy_q(map, base + stage * Q_BYTES + atom * TILE_ROWS * HEAD_BYTES, barrier, tile.batch, tile.row, atom * HEAD_BYTES / 2, ARGUMENTS);
  }
  INLINE void load_k(const TensorMap *map, u32 barrier, u32 stage, int batch, int start, PARAMETERS) const {
#pragma unroll
    for (int atom = 0; atom < HEAD_ATOMS; ++atom)
      copy_k(map, base + K_START + stage * K_BYTES + atom * KEYS * HEAD_BYTES, barrier, batch, start, atom * HEAD_BYTES / 2, ARGUMENTS);
  }
  INLINE void load_v(const TensorMap *map, u32 barrier, u32 stage, int batch, int start, PARAMETERS) const {
#pragma unroll
    for (int atom = 0; atom < WIDTH_ATOMS; ++atom)
      copy_v(map, base + V_START + stage * V_BYTES + atom * KEYS * WIDTH_BYTES, barrier, batch, start, atom * WIDTH_BYTES / 2, ARGUMENTS);
  }

  // These start a GEMM, as one wgmma group.
  INLINE void start_qk(float (&scores)[KEYS / 2], int warpgroup, u32 q_stage, u32 stage) const {
    const u64 q = operand_at<HEAD_BYTES>(base + q_stage * Q_BYTES + warpgroup * 64 * HEAD_BYTES);
    const u64 k = operand_at<HEAD_BYTES>(base + K_START + stage * K_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; ++step) {
      const int atom = step / (HEAD_BYTES / 32) * HEAD_BYTES / 16, within = step % (HEAD_BYTES / 32) * 2;
      wgmma_ss(scores, q + atom * TILE_ROWS + within, k + atom * KEYS + within, step);
    }
    wgmma_commit();
  }
  INLINE void start_pv(float (&output)[COLUMNS / 2], const int (&weights)[KEYS / 4], u32 stage) const {
    const u64 v = operand_at<WIDTH_BYTES, KEYS * WIDTH_BYTES>(base + V_START + stage * V_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) wgmma_rs(output, weights + 4 * step, v + step * WIDTH_BYTES);
    wgmma_commit();
  }
};
