// Hopper's warpgroup products. One is computed when the last of its four warps comes to it. Until it is waited for,
// its accumulators may not be read, and the shared memory that it reads may not change.
#include <cstdio>

#include "../tensor_map.h"
#include "tiles.h"

namespace {

constexpr int MAX_DEPTH = 32, MAX_COLUMNS = 256;

u64 checksum(const Block &block, const vector<u32> &chunks) {
  u64 sum = 0;
  for (u32 address : chunks) {
    const u64 *words = (const u64 *)&block.shared[address];
    sum = sum * 31 + words[0] + 7 * words[1];
  }
  return sum;
}

// Reads `extent` rows or columns of 32 bytes of depth. Element (n, k) goes to values[n * n_stride + k * k_stride].
void read_operand(Warp &w, u64 descriptor, Type type, bool is_transposed, int extent, float *values, int n_stride,
                  int k_stride, vector<u32> &chunks) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4, mode = descriptor >> 62, span = mode ? 256 >> mode : 0;
  if (descriptor >> 49 & 7) w.fault(NOT_SUPPORTED, 0, "the emulator lacks a descriptor's base offset");
  const int width = 128 / bits_of(type);
  u32 words[2 * MAX_COLUMNS][4];
  for (int at = 0; at < 2 * extent; ++at) {
    const u32 n = is_transposed ? at / 16 * 8 : at / 2, k = is_transposed ? at % 16 : at % 2;
    u32 address = start;
    if (!is_transposed) address += n / 8 * stride + (span ? n % 8 * span + k * 16 : n % 8 * 16 + k * leading);
    else if (span) address += 2 * n / span * leading + 2 * n % span + k % 8 * span + k / 8 * stride;
    else address += n / 8 * stride + k % 8 * 16 + k / 8 * leading;
    address = swizzled(address, span);
    memcpy(words[at], w.block->shared_at(address, 16, w, 0), 16);
    w.block->require_fenced(address, 16, w, 0);
    chunks.push_back(address);
  }
  float flat[MAX_COLUMNS * MAX_DEPTH];
  unpack(words[0], 8 * extent, type, flat);
  for (int at = 0; at < 2 * extent; ++at) {
    float *first = values + (is_transposed ? at / 16 * 8 * n_stride + at % 16 * k_stride : at / 2 * n_stride + at % 2 * width * k_stride);
    for (int i = 0; i < width; ++i) first[i * (is_transposed ? n_stride : k_stride)] = flat[at * width + i];
  }
}

struct Product {
  int columns = 0, depth = 0;
  Type sum, a_type, b_type;
  vector<Reg> sums, a;
  Reg b;
  Predicate keeps;
  bool negates = false, a_is_transposed = false, b_is_transposed = false, saturates;

  explicit Product(Decoder &d) : saturates(d.has("satfinite")) {
    sscanf(d.numbered("m").c_str(), "m64n%dk%d", &columns, &depth);
    if (d.types.size() != 3 || depth * bits_of(d.types[1]) != 256) d.unsupported();
    sum = d.types[0], a_type = d.types[1], b_type = d.types[2];
    sums = d.targets(d.operand(0), B32), a = d.sources(d.operand(1), B64), b = d.in(2, B64), keeps = d.predicate(3);
    if (a.size() == 4) a = d.sources(d.operand(1), B32);
    if ((int)sums.size() != columns / (sum == F16 ? 4 : 2) || columns > MAX_COLUMNS) d.unsupported();
    if (d.count() > 5) negates = d.integer(4) * d.integer(5) < 0;
    if (d.count() > 6) b_is_transposed = d.integer(d.count() - 1), a_is_transposed = d.count() > 7 && d.integer(6);
  }

