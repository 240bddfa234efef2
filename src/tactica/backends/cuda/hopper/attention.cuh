// Each group of four warps takes 64 queries through the keys, KEYS at a time. One thread starts the copies.
// A row of Q or K lies in shared memory as DEPTH_ATOMS pieces of DEPTH_BYTES, and one of V likewise.
constexpr int TILE_ROWS = 64 * WARPGROUPS, ATOM_COLUMNS = WIDTH_BYTES / 2;
constexpr int Q_BYTES = TILE_ROWS * DEPTH_ATOMS * DEPTH_BYTES;
constexpr int K_BYTES = KEYS * DEPTH_ATOMS * DEPTH_BYTES, V_BYTES = KEYS * WIDTH_ATOMS * WIDTH_BYTES;
constexpr int V_START = Q_BYTES + STAGES * K_BYTES, BARRIERS = V_START + STAGES * V_BYTES;

extern "C" __global__ __launch_bounds__(128 * WARPGROUPS, BLOCKS_PER_SM) void KERNEL_NAME(
    const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k,
    const __grid_constant__ TensorMap map_v, PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  const u32 base = shared_address(memory), has_k = base + BARRIERS, has_v = has_k + 8 * STAGES, empty = has_v + 8 * STAGES;
  const int warp = warp_index(), lane = threadIdx.x % 32;
  if (threadIdx.x < STAGES) {
    init_barrier(has_k + 8 * lane, 1);
    init_barrier(has_v + 8 * lane, 1);
    init_barrier(empty + 8 * lane, 4 * WARPGROUPS);
  } else if (threadIdx.x == 32) {
    prefetch_map(&map_q);
    prefetch_map(&map_k);
    prefetch_map(&map_v);
  }
  publish_barriers<false>();
  const Tile tile = locate(blockIdx.x, ARGUMENTS);
  wait_for_previous();
  let_next_start();

  Ring<STAGES> ring, filled;
  auto copy_keys = [&](int start) {
    const u32 k_ready = has_k + 8 * filled.stage, v_ready = has_v + 8 * filled.stage;
    expect_bytes(k_ready, K_BYTES + (start ? 0 : Q_BYTES));
#pragma unroll
    for (int atom = 0; atom < DEPTH_ATOMS; ++atom) {
      const int feature = atom * DEPTH_BYTES / 2;
      if (!start) copy_q(&map_q, base + atom * TILE_ROWS * DEPTH_BYTES, k_ready, tile.batch, tile.row, feature, ARGUMENTS);
      const u32 target = base + Q_BYTES + filled.stage * K_BYTES + atom * KEYS * DEPTH_BYTES;
      copy_k(&map_k, target, k_ready, tile.batch, start, feature, ARGUMENTS);
    }
    expect_bytes(v_ready, V_BYTES);
#pragma unroll
    for (int atom = 0; atom < WIDTH_ATOMS; ++atom) {
      const u32 target = base + V_START + filled.stage * V_BYTES + atom * KEYS * WIDTH_BYTES;
      copy_v(&map_v, target, v_ready, tile.batch, start, atom * ATOM_COLUMNS, ARGUMENTS);
    }
  };
  if (warp == 0) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage, filled.advance())
      if (stage * KEYS < KEY_COUNT && is_elected()) copy_keys(stage * KEYS);
    __syncwarp();
  }

  Softmax<WIDTH_ATOMS, ATOM_COLUMNS> softmax(tile.batch, tile.row + warp * 16);
  const int first_masked = first_masked_key(tile.row, ARGUMENTS);
  int start = 0;
#pragma unroll 1
  for (; start < KEY_COUNT && !softmax.is_complete(start, first_masked); start += KEYS, ring.advance()) {
    softmax.load(start, ARGUMENTS);
    float scores[KEYS / 2];
    const u64 q = operand_at<DEPTH_BYTES>(base + warp / 4 * 64 * DEPTH_BYTES);
    const u64 k = operand_at<DEPTH_BYTES>(base + Q_BYTES + ring.stage * K_BYTES);
    wait_barrier(has_k + 8 * ring.stage, ring.parity);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
      const int atom = step / (DEPTH_BYTES / 32) * DEPTH_BYTES / 16, within = step % (DEPTH_BYTES / 32) * 2;
      wgmma_ss(scores, q + atom * TILE_ROWS + within, k + atom * KEYS + within, step);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);

    int weights[KEYS / 4];
    softmax.update(scores, weights, start, ARGUMENTS);
    const u64 v = operand_at<WIDTH_BYTES>(base + V_START + ring.stage * V_BYTES);
    wait_barrier(has_v + 8 * ring.stage, ring.parity);
    pin(weights);
#pragma unroll
    for (int atom = 0; atom < WIDTH_ATOMS; ++atom) pin(softmax.sums[atom]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
      for (int atom = 0; atom < WIDTH_ATOMS; ++atom)
        wgmma_rs(softmax.sums[atom], weights + 4 * step, v + (atom * KEYS / 16 + step) * WIDTH_BYTES);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int atom = 0; atom < WIDTH_ATOMS; ++atom) pin(softmax.sums[atom]);
    if (start + STAGES * KEYS < KEY_COUNT) {
      if (lane == 0) arrive(empty + 8 * ring.stage);
      if (warp == 0) {
        wait_barrier(empty + 8 * ring.stage, ring.parity);
        if (is_elected()) copy_keys(start + STAGES * KEYS);
        filled.advance();
        __syncwarp();
      }
    }
  }
  softmax.store(ARGUMENTS);
  // A block must not end while copies into its memory are under way.
  for (int stage = 0; IS_CAUSAL && stage < STAGES && start + stage * KEYS < KEY_COUNT; ++stage, ring.advance()) {
    wait_barrier(has_k + 8 * ring.stage, ring.parity);
    wait_barrier(has_v + 8 * ring.stage, ring.parity);
  }
}
