// Attention over many keys, pipelined as FlashAttention-3 is. Blocks are persistent, and a producer warp feeds them by TMA.
// A warpgroup computes one tile's softmax while the tensor cores run the PV product of the tile before.
//   PING_PONG  Warpgroups take turns to start their GEMMs, so that one's softmax meets another's GEMMs.
//   RUN        A block takes this many neighbouring tiles at a time. Under a causal mask, two are a long and a short one.
extern "C" __global__ __launch_bounds__(128 * WARPGROUPS + 128, 1) void KERNEL_NAME(
    const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k,
    const __grid_constant__ TensorMap map_v, PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  const Tiles tiles = {shared_address(memory)};
  const u32 has_k = tiles.base + BARRIERS, has_v = has_k + 8 * STAGES, has_q = has_v + 8 * STAGES;
  const u32 free_k = has_q + 8, free_v = free_k + 8 * STAGES, free_q = free_v + 8 * STAGES;
  const int warp = warp_index(), lane = threadIdx.x % 32;
  if (threadIdx.x <= 2 * STAGES) {
    init_barrier(has_k + 8 * lane, 1);
    init_barrier(free_k + 8 * lane, 4 * WARPGROUPS);
  } else if (threadIdx.x == 32) {
    prefetch_map(&map_q);
    prefetch_map(&map_k);
    prefetch_map(&map_v);
  }
  publish_barriers<false>();
  auto following = [](int at) { return (at + 1) % RUN ? at + 1 : at + 1 + ((int)gridDim.x - 1) * RUN; };

  Ring<STAGES> ring;
  u32 q_parity = 0;
  if (warp >= 4 * WARPGROUPS) {
    if (WARPGROUPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == 4 * WARPGROUPS && is_elected()) {
      wait_for_previous();
#pragma unroll 1
      for (int at = blockIdx.x * RUN; at < TILES; at = following(at), q_parity ^= 1) {
        const Tile tile = locate(at, ARGUMENTS);
        const KeySpan span = key_span<TILE_ROWS>(tile, ARGUMENTS);
#pragma unroll 1
        for (int start = span.begin; start < span.end; start += KEYS, ring.advance()) {
          wait_barrier(free_k + 8 * ring.stage, ring.parity ^ 1);
          expect_bytes(has_k + 8 * ring.stage, K_BYTES);
          tiles.load_k(&map_k, has_k + 8 * ring.stage, ring.stage, tile.batch, start, ARGUMENTS);
          if (start == span.begin) {
            wait_barrier(free_q, q_parity ^ 1);
            expect_bytes(has_q, Q_BYTES);
            tiles.load_q(&map_q, has_q, 0, tile, ARGUMENTS);
          }
          wait_barrier(free_v + 8 * ring.stage, ring.parity ^ 1);
          expect_bytes(has_v + 8 * ring.stage, V_BYTES);
          tiles.load_v(&map_v, has_v + 8 * ring.stage, ring.stage, tile.batch, start, ARGUMENTS);
        }
      }
    }
  } else {
    if (WARPGROUPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    const int group = warp / 4;
    auto await_turn = [&] { if (PING_PONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); };
    auto pass_turn = [&] { if (PING_PONG) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % WARPGROUPS) : "memory"); };
    auto release = [&](u32 barrier) { if (lane == 0) arrive(barrier); };
    if (group == WARPGROUPS - 1) pass_turn();
    wait_for_previous();
    let_next_start();
#pragma unroll 1
    for (int at = blockIdx.x * RUN; at < TILES; at = following(at), q_parity ^= 1) {
      const Tile tile = locate(at, ARGUMENTS);
      const KeySpan span = key_span<TILE_ROWS>(tile, ARGUMENTS);
      Softmax<COLUMNS> softmax(tile.batch, tile.row + warp * 16, ARGUMENTS);
      float scores[KEYS / 2];
      int weights[KEYS / 4];
      softmax.prefetch(span.begin, ARGUMENTS);
      wait_barrier(has_k + 8 * ring.stage, ring.parity);
      wait_barrier(has_q, q_parity);
      await_turn();
      tiles.start_qk(scores, group, 0, ring.stage);
      pass_turn();
      wgmma_wait<0>();
      pin(scores);
      release(free_k + 8 * ring.stage);
      if (span.begin + KEYS >= span.end) release(free_q);
      softmax.exponentiate(scores, span.begin, span.begin + KEYS, span.end, ARGUMENTS);
      softmax.pack(scores, weights);
      wait_barrier(has_v + 8 * ring.stage, ring.parity);
#pragma unroll 1
      for (int start = span.begin + KEYS; start < span.end; start += KEYS) {
        const u32 before = ring.stage;
        ring.advance();
        wait_barrier(has_k + 8 * ring.stage, ring.parity);
        pin(weights);
        pin(softmax.output);
        await_turn();
        tiles.start_qk(scores, group, 0, ring.stage);
        tiles.start_pv(softmax.output, weights, before);
        pass_turn();
        wgmma_wait<1>();
        pin(scores);
        release(free_k + 8 * ring.stage);
        if (start + KEYS >= span.end) release(free_q);
        softmax.exponentiate(scores, start, start + KEYS, span.end, ARGUMENTS);
        pin(scores);
        // This wait is a loop, which also keeps the assembler from moving the next one ahead of the exponentials.
        wait_barrier(has_v + 8 * ring.stage, ring.parity);
        wgmma_wait<0>();
        pin(softmax.output);
        pin(weights);
        release(free_v + 8 * before);
        softmax.rescale();
        softmax.pack(scores, weights);
      }
      pin(weights);
      pin(softmax.output);
      tiles.start_pv(softmax.output, weights, ring.stage);
      wgmma_wait<0>();
      pin(softmax.output);
      release(free_v + 8 * ring.stage);
      ring.advance();
      softmax.store(ARGUMENTS);
    }
    if (group == 0) await_turn();  // The last turn was passed to it.
  }
}
