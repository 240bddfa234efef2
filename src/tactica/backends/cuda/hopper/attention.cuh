// Attention with no producer warp to take registers, so that many warps fit an SM and hide each other's waits.
// The last warp to finish with a stage refills it, and so none waits for another.
//   PERSISTENT  A block takes many tiles of queries, and copies the next while it works. That suits few keys.
//   SPLIT_KV    The blocks of a cluster each take part of the keys, and merge in distributed shared memory.
constexpr int WARPS = 4 * WARPGROUPS, PART_COUNT = Softmax<COLUMNS>::PART_COUNT;
using Part = Softmax<COLUMNS>::Part;

// This block's part of the keys, which may be empty.
INLINE KeySpan own_span(Tile tile, int rank, PARAMETERS) {
  const KeySpan all = key_span<TILE_ROWS>(tile, ARGUMENTS);
  if (SPLIT_KV == 1) return all;
  const int trips = (all.end - all.begin + KEYS - 1) / KEYS;
  return {all.begin + rank * trips / SPLIT_KV * KEYS, min(all.begin + (rank + 1) * trips / SPLIT_KV * KEYS, all.end)};
}

// Each warp's rows have one owner among the blocks, which gets what the others have found. Tells whether this is it.
INLINE bool merge(Softmax<COLUMNS> &softmax, const u8 *memory, u32 barrier, int warp, int rank) {
  const int owner = warp % SPLIT_KV;
  auto from = [&](int other) {
    return (const Part *)(memory + BARRIERS + BARRIER_BYTES) + (warp / SPLIT_KV * (SPLIT_KV - 1) + other) * PART_COUNT * 32 + threadIdx.x % 32;
  };
  if (rank != owner) {
    const u32 target = in_block(shared_address(from((rank - owner + SPLIT_KV - 1) % SPLIT_KV)), owner);
#pragma unroll
    for (int at = 0; at < PART_COUNT; ++at) {
      const Part part = softmax.part(at);
      send(target + 512 * at, in_block(barrier, owner), part.x[0], part.x[1], part.x[2], part.x[3]);
    }
    return false;
  }
  wait_barrier(barrier, 0);
#pragma unroll
  for (int other = 0; other < SPLIT_KV - 1; ++other) softmax.merge(from(other));
  return true;
}

extern "C" __global__ CLUSTER_SHAPE __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) void KERNEL_NAME(
    const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k,
    const __grid_constant__ TensorMap map_v, PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  const Tiles tiles = {shared_address(memory)};
  const u32 has_k = tiles.base + BARRIERS, has_v = has_k + 8 * STAGES, merged = has_v + 8 * STAGES;
  u32 *const finished = (u32 *)(memory + BARRIERS + 16 * STAGES + 8);
  const int warp = warp_index(), lane = threadIdx.x % 32, rank = SPLIT_KV > 1 ? rank_in_cluster() : 0;
  if (threadIdx.x < STAGES) {
    init_barrier(has_k + 8 * lane, 1);
    init_barrier(has_v + 8 * lane, 1);
    finished[lane] = 0;
  } else if (threadIdx.x == 32) {
    prefetch_map(&map_q);
    prefetch_map(&map_k);
    prefetch_map(&map_v);
  } else if (SPLIT_KV > 1 && threadIdx.x == 64) {
    init_barrier(merged, 1);
    expect_bytes(merged, WARPS / SPLIT_KV * (SPLIT_KV - 1) * PART_COUNT * 512);
  }
  publish_barriers<(SPLIT_KV > 1)>();

  // Every warp follows what is to be copied next, since any may be the one to start that.
  int at = blockIdx.x / SPLIT_KV, next_at = at;
  Tile next_tile = locate(at, ARGUMENTS);
  if (!RANGES_ARE_FIXED) wait_for_previous();
  KeySpan next = own_span(next_tile, rank, ARGUMENTS);
  Ring<Q_STAGES> next_q, q_ring;
  bool needs_q = true;
  auto refill = [&](u32 stage, bool is_unused) {
    if (next.begin >= next.end) return;
    if (is_elected() && (is_unused ? warp == 0 : atomicAdd(finished + stage, 1) % WARPS == WARPS - 1)) {
      expect_bytes(has_k + 8 * stage, K_BYTES + (needs_q ? Q_BYTES : 0));
      if (needs_q) tiles.load_q(&map_q, has_k + 8 * stage, next_q.stage, next_tile, ARGUMENTS);
      tiles.load_k(&map_k, has_k + 8 * stage, stage, next_tile.batch, next.begin, ARGUMENTS);
      expect_bytes(has_v + 8 * stage, V_BYTES);
      tiles.load_v(&map_v, has_v + 8 * stage, stage, next_tile.batch, next.begin, ARGUMENTS);
    }
    __syncwarp();
    next.begin += KEYS;
    needs_q = PERSISTENT && next.begin >= next.end && (next_at += gridDim.x) < TILES;
    if (needs_q) next_tile = locate(next_at, ARGUMENTS), next = own_span(next_tile, rank, ARGUMENTS), next_q.advance();
  };
  Tile tile = next_tile;
  KeySpan span = next;
  if (RANGES_ARE_FIXED) wait_for_previous();
  let_next_start();
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) refill(stage, true);

  Ring<STAGES> ring;
#pragma unroll 1
  while (true) {
    Softmax<COLUMNS> softmax(tile.batch, tile.row + warp * 16, ARGUMENTS);
    softmax.prefetch(span.begin, ARGUMENTS);
#pragma unroll 1
    for (int start = span.begin; IS_ONE_TRIP || start < span.end; start += KEYS) {
      float scores[KEYS / 2] = {};  // The zeros cost nothing, and keep ptxas from holding these all through the loop.
      wait_barrier(has_k + 8 * ring.stage, ring.parity);
      tiles.start_qk(scores, warp / 4, q_ring.stage, ring.stage);
      wgmma_wait<0>();
      pin(scores);

      int weights[KEYS / 4];
      softmax.exponentiate(scores, start, start + KEYS, IS_ONE_TRIP ? start : span.end, ARGUMENTS);
      if (start != span.begin) softmax.rescale();
      softmax.pack(scores, weights);
      wait_barrier(has_v + 8 * ring.stage, ring.parity);
      pin(weights);
      pin(softmax.output);
      tiles.start_pv(softmax.output, weights, ring.stage);
      wgmma_wait<0>();
      pin(softmax.output);
      if (PERSISTENT || !IS_ONE_TRIP) refill(ring.stage, false);
      ring.advance();
      if (IS_ONE_TRIP) break;
    }
    if (SPLIT_KV == 1 || merge(softmax, memory, merged, warp, rank)) softmax.store(ARGUMENTS);
    if (!PERSISTENT || (at += gridDim.x) >= TILES) return;
    tile = locate(at, ARGUMENTS), span = own_span(tile, rank, ARGUMENTS), q_ring.advance();
  }
}
