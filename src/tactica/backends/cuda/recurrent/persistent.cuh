// A group of BLOCKS blocks takes 8 * ITEM_TILES items of one direction through all the steps.
//
// A warp holds the weights of all GATES of 8 units, over one of SPLIT_K parts of K, and a block has UNIT_TILES
// such tiles of units. The weights are the tensor cores' rows, and the items their columns. A thread thus ends with
// every gate of one unit for two items, whose states it keeps. In each round it publishes one state of both, and each
// block gathers those of the whole group in its shared memory.
constexpr int THREADS = 32 * UNIT_TILES * SPLIT_K, UNITS = 8 * UNIT_TILES * BLOCKS;
// A word holds PACKED values, and a span is the part of K of which four lanes hold 16 bytes each.
constexpr int SPAN = 16 * PACKED, WORDS = 2 / PACKED, CHAINS = IS_MMA && ITEM_TILES < 4 ? 4 / ITEM_TILES : 1;
constexpr int BUFFER_CHUNKS = ITEM_TILES * ROWS * WORDS, PUBLISHED_WORDS = ITEM_TILES * UNITS * 4 * WORDS;

// A unit's row in shared memory. A lane's weights are neighbours, and this order puts them where mma.sync has them.
INLINE int row_of(int unit) {
  return unit / SPAN * SPAN + unit / PACKED % 4 * 4 * PACKED + unit / (4 * PACKED) % 4 * PACKED + unit % PACKED;
}
INLINE u32 as_operand(u32 word) { return IS_MMA && PACKED == 1 ? rounded_to_tf32(word) : word; }

struct BlockGroup {
  Chunk *buffers;
  float2 *partials;
  u64 *mailbox;
  const Weight *weights;
  Chunk kept[GATES][KEPT_SPANS];
  int lane, tile, part, unit;
  u32 round = 0, barriers;

  INLINE bool has_states() const { return SPLIT_K == ITEM_TILES || part < ITEM_TILES; }
  INLINE Chunk *buffer() const { return buffers + round % BUFFERS * BUFFER_CHUNKS; }

  INLINE BlockGroup(Chunk *memory, u64 *mailboxes) {
    lane = threadIdx.x % 32, tile = threadIdx.x / 32 % UNIT_TILES, part = SPLIT_K > 1 ? threadIdx.x / 32 / UNIT_TILES : 0;
    unit = (blockIdx.x % BLOCKS * UNIT_TILES + tile) * 8 + lane / 4;
    buffers = memory + 1, partials = (float2 *)(buffers + BUFFERS * BUFFER_CHUNKS);
    mailbox = mailboxes + (i64)(blockIdx.x / BLOCKS) * 2 * PUBLISHED_WORDS;
    for (int i = threadIdx.x; i < BUFFERS * BUFFER_CHUNKS; i += THREADS) {  // Nobody publishes the padding.
      const int row = i / WORDS;
      if (row % ROWS >= UNITS) buffers[row_of(row) * WORDS + i % WORDS] = Chunk{};
    }
#if IN_CLUSTER
    barriers = shared_address(memory);
    if (threadIdx.x == 0) init_barrier(barriers, 1), init_barrier(barriers + 8, 1);
    publish_barriers<true>();
#endif
  }

  INLINE Chunk load_weights(int gate, int span) const {
    const int first = (part * SPANS + span) * SPAN + lane % 4 * 4 * PACKED;
    const Weight *from = weights + gate * HIDDEN * HIDDEN + first;
    Chunk found = {};
    if (sizeof(Weight) * PACKED == 4 && HIDDEN % (4 * PACKED) == 0) {
      if (SPLIT_K * SPANS * SPAN == HIDDEN || first < HIDDEN) found = *(const Chunk *)from;
    } else {
#pragma unroll
      for (int i = 0; i < 4 * PACKED; ++i)
        if (first + i < HIDDEN) found.w[i / PACKED] |= PACKED == 1 ? bits_of_float(WIDEN(from[i])) : (u32)from[i] << i % 2 * 16;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) found.w[i] = as_operand(found.w[i]);
    return found;
  }

