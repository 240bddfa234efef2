// A persistent, warp-specialized GEMM. One producer warp copies tiles of A into a ring of stages by TMA, another those of
// B, and WARPGROUPS consumer warpgroups multiply them with wgmma.
//   PING_PONG       Each warpgroup takes its own tile, so that one's epilogue overlaps the other's main loop.
//   SPLIT_K         The blocks of a cluster each take part of K, and add their accumulators in distributed shared memory.
//   MULTICAST       The blocks of a cluster each copy part of a tile of B to all of them.
//   RESIDENT_STEPS  A block's slice of the weights stays in shared memory for all of its tiles.
//   SLIDE           In a convolution, this many taps along a line of pixels share one copy of A. Each tap starts GAP rows
//                   after the one before, so the copy has REACH more rows than the tile.
//   SHUFFLES        B's rows are copied as they lie, and four threads trade results until each has whole units.
//   MOMENT_BLOCKS   The statistics of a norm that was folded in come from so many stored sums for each row.
//   SCANS_ROWS      The consumers find them instead by reading A, while wgmma does.
//   AHEAD           The epilogue loads for so many units ahead. For the first EARLY, it does before the main loop.
constexpr int SHARING = PING_PONG ? 1 : WARPGROUPS, CLUSTER = SPLIT_K * MULTICAST;
constexpr int TILE_ROWS = 64 * BLOCKS * SHARING, A_BYTES = (TILE_ROWS + (REACH + 7) / 8 * 8) * ROW_BYTES;
constexpr int TAP_BYTES = TILE_COLUMNS * ROW_BYTES, B_BYTES = SLIDE * TAP_BYTES, GAP = SLIDE > 1 ? REACH / (SLIDE - 1) : 0;
constexpr int B_START = STAGES * A_BYTES, PARTIALS_START = B_START + (RESIDENT_STEPS ? RESIDENT_STEPS : STAGES) * B_BYTES;
constexpr int PARTIALS_BYTES = SPLIT_K > 1 ? TILE_ROWS * TILE_COLUMNS * 4 : 0;
// A unit is LANES neighbouring columns of one row. B's rows are copied in the order that gives a thread whole units.
constexpr int OWN_ROWS = 2 * BLOCKS, UNITS = OWN_ROWS * TILE_COLUMNS / (4 * LANES), OWN_UNITS = UNITS / SPLIT_K;

INLINE Accumulator &element(Accumulator (&acc)[BLOCKS][TILE_COLUMNS / 2], int unit, int lane) {
  return acc[unit % OWN_ROWS / 2][(unit / OWN_ROWS * LANES / 2 + lane / 2) * 4 + unit % 2 * 2 + lane % 2];
}

INLINE void trade_pairs(Accumulator (&acc)[BLOCKS][TILE_COLUMNS / 2], int unit, int quad) {
#pragma unroll
  for (int bit = 1; bit < LANES / 2; bit *= 2)
#pragma unroll
    for (int i = 0; i < LANES; ++i)
      if (!(i & 2 * bit)) {
        Accumulator &low = element(acc, unit, i), &high = element(acc, unit, i + 2 * bit);
        const Accumulator got = __shfl_xor_sync(~0u, quad & bit ? low : high, bit);
        low = quad & bit ? got : low, high = quad & bit ? high : got;
      }
}

INLINE void send(u32 address, u32 barrier, int a, int b, int c, int d) {
  send(address, barrier, __int_as_float(a), __int_as_float(b), __int_as_float(c), __int_as_float(d));
}
struct alignas(16) Four { Accumulator x[4]; };