  void compute(Warp &last, Warpgroup &group) const {
    Warp *warps = &last.block->warps[last.index / 4 * 4];
    Warpgroup::Reading reading{last.wgmma_committed + 1, last.pc, {}, 0};
    reading.chunks.reserve(2 * columns + 128);
    const auto descriptor = [&](Reg reg) {
      for (int at = 0; at < 4; ++at)
        if (warps[at].pc != last.pc || warps[at].uniform(reg, ALL) != last.get(reg, 0))
          last.fault(ILLEGAL_INSTRUCTION, 0, "the warps of a warpgroup are at different wgmma, or give different descriptors");
      return last.get(reg, 0);
    };
    constexpr int B_STRIDE = MAX_COLUMNS + 8;  // A power of two would make rows evict each other from the host's cache.
    float left[64][MAX_DEPTH], right[MAX_DEPTH][B_STRIDE];
    read_operand(last, descriptor(b), b_type, b_is_transposed, columns, right[0], 1, B_STRIDE, reading.chunks);
    if (a.size() == 1) read_operand(last, descriptor(a[0]), a_type, a_is_transposed, 64, left[0], MAX_DEPTH, 1, reading.chunks);
    const int step = sum == F16 ? 1 : 2;
    for (int index = 0; index < 4; ++index) {
      Warp &w = warps[index];
      for (size_t at = 0; a.size() == 4 && at < 4; ++at)
        unpack_rows(w, a[at], a_type, &left[16 * index + at % 2 * 8][at / 2 * depth / 2], MAX_DEPTH);
      const bool keeps_sums = w.holds(keeps) & 1;
      for (int tile = 0; tile < columns / 4; ++tile) {
        Floats product[8];
        multiply_tile(left[16 * index + tile % 2 * 8], MAX_DEPTH, &right[0][tile / 2 * 8], B_STRIDE, depth, product);
        if (negates) for (Floats &row : product) row = -row;
        accumulate(w, product, &sums[tile * step], &sums[tile * step], sum, keeps_sums, saturates);
      }
      w.tags.resize(w.kernel->register_bytes / SLOT);
      w.wgmma_issued = w.wgmma_committed + 1;
      for (Reg reg : sums) w.tags[reg.offset / SLOT] = w.wgmma_issued;
    }
    reading.checksum = checksum(*last.block, reading.chunks);
    group.readings.push_back(std::move(reading));
    last.grid->work += 2 * std::max(columns, 64), ++last.grid->activity;
  }

  void operator()(Warp &w, u32 mask) const {
    if (!is_whole(w, mask)) return;
    Warpgroup &group = w.block->warpgroups[w.index / 4];
    if (!w.is_at_wgmma) {
      if (!w.has_fenced_wgmma) w.fault(LAUNCH_FAILED, 0, "no wgmma.fence comes before the first wgmma");
      w.is_at_wgmma = true, w.wgmma_turn = group.turn;
      if (++group.arrived == 4) compute(w, group), group.arrived = 0, ++group.turn;
    }
    if (w.wgmma_turn == group.turn) w.signal = Warp::Signal::Stall;
    else w.is_at_wgmma = false;
  }
};

void wait(Warp &w, u32 pending) {
  w.wgmma_finished = std::max<i64>(w.wgmma_finished, (i64)w.wgmma_committed - pending);
  auto &readings = w.block->warpgroups[w.index / 4].readings;
  auto reading = readings.begin();
  for (; reading != readings.end() && reading->group <= w.wgmma_finished; ++reading)
    if (checksum(*w.block, reading->chunks) != reading->checksum)
      w.fault(LAUNCH_FAILED, 0, "shared memory was overwritten while the wgmma at %s could still be reading it",
              w.position(reading->pc).c_str());
  readings.erase(readings.begin(), reading);
}

}  // namespace

Action decode_wgmma(Decoder &d) {
  if (d.name != "wgmma") return {};
  if (d.has("mma_async")) return d.details().is_wgmma = true, Product(d);
  if (d.has("fence")) return [](Warp &w, u32 mask) { w.has_fenced_wgmma |= is_whole(w, mask); };
  if (d.has("commit_group")) return [](Warp &w, u32 mask) { w.wgmma_committed += is_whole(w, mask); };
  if (!d.has("wait_group")) return {};
  return [pending = d.integer(0)](Warp &w, u32 mask) {
    if (is_whole(w, mask)) wait(w, pending);
  };
}
