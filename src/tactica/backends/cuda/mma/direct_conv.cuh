// A direct convolution for few channels, grouped and depthwise ones included. A persistent block copies a tile of the
// image with its halo once, where an implicit GEMM would copy it for each tap. Each warp keeps the weights of 8 filters in
// registers, and takes them down LINES lines of 16 pixels, so that a line's fragments serve every row of the filter.
// A span is IN_CHUNKS of input channels and the OUT_CHUNKS of filters that read them. Groups of fewer than 8 channels
// share a span, whose weights are then block-diagonal.
constexpr int WARPS = SPANS * OUT_CHUNKS, THREADS = 32 * WARPS, PIXEL_CHUNKS = SPANS * IN_CHUNKS;
// A fragment's lower 8 pixels lie to the right of the upper ones, or LINES below them.
constexpr int TILE_WIDTH = IS_WIDE ? 16 : 8, TILE_HEIGHT = IS_WIDE ? LINES : 2 * LINES;
constexpr int HALO_WIDTH = (TILE_WIDTH - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;
constexpr int HALO_HEIGHT = (TILE_HEIGHT - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
// An odd pitch, and a plane for each phase of the stride, put the 8 pixels of a fragment in different banks.
constexpr int PITCH = PIXEL_CHUNKS | 1, PLANE = (HALO_WIDTH + STRIDE_X - 1) / STRIDE_X, LINE_CHUNKS = PLANE * STRIDE_X * PITCH;
constexpr int RESULT_PITCH = 8 * (WARPS | 1), PIECES = TAPS_X * IN_CHUNKS, TERMS = TAPS_Y * TAPS_X * GROUP_WIDTH;
struct alignas(8) Two { float x[2]; };
struct alignas(16) Four { float x[4]; };

INLINE constexpr int place_of(int x) { return (x % STRIDE_X * PLANE + x / STRIDE_X) * PITCH; }
// A row of the filter has PIECES pieces of K, each a tap's 8 channels.
INLINE constexpr int offset_of(int piece) { return place_of(piece / IN_CHUNKS * DILATION_X) + piece % IN_CHUNKS; }

INLINE void multiply_piece(float *d, const Chunk *row_fragments, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(row_fragments->w[0]), "r"(row_fragments->w[1]), "r"(b));
}
INLINE Chunk piece_fragments(const Chunk *row) {
  Chunk x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(x.w[0]), "=r"(x.w[1]) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return x;
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void KERNEL_NAME(PARAMETERS) {
  extern __shared__ __align__(128) Chunk memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = blockIdx.x % SLICES, tile_step = gridDim.x / SLICES;
  auto copy_halo = [&](int at, Chunk *target) {
    const Tile tile = locate(at, ARGUMENTS);
    constexpr int PASS = THREADS / PIXEL_CHUNKS;
    const int chunk = threadIdx.x % PIXEL_CHUNKS, own = threadIdx.x / PIXEL_CHUNKS;
#pragma unroll
    for (int first = 0; first < HALO_WIDTH * HALO_HEIGHT; first += PASS) {
      const int y = (first + own) / HALO_WIDTH, x = (first + own) % HALO_WIDTH;
      const bool is_wanted = (THREADS % PIXEL_CHUNKS == 0 || own < PASS) && (first + PASS <= HALO_WIDTH * HALO_HEIGHT || y < HALO_HEIGHT);
      Chunk *place = target + y * LINE_CHUNKS + place_of(x) + chunk;
      Copy copy;
      copy.start_if(is_wanted, place, origin_a(tile.image, tile.y * STRIDE_Y + y, tile.x * STRIDE_X + x, slice * PIXEL_CHUNKS + chunk, ARGUMENTS));
      if (!COPIES_ASYNC && is_wanted) copy.end(place);
    }
    commit_copies();
  };

  if (!B_IS_FIXED) wait_for_previous();
  u32 weights[TAPS_Y][PIECES];
#pragma unroll
  for (int y = 0; y < TAPS_Y; ++y)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int filter = (slice * WARPS + warp) * 8 + lane / 4, channel = piece % IN_CHUNKS * 8 + lane % 4 * 2;
      const u16 *pair = weight_at(filter, channel % GROUP_WIDTH, y, piece / IN_CHUNKS, ARGUMENTS);
      if (GROUP_WIDTH == 1) weights[y][piece] = lane / 8 == lane % 4 ? (u32)*pair << lane / 4 % 2 * 16 : 0;
      else weights[y][piece] = GROUP_WIDTH >= 8 || channel / GROUP_WIDTH == lane / 4 / GROUP_WIDTH ? *(const u32 *)pair : 0;
    }
  if (B_IS_FIXED) wait_for_previous();
  let_next_start();

  const int lower = lane / 8 % 2 * (IS_WIDE ? 8 * PITCH : LINES * STRIDE_Y * LINE_CHUNKS);
  const int own = lower + lane % 8 * PITCH + warp / OUT_CHUNKS * IN_CHUNKS;
  int at = blockIdx.x / SLICES, stage = 0;
  u32 largest = 0;
  copy_halo(at, memory);
#pragma unroll 1
  for (; at < TILES; at += tile_step, stage ^= STAGE_CHUNKS) {
    wait_copies<0>();
    if (at + tile_step < TILES) copy_halo(at + tile_step, memory + (stage ^ STAGE_CHUNKS));
    float acc[LINES][4] = {};
#pragma unroll
    for (int y = 0; y <= (LINES - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y; ++y)
#pragma unroll
      for (int piece = 0; piece < PIECES; piece += 2) {
        const bool is_pair = piece + 1 < PIECES;
        const Chunk *row = memory + stage + own + y * LINE_CHUNKS + (is_pair && lane >= 16 ? offset_of(piece + 1) : offset_of(piece));
        const Chunk pixels = is_pair ? fragments(row) : piece_fragments(row);
#pragma unroll
        for (int tap = 0; tap < TAPS_Y; ++tap) {
          const int top = y - tap * DILATION_Y;
          if (top < 0 || top % STRIDE_Y || top / STRIDE_Y >= LINES) continue;
          if (is_pair) multiply(acc[top / STRIDE_Y], pixels, weights[tap][piece], weights[tap][piece + is_pair]);
          else multiply_piece(acc[top / STRIDE_Y], &pixels, weights[tap][piece]);
        }
      }

    // The results take the place of the halo, and come back with 8 neighbouring filters to a thread.
    __syncthreads();
    float *results = (float *)(memory + stage);
#pragma unroll
    for (int i = 0; i < 2 * LINES; ++i) {
      const int pixel = (IS_WIDE ? i : i % 2 * LINES + i / 2) * 8 + lane / 4;
      *(Two *)(results + pixel * RESULT_PITCH + warp * 8 + lane % 4 * 2) = {{acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]}};
    }
    const Tile tile = locate(at, ARGUMENTS);
    constexpr int UNITS = (LINES + 1) / 2;
    const int unit = threadIdx.x % WARPS, column = slice * WARPS + unit;
    auto pixel_of = [&](int turn) { return 32 * turn + (int)threadIdx.x / WARPS; };
    auto y_of = [&](int turn) { return tile.y + pixel_of(turn) / TILE_WIDTH; };
    auto x_of = [&](int turn) { return tile.x + pixel_of(turn) % TILE_WIDTH; };
    auto row_of = [&](int turn) { return (tile.image * OUT_HEIGHT + min(y_of(turn), OUT_HEIGHT - 1)) * OUT_WIDTH + min(x_of(turn), OUT_WIDTH - 1); };
    Epilogue epilogues[UNITS];
#pragma unroll
    for (int turn = 0; turn < UNITS; ++turn) epilogues[turn].load(0, row_of(turn), column, ARGUMENTS);
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < UNITS; ++turn) {
      // Moments are summed by shuffles, in which a thread with no pixel must join too. It gives a row past the end.
      const bool is_idle = pixel_of(turn) >= 16 * LINES || y_of(turn) >= OUT_HEIGHT || x_of(turn) >= OUT_WIDTH;
      if (is_idle && !HAS_MOMENTS) continue;
      float *own_results = results + (is_idle ? 0 : pixel_of(turn)) * RESULT_PITCH + unit * 8;
      Four result[2] = {((const Four *)own_results)[0], ((const Four *)own_results)[1]};
      // The zeros between groups turn one group's infinity into NaN in all the others, so the first or the last shows it.
      if (GROUP_WIDTH < 8 && !is_idle && __builtin_expect(!(fabsf(result[0].x[0] + result[1].x[3]) < float_of_bits(0x7f800000u)), 0)) {
#pragma unroll 1
        for (int i = 0; i < 8 * TERMS; ++i)
          own_results[i / TERMS] = (i % TERMS ? own_results[i / TERMS] : 0) + product_at(row_of(turn), 8 * column + i / TERMS, i % TERMS, ARGUMENTS);
        result[0] = ((const Four *)own_results)[0], result[1] = ((const Four *)own_results)[1];
      }
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = result[i / 4].x[i % 4];
      epilogues[turn].finish(values, largest, 0, is_idle ? 1 << 30 : row_of(turn), column, ARGUMENTS);
    }
  }
  watch_tile(largest, ARGUMENTS);
}