extern "C" __global__ CLUSTER_SHAPE __launch_bounds__(THREADS, BLOCKS_PER_SM) void KERNEL_NAME(
    const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b, PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  const u32 base = shared_address(memory), full = base + PARTIALS_START + PARTIALS_BYTES, empty = full + 8 * STAGES;
  const u32 kept = empty + 8 * STAGES, summed = kept + 8;
  const int warp = warp_index(), lane = threadIdx.x % 32, rank = CLUSTER > 1 ? rank_in_cluster() : 0;
  const int first_tile = blockIdx.x / CLUSTER, tile_step = SPLIT_K > 1 ? TILES : gridDim.x / CLUSTER;
  const int first = SPLIT_K > 1 ? rank * STEPS / SPLIT_K : 0, last = SPLIT_K > 1 ? (rank + 1) * STEPS / SPLIT_K : STEPS;
  const int half = MULTICAST > 1 ? rank : 0;
  if (warp == 0) {
    if (lane < STAGES) {
      init_barrier(full + 8 * lane, RESIDENT_STEPS ? 1 : 2);
      init_barrier(empty + 8 * lane, 4 * SHARING * MULTICAST);
    }
    if (lane == 0) {
      init_barrier(kept, 1);
      init_barrier(summed, 1);
      if (SPLIT_K > 1) expect_bytes(summed, PARTIALS_BYTES);
    }
  } else if (threadIdx.x == 32) {
    prefetch_map(&map_a);
    prefetch_map(&map_b);
  }
  publish_barriers<(CLUSTER > 1)>();

  Ring<STAGES> ring;
  if (warp >= 4 * WARPGROUPS) {
    if (REALLOCATES) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 4 * WARPGROUPS) {
      if (is_elected()) {
        Tile tile = locate(first_tile, half, ARGUMENTS);
        wait_for_previous();
        for (int at = first_tile; at < TILES; at += tile_step, tile = locate(at, half, ARGUMENTS)) {
#pragma unroll 1
          for (int step = first; step < last; ++step, ring.advance()) {
            wait_barrier(empty + 8 * ring.stage, ring.parity ^ 1);
            expect_bytes(full + 8 * ring.stage, (TILE_ROWS + REACH) * ROW_BYTES);
            copy_a(&map_a, base + ring.stage * A_BYTES, full + 8 * ring.stage, tile, step, ARGUMENTS);
          }
        }
      }
    } else if (warp == 4 * WARPGROUPS + 1) {
      if (is_elected()) {
        auto copy_taps = [&](u32 target, u32 barrier, Tile tile, int step) {
#pragma unroll
          for (int slid = 0; slid < SLIDE; ++slid)
            copy_b(&map_b, target + slid * TAP_BYTES + half * (TAP_BYTES / MULTICAST), barrier, tile, step, slid, half, ARGUMENTS);
        };
        if (!B_IS_FIXED) wait_for_previous();
        if (RESIDENT_STEPS) {
          const Tile tile = locate(first_tile, half, ARGUMENTS);
          expect_bytes(kept, (last - first) * B_BYTES);
#pragma unroll 1
          for (int step = first; step < last; ++step) copy_taps(base + B_START + (step - first) * B_BYTES, kept, tile, step);
        } else {
          for (int at = first_tile; at < TILES; at += tile_step) {
            const Tile tile = locate(at, half, ARGUMENTS);
#pragma unroll 1
            for (int step = first; step < last; ++step, ring.advance()) {
              if (B_IS_FIXED && at == first_tile && step == first + STAGES) {
                // The ring is full, and the kernel before may still be running: fetch the rest as far as L2.
#pragma unroll 1
                for (int later = step + tile.row / TILE_ROWS / MULTICAST; later < last; later += ROW_TILES)
                  for (int slid = 0; slid < SLIDE; ++slid) prefetch_b(&map_b, tile, later, slid, half, ARGUMENTS);
              }
              wait_barrier(empty + 8 * ring.stage, ring.parity ^ 1);
              expect_bytes(full + 8 * ring.stage, B_BYTES);
              copy_taps(base + B_START + ring.stage * B_BYTES, full + 8 * ring.stage, tile, step);
            }
          }
          // The other block signals these barriers, so they must outlive its last wgmma.
          if (MULTICAST > 1)
            for (int left = STAGES; left; --left, ring.advance()) wait_barrier(empty + 8 * ring.stage, ring.parity ^ 1);
        }
      }
    }
  } else {
    if (REALLOCATES) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int group = warp / 4, own_start = PING_PONG ? 0 : group * 64 * BLOCKS;
    const int own_tile = first_tile + (PING_PONG ? group * tile_step : 0);
    auto release = [&](u32 stage) {
      if (MULTICAST > 1) { if (lane < MULTICAST) arrive_in_block(empty + 8 * stage, lane); }
      else if (lane == 0) arrive(empty + 8 * stage);
    };
    if (PING_PONG && group) ring.skip(STEPS);
    wait_for_previous();
    let_next_start();  // Any sooner, and its blocks would pile up on the few SMs that have room.
    u32 largest = 0;  // It is tested after the last tile, since ptxas would hold a tile's stores back for the test.
    for (int at = own_tile; at < TILES; at += tile_step * (PING_PONG ? 2 : 1)) {
      const Tile tile = locate(at, half, ARGUMENTS);
      const int top = tile.row + own_start + warp % 4 * 16 + lane / 4;
      const int left = tile.column / LANES + (SHUFFLES && LANES == 4 ? lane % 2 * 2 + lane / 2 % 2 : lane % 4);
      auto unit_of = [&](int own) { return SPLIT_K > 1 ? own * SPLIT_K + rank : own; };
      auto row_of = [&](int own) { return top + unit_of(own) % OWN_ROWS / 2 * 64 + unit_of(own) % 2 * 8; };
      auto column_of = [&](int own) { return left + unit_of(own) / OWN_ROWS * 4; };
      Epilogue epilogues[OWN_UNITS];
      auto load_units = [&](int begin, int end) {
#pragma unroll
        for (int own = 0; own < OWN_UNITS; ++own)
          if (begin <= own && own < end) epilogues[own].load(tile.batch, row_of(own), column_of(own), ARGUMENTS);
      };
#if MOMENT_BLOCKS
      BlockMoments<OWN_ROWS, HOLDS_MOMENTS> moments;
      moments.load(row_of, ARGUMENTS);
#endif
      load_units(0, EARLY);

      if (RESIDENT_STEPS && at == own_tile) wait_barrier(kept, 0);
      if (PING_PONG && at != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
      Accumulator acc[BLOCKS][TILE_COLUMNS / 2], running[BLOCKS][TILE_COLUMNS / 2];
#pragma unroll
      for (int i = 0; i < BLOCKS * TILE_COLUMNS / 2; ++i) acc[i / (TILE_COLUMNS / 2)][i % (TILE_COLUMNS / 2)] = 0;
#if SCANS_ROWS
      Moments moments[OWN_ROWS];
#endif
      int start = first;
#pragma unroll 1
      do {
        const int end = PROMOTED_STEPS ? min(start + PROMOTED_STEPS, last) : last;
        u32 previous = 0;
#pragma unroll 1
        for (int step = start; step < end; ++step, ring.advance()) {
          const u64 a = operand_at<ROW_BYTES>(base + ring.stage * A_BYTES + own_start * ROW_BYTES);
          const u64 b = operand_at<ROW_BYTES>(base + B_START + (RESIDENT_STEPS ? step - first : ring.stage) * B_BYTES);
          wait_barrier(full + 8 * ring.stage, ring.parity);
          wgmma_fence();
          // The swizzle is a function of the address, so an operand may start at any row.
#pragma unroll
          for (int slid = 0; slid < SLIDE; ++slid)
#pragma unroll
            for (int k = 0; k < ROW_BYTES / 32; ++k)
#pragma unroll
              for (int block = 0; block < BLOCKS; ++block)
                wgmma_ss(running[block], a + (block * 64 + slid * GAP) * (ROW_BYTES / 16) + 2 * k,
                         b + slid * (TAP_BYTES / 16) + 2 * k, slid || k || step != start);
          wgmma_commit();
#if SCANS_ROWS
          // The swizzle only permutes a row. Odd rows start in the other half of theirs, and so in other banks.
          constexpr int PIECES = ROW_BYTES == 128 ? 2 : 1;
          using Piece = Words<ROW_BYTES / 16 / PIECES>;
#pragma unroll
          for (int own = 0; own < OWN_ROWS; ++own) {
            const int row = own_start + own / 2 * 64 + warp % 4 * 16 + own % 2 * 8 + lane / 4;
            const Piece *pieces = (const Piece *)(memory + ring.stage * A_BYTES + row * ROW_BYTES) + lane % 4;
#pragma unroll
            for (int i = 0; i < PIECES; ++i) moments[own].add(pieces[(i + lane / 4) % PIECES * 4], !i && step == first);
          }
          __syncwarp();
#endif
          wgmma_wait<1>();
          if (step != start) release(previous);
          previous = ring.stage;
        }
        if (PING_PONG && end == last) {
          if (at + tile_step < TILES) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
          ring.skip(STEPS);
        }
        wgmma_wait<0>();
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
          pin(running[block]);
#pragma unroll
          for (int i = 0; i < TILE_COLUMNS / 2; ++i) acc[block][i] = PROMOTED_STEPS ? acc[block][i] + running[block][i] : running[block][i];
        }
        release(previous);
        start = end;
      } while (PROMOTED_STEPS && start < last);
#if MOMENT_BLOCKS
      float statistics[OWN_ROWS][3];
      moments.finish(statistics);
#elif SCANS_ROWS
      float statistics[OWN_ROWS][3];
#pragma unroll
      for (int own = 0; own < OWN_ROWS; ++own) moments[own].finish(statistics[own]);
#endif
      load_units(EARLY, AHEAD);

#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit)
        if (SHUFFLES && SPLIT_K > 1) trade_pairs(acc, unit, lane % 4);
      constexpr int FOURS = LANES / 4, PLANE = 128 * WARPGROUPS;
      if (SPLIT_K > 1) {
#pragma unroll
        for (int unit = 0; unit < UNITS; ++unit)
#pragma unroll
          for (int four = 0; four < FOURS; ++four) {
            const int place = ((rank * OWN_UNITS + unit / SPLIT_K) * FOURS + four) * PLANE + threadIdx.x;
            send(in_block(base + PARTIALS_START, unit % SPLIT_K) + 16 * place, in_block(summed, unit % SPLIT_K),
                 element(acc, unit, 4 * four), element(acc, unit, 4 * four + 1),
                 element(acc, unit, 4 * four + 2), element(acc, unit, 4 * four + 3));
          }
        wait_barrier(summed, 0);
      }
#pragma unroll
      for (int own = 0; own < OWN_UNITS; ++own) {
        if (SHUFFLES && SPLIT_K == 1) trade_pairs(acc, own, lane % 4);
        Accumulator result[LANES + 3];
#if MOMENT_BLOCKS || SCANS_ROWS
#pragma unroll
        for (int i = 0; i < 3; ++i) result[LANES + i] = statistics[own % OWN_ROWS][i];
#endif
#pragma unroll
        for (int i = 0; i < LANES; ++i) result[i] = SPLIT_K > 1 ? 0 : element(acc, own, i);
        if (SPLIT_K > 1) {
#pragma unroll
          for (int part = 0; part < SPLIT_K; ++part)
#pragma unroll
            for (int four = 0; four < FOURS; ++four) {
              const Four got = ((const Four *)(memory + PARTIALS_START))[((part * OWN_UNITS + own) * FOURS + four) * PLANE + threadIdx.x];
#pragma unroll
              for (int i = 0; i < 4; ++i) result[4 * four + i] += got.x[i];
            }
        }
        epilogues[own].finish(result, largest, tile.batch, row_of(own), column_of(own), ARGUMENTS);
        if ((own + 1) % OWN_ROWS == 0) {
#pragma unroll
          for (int next = own + 1 + AHEAD - OWN_ROWS; next <= own + AHEAD && next < OWN_UNITS; ++next)
            epilogues[next].load(tile.batch, row_of(next), column_of(next), ARGUMENTS);
        }
      }
    }
    watch_tile(largest, ARGUMENTS);
  }
}