  // The first KEPT_SPANS stay in registers. Any others are read from the caches in every step.
  INLINE void take_weights(const Weight *of_direction) {
    weights = of_direction + min(unit, HIDDEN - 1) * HIDDEN;
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate)
#pragma unroll
      for (int span = 0; span < KEPT_SPANS; ++span) kept[gate][span] = load_weights(gate, span);
  }

  INLINE void publish(float first, float second) {
    if (UNITS > HIDDEN && unit >= HIDDEN) first = second = 0;
#if PACKED == 2
    const u32 words[] = {PAIR(first, second)};
#else
    const u32 words[] = {as_operand(bits_of_float(first)), as_operand(bits_of_float(second))};
#endif
    Chunk *row = buffer() + (part * ROWS + row_of(unit)) * WORDS;
#if IN_CLUSTER
    // Each lane of a unit sends the whole row to a quarter of the blocks, since fewer, wider stores arrive sooner.
#pragma unroll
    for (int half = 0; half < WORDS; ++half) {
      Chunk all;
#pragma unroll
      for (int i = 0; i < 4; ++i) all.w[i] = __shfl_sync(~0u, words[i % WORDS], (4 * half + i) / WORDS, 4);
#pragma unroll
      for (int four = 0; four < BLOCKS; four += 4)
        if (const int block = four + lane % 4; block < BLOCKS)
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                       ::"r"(in_block(shared_address(row + half), block)), "r"(in_block(barriers + round % 2 * 8, block)),
                         "r"(all.w[0]), "r"(all.w[1]), "r"(all.w[2]), "r"(all.w[3]) : "memory");
    }
#else
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if (BLOCKS == 1) ((u32 *)row)[lane % 4 * WORDS + i] = words[i];
      // A word travels with the number of its round, so that one access both signals and delivers. Two mailboxes are
      // enough: a block publishes a round only after it has seen the one before from all the others.
      else asm volatile("st.relaxed.gpu.global.u64 [%0], %1;"
                        ::"l"(mailbox + round % 2 * PUBLISHED_WORDS + ((part * UNITS + unit) * 4 + lane % 4) * WORDS + i),
                          "l"((u64)(round + 1) << 32 | words[i]) : "memory");
    }
#endif
  }

  INLINE void poll_mailbox() {
    constexpr int PAIRS = PUBLISHED_WORDS / 2, TURNS = (PAIRS + THREADS - 1) / THREADS;
    constexpr int TOGETHER = TURNS < MAX_POLLS ? TURNS : MAX_POLLS;
    const u64 *from = mailbox + round % 2 * PUBLISHED_WORDS;
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += TOGETHER) {
      // Past the end a thread repeats the last pair.
      auto pair = [&](int i) {
        const int at = (turn + i) * THREADS + threadIdx.x;
        return PAIRS % (TOGETHER * THREADS) ? min(at, PAIRS - 1) : at;
      };
      u64 got[TOGETHER][2];
      u32 stale;
      do {
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i)
          asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(got[i][0]), "=l"(got[i][1]) : "l"(from + 2 * pair(i)) : "memory");
        stale = 0;
