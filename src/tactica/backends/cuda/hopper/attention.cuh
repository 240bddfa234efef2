// Attention over few keys. A block takes one tile of queries, and its first warp also starts the copies. It has no
// producer warp to take registers, so several blocks fit an SM and hide each other's waits.
extern "C" __global__ __launch_bounds__(128 * WARPGROUPS, BLOCKS_PER_SM) void KERNEL_NAME(
    const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k,
    const __grid_constant__ TensorMap map_v, PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  const Tiles tiles = {shared_address(memory)};
  const u32 has_k = tiles.base + BARRIERS, has_v = has_k + 8 * STAGES, empty = has_v + 8 * STAGES;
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
  if (!RANGES_ARE_FIXED) wait_for_previous();
  const KeySpan span = key_span<TILE_ROWS>(tile, ARGUMENTS);
  Softmax<COLUMNS> softmax(tile.batch, tile.row + warp * 16, ARGUMENTS);
  if (RANGES_ARE_FIXED) wait_for_previous();
  let_next_start();

  Ring<STAGES> ring;
  auto copy_keys = [&](int start, u32 stage, bool with_q) {
    expect_bytes(has_k + 8 * stage, K_BYTES + (with_q ? Q_BYTES : 0));
    if (with_q) tiles.load_q(&map_q, has_k + 8 * stage, tile, ARGUMENTS);
    tiles.load_k(&map_k, has_k + 8 * stage, stage, tile.batch, start, ARGUMENTS);
    expect_bytes(has_v + 8 * stage, V_BYTES);
    tiles.load_v(&map_v, has_v + 8 * stage, stage, tile.batch, start, ARGUMENTS);
  };
  if (warp == 0) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
      if (span.begin + stage * KEYS < span.end && is_elected()) copy_keys(span.begin + stage * KEYS, stage, !stage);
    __syncwarp();
  }

  softmax.prefetch(span.begin, ARGUMENTS);
#pragma unroll 1
  for (int start = span.begin; start < span.end; start += KEYS, ring.advance()) {
    float scores[KEYS / 2];
    wait_barrier(has_k + 8 * ring.stage, ring.parity);
    tiles.start_qk(scores, warp / 4, ring.stage);
    wgmma_wait<0>();
    pin(scores);

    int weights[KEYS / 4];
    softmax.exponentiate(scores, start, start + KEYS, span.end, ARGUMENTS);
    if (start != span.begin) softmax.rescale();
    softmax.pack(scores, weights);
    wait_barrier(has_v + 8 * ring.stage, ring.parity);
    pin(weights);
    pin(softmax.output);
    tiles.start_pv(softmax.output, weights, ring.stage);
    wgmma_wait<0>();
    pin(softmax.output);
    if (start + STAGES * KEYS < span.end) {
      if (lane == 0) arrive(empty + 8 * ring.stage);
      if (warp == 0) {
        wait_barrier(empty + 8 * ring.stage, ring.parity);
        if (is_elected()) copy_keys(start + STAGES * KEYS, ring.stage, false);
        __syncwarp();
      }
    }
  }
  softmax.store(ARGUMENTS);
}