#pragma unroll
        for (int i = 0; i < 2 * TOGETHER; ++i) stale |= (u32)(got[i / 2][i % 2] >> 32) ^ (round + 1);
      } while (stale);
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const u32 at = pair(i), row = at / (2 * WORDS);
        Words<2> *to = (Words<2> *)(buffer() + (row / UNITS * ROWS + row_of(row % UNITS)) * WORDS);
        to[at % (2 * WORDS)] = {{(u32)got[i][0], (u32)got[i][1]}};
      }
    }
  }

  // Waits until the whole of this round's state is in shared memory.
  INLINE const Chunk *receive() {
#if IN_CLUSTER
    if (threadIdx.x == 0) expect_bytes(barriers + round % 2 * 8, 4 * PUBLISHED_WORDS);
    wait_barrier(barriers + round % 2 * 8, round / 2 % 2);
    __syncwarp();
#else
    if (BLOCKS > 1) poll_mailbox();
    __syncthreads();
#endif
    const Chunk *found = buffer();
    ++round;
    return found;
  }

  // The tensor cores take two gates at once. Without them each lane sums a quarter of K for all eight items.
  template <int COUNT> using Accumulators = float[ITEM_TILES][CHAINS][IS_MMA ? (COUNT + 1) / 2 * 4 : COUNT * 8];

  template <int COUNT> INLINE void add_span(Accumulators<COUNT> &acc, const Chunk (&w)[COUNT], const Chunk *span, int chain) const {
#pragma unroll
    for (int n = 0; n < ITEM_TILES; ++n, span += ROWS * WORDS) {
#if IS_MMA
      Chunk items;
      if (PACKED == 2) items = transposed_fragments(span + lane);
      else
#pragma unroll
        for (int i = 0; i < 4; ++i) items.w[i] = ((const u32 *)span)[32 * i + lane % 4 * 8 + lane / 4];
#pragma unroll
      for (int i = 0; i < 4; i += 2)
#pragma unroll
        for (int gate = 0; gate < COUNT; gate += 2) {
          const Chunk top = w[gate], bottom = gate + 1 < COUNT ? w[(gate + 1) % COUNT] : Chunk{};
          const Chunk rows = {{top.w[i], bottom.w[i], top.w[i + 1], bottom.w[i + 1]}};
          multiply(acc[n][(2 * chain + i / 2) % CHAINS] + 2 * gate, rows, items.w[i], items.w[i + 1]);
        }
#else
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Chunk items = span[i / 2 * 8 + lane % 4 * 2 + i % 2];
#pragma unroll
        for (int at = 0; at < 4 * COUNT; ++at)
          acc[n][0][at / 4 * 8 + i % 2 * 4 + at % 4] += float_of_bits(w[at / 4].w[i / 2]) * float_of_bits(items.w[at % 4]);
      }
#endif
    }
  }

  template <int COUNT> INLINE float2 own_totals(const Accumulators<COUNT> &acc, int n, int gate) const {
#if IS_MMA
    float2 total = {acc[n][0][2 * gate], acc[n][0][2 * gate + 1]};
#pragma unroll
    for (int chain = 1; chain < CHAINS; ++chain) total.x += acc[n][chain][2 * gate], total.y += acc[n][chain][2 * gate + 1];
    return total;
#else
    // Twice a lane keeps half of its items, and gives its sums of the other half to the lane that keeps those.
    auto halve = [&](float low, float high, int bit) {
      return (lane & bit ? high : low) + __shfl_xor_sync(~0u, lane & bit ? low : high, bit);
    };
    float four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] = halve(acc[n][0][8 * gate + i], acc[n][0][8 * gate + 4 + i], 2);
    return {halve(four[0], four[2], 1), halve(four[1], four[3], 1)};
#endif
  }

  // Ends a round: multiplies its state by COUNT gates' weights, and gives the threads that have states their products.
  template <int FIRST, int COUNT> INLINE void multiply_gates(float2 *products) {
    const Chunk *spans = receive() + part * SPANS * SPAN * WORDS;
    Accumulators<COUNT> acc = {};
    Chunk w[COUNT];
#pragma unroll
    for (int span = 0; span < KEPT_SPANS; ++span) {
#pragma unroll
      for (int gate = 0; gate < COUNT; ++gate) w[gate] = kept[FIRST + gate][span];
      add_span<COUNT>(acc, w, spans + span * SPAN * WORDS, span);
    }
#pragma unroll 4
    for (int span = KEPT_SPANS; span < SPANS; ++span) {
#pragma unroll
      for (int gate = 0; gate < COUNT; ++gate) w[gate] = load_weights(FIRST + gate, span);
      add_span<COUNT>(acc, w, spans + span * SPAN * WORDS, 0);
    }
    auto partial = [&](int of_part, int n, int gate) -> float2 & {
      return partials[(((of_part * UNIT_TILES + tile) * ITEM_TILES + n) * COUNT + gate) * 32 + lane];
    };
#pragma unroll
    for (int n = 0; n < ITEM_TILES; ++n)
#pragma unroll
      for (int gate = 0; gate < COUNT; ++gate) (SPLIT_K > 1 ? partial(part, n, gate) : products[FIRST + gate]) = own_totals<COUNT>(acc, n, gate);
    if (SPLIT_K == 1) return;
    __syncthreads();
    if (!has_states()) return;
#pragma unroll
    for (int gate = 0; gate < COUNT; ++gate) {
      float2 total = partial(0, part, gate);
#pragma unroll
      for (int other = 1; other < SPLIT_K; ++other) total.x += partial(other, part, gate).x, total.y += partial(other, part, gate).y;
      products[FIRST + gate] = total;
    }
  }

  // A block's shared memory must outlive the stores to it.
  INLINE void leave() {
#if IN_CLUSTER
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }
};
