// Asynchronous copies: cp.async, bulk copies, TMA and st.async. A copy poisons its target in shared memory when it
// starts, and lands only when it is waited for, so that a missing wait on either side gives a wrong result.
#include "../decoder.h"
#include "../tensor_map.h"

// `pending` groups may stay in flight. With -1 none may, nor what is not yet committed.
void Warp::finish_copies(u32 mask, int pending) {
  size_t kept = 0;
  for (const AsyncCopy &copy : copies) {
    if (mask >> copy.lane & 1 && (i64)copy.group + pending < copy_groups[copy.lane]) {
      if (copy.source_size == 16) memcpy(copy.target, copy.source, 16);
      else std::fill(std::copy_n(copy.source, copy.source_size, copy.target), copy.target + copy.size, 0);
    } else {
      copies[kept++] = copy;
    }
  }
  copies.resize(kept);
}

void Warp::finish_stores(u32 mask, int pending, bool only_reading) {
  for (size_t at = 0; at < stores.size(); ++at) {
    BulkStore &store = stores[at];
    if (!(mask >> store.lane & 1) || (i64)store.group + pending >= store_groups[store.lane]) continue;
    if (store.read) std::exchange(store.read, nullptr)();
    if (!only_reading) store.write(), stores.erase(stores.begin() + at--), ++grid->progress;
  }
}

namespace {

Action small_copy(Decoder &d) {
  d.has("global");
  const Address to = d.address(0, d.has("shared") || d.has("shared::cta") ? Space::Shared : Space::Generic);
  const Address from = d.address(1, Space::Global);
  const u32 size = d.integer(2);
  const bool is_limited = d.count() > 3u + d.has("L2::cache_hint");
  const bool is_switched = is_limited && d.is_predicate(d.operand(3));
  const Reg limit = is_limited ? d.in(3, U32) : d.constant(size, false);
  return [=](Warp &w, u32 mask) {
    u8 *targets[32], *sources[32] = {};
    u32 sizes[32], whole = 0;
    w.locate(to, size, mask, false, targets);
    FOR_LANES(lane, mask) {
      sizes[lane] = is_switched ? (w.get(limit, lane) & 1 ? 0 : size) : w.get(limit, lane);
      if (sizes[lane] > size) w.fault(ILLEGAL_INSTRUCTION, lane, "the source has more bytes than the copy");
      whole |= (u32)(sizes[lane] == size) << lane;
    }
    if (whole) w.locate(from, size, whole, false, sources);
    FOR_LANES(lane, mask) {
      if (sizes[lane] && sizes[lane] < size) {
        if (w.address(from, lane) % size) w.fault(MISALIGNED_ADDRESS, lane, "misaligned: the source of a copy of %u bytes", size);
        sources[lane] = w.global(w.address(from, lane), sizes[lane], lane, false);
      }
      size == 16 ? memset(targets[lane], POISON, 16) : memset(targets[lane], POISON, size);
      w.copies.push_back({targets[lane], sources[lane], w.copy_groups[lane], (u8)lane, (u8)size, (u8)sizes[lane]});
    }
  };
}

// A bulk copy: rows that lie end to end in shared memory, before swizzling. Of each row, some bytes are in the tensor.
struct Transfer {
  struct Row {
    u8 *bytes;
    u32 start, length;
  };
  vector<Row> rows;
  u32 row_bytes = 0, swizzle = 0;
  bool rounds_to_tf32 = false, fills_with_nan = false;
  u32 size() const { return rows.size() * row_bytes; }

  void load(u8 *shared, u32 address) const {
    vector<u32> buffer(row_bytes / 4);
    for (const Row &row : rows) {
      memset(buffer.data(), fills_with_nan ? POISON : 0, row_bytes);
      if (row.length) memcpy((u8 *)buffer.data() + row.start, row.bytes, row.length);
      if (rounds_to_tf32) for (u32 &word : buffer) word = float_bits(bits_as<float>(word), TF32);
      for (u32 at = 0; at < row_bytes; at += 16, address += 16) memcpy(shared + swizzled(address, swizzle), &buffer[at / 4], 16);
    }
  }
};

Transfer::Row row_of(Warp &w, u32 lane, const TensorMap &map, const i64 *place, bool writes) {
  u64 address = map.address;
  for (int axis = 1; axis < map.rank; ++axis) {
    if (place[axis] < 0 || place[axis] > map.last[axis]) return {};
    address += place[axis] * map.strides[axis - 1];
  }
  const i64 first = std::max<i64>(place[0], 0), end = std::min<i64>(place[0] + map.box[0], (i64)map.last[0] + 1);
  if (first >= end) return {};
  const u32 length = (end - first) * map.element_bytes;
  return {w.global(address + first * map.element_bytes, length, lane, writes), (u32)(first - place[0]) * map.element_bytes, length};
}

struct BulkCopy {
  bool is_tensor, is_im2col, stores, is_between_blocks;
  Address near, far, barrier;  // `near` is in shared memory: the target of a load, and the source of a store.
  vector<Reg> coordinates, offsets;
  Reg size, receivers;
  bool multicasts;

  explicit BulkCopy(Decoder &d) : is_tensor(d.has("tensor")), is_im2col(d.has("im2col")), stores(d.has("bulk_group")) {
    is_between_blocks = !d.has("global"), multicasts = d.has("multicast::cluster");
    const Space space = d.has("shared::cluster") ? Space::Cluster : Space::Shared;
    d.has("shared::cta"), d.has("tile"), d.numbered(""), d.has("mbarrier::complete_tx::bytes");
    near = d.address(stores, space);
    far = d.address(!stores, is_tensor ? Space::Generic : is_between_blocks ? Space::Shared : Space::Global);
    size_t next = 2;
    if (is_tensor) coordinates = d.sources(d.operand(!stores).parts.at(1), B32);
    else size = d.in(next++, U32);
    if (!stores) barrier = d.address(next++, space);
    if (is_im2col) offsets = d.sources(d.operand(next++), B32);
    if (multicasts) receivers = d.in(next, B32);
  }

  Transfer of_tensor(Warp &w, u32 lane) const {
    const TensorMap map = *(const TensorMap *)w.resolve(Space::Generic, w.address(far, lane), 64, lane, false);
    if (map.signature != TensorMap::SIGNATURE) w.fault(ILLEGAL_INSTRUCTION, lane, "the operand is no tensor map");
    if (map.rank != coordinates.size() || map.is_im2col != is_im2col)
      w.fault(ILLEGAL_INSTRUCTION, lane, "the tensor map is %s, with %d dims", map.is_im2col ? "im2col" : "tiled", map.rank);
    Transfer made{{}, (u32)map.box[0] * map.element_bytes, map.swizzle_bytes, map.type >= 11, map.fills_with_nan};
    if (made.swizzle && made.swizzle != made.row_bytes) w.fault(NOT_SUPPORTED, lane, "the emulator lacks rows that are shorter than their swizzle");
    i64 first[5], place[5];
    for (int axis = 0; axis < map.rank; ++axis) {
      first[axis] = place[axis] = (i32)w.get(coordinates[axis], lane);
      if (stores && first[axis] < 0) w.fault(ILLEGAL_INSTRUCTION, lane, "a TMA store starts at a negative coordinate");
    }
    if (first[0] * map.element_bytes % 16) w.fault(ILLEGAL_INSTRUCTION, lane, "misaligned: the box starts at element %ld of its rows", first[0]);
    const int last = map.rank - 1;
    if (!is_im2col) {
      for (int axis = 0; axis <= last;) {
        made.rows.push_back(row_of(w, lane, map, place, stores));
        for (axis = 1; axis <= last && (place[axis] += map.steps[axis]) >= first[axis] + map.box[axis]; ++axis) place[axis] = first[axis];
      }
      return made;
    }
    // Windows start within the box between the corners, and go on from one image to the next.
    const auto is_past = [&](int axis) { return place[axis] > (i64)map.last[axis] + map.upper[axis - 1]; };
    for (int axis = 1; axis < last; ++axis)
      if (place[axis] < map.lower[axis - 1] || is_past(axis)) w.fault(ILLEGAL_INSTRUCTION, lane, "the first window starts outside the map's corners");
    for (int pixel = 0; pixel < map.box[1]; ++pixel) {
      i64 tap[5];
      for (int axis = 0; axis <= last; ++axis) tap[axis] = place[axis] + (axis && axis < last ? (u16)w.get(offsets[axis - 1], lane) : 0);
      made.rows.push_back(row_of(w, lane, map, tap, false));
      int axis = 1;
      for (; axis < last && (place[axis] += map.steps[axis], is_past(axis)); ++axis) place[axis] = map.lower[axis - 1];
      if (axis == last) ++place[last];
    }
    return made;
  }

  Transfer of_bytes(Warp &w, u32 lane) const {
    const u64 address = w.address(far, lane);
    const u32 bytes = w.get(size, lane);
    if ((address | bytes) % 16) w.fault(MISALIGNED_ADDRESS, lane, "misaligned: a bulk copy of %u bytes at %#lx", bytes, address);
    if (!bytes) return {};
    u8 *pointer = is_between_blocks ? w.block->shared_at(address, bytes, w, lane) : w.global(address, bytes, lane, stores);
    if (is_between_blocks) w.block->require_fenced(address, bytes, w, lane);
    return {{{pointer, 0, bytes}}, bytes};
  }

  void start_store(Warp &w, u32 lane, std::shared_ptr<Transfer> transfer, u32 address) const {
    w.block->shared_at(address, transfer->size(), w, lane), w.block->require_fenced(address, transfer->size(), w, lane);
    const auto held = std::make_shared<vector<u8>>(transfer->size());
    const auto read = [=, shared = w.block->shared.data()] {
      for (u32 at = 0; at < held->size(); at += 16) memcpy(&(*held)[at], shared + swizzled(address + at, transfer->swizzle), 16);
    };
    const auto write = [=] {
      const u8 *from = held->data();
      for (const Transfer::Row &row : transfer->rows) std::copy_n(from + row.start, row.length, row.bytes), from += transfer->row_bytes;
    };
    w.stores.push_back({lane, w.store_groups[lane], read, write});
  }

  void start_load(Warp &w, u32 lane, std::shared_ptr<Transfer> transfer, Block &block, u32 address, u32 signalled) const {
    const u32 bytes = transfer->size();
    block.shared_at(address, bytes, w, lane), block.complete_bytes(signalled, 0, w, lane);
    for (u32 at = address; at < address + bytes; at += 16) {
      const u32 chunk = swizzled(at, transfer->swizzle);
      memset(block.shared_at(chunk, 16, w, lane), POISON, 16), block.unfenced[chunk / 16] = false;
    }
    block.arrivals[signalled].push_back([=, &block, &w] {
      transfer->load(block.shared.data(), address), block.complete_bytes(signalled, bytes, w, lane);
    });
  }

  void operator()(Warp &w, u32 mask) const {
    FOR_LANES(lane, mask) {
      const auto transfer = std::make_shared<Transfer>(is_tensor ? of_tensor(w, lane) : of_bytes(w, lane));
      const auto [block, address] = w.owner(near.space, w.address(near, lane), lane);
      if (address % (is_tensor ? 128 : 16)) w.fault(MISALIGNED_ADDRESS, lane, "misaligned: a bulk copy at shared offset %u", address - SHARED_START);
      w.grid->work += transfer->size() / 64, ++w.grid->activity;
      if (stores) {
        start_store(w, lane, transfer, address);
        continue;
      }
      const auto [holder, signalled] = w.owner(barrier.space, w.address(barrier, lane), lane);
      if (holder != block) w.fault(ILLEGAL_INSTRUCTION, lane, "the mbarrier is not in the block that is copied to");
      if (!multicasts) start_load(w, lane, transfer, *block, address, signalled);
      else FOR_LANES(rank, (u16)w.get(receivers, lane))
        start_load(w, lane, transfer, *w.owner(Space::Cluster, (rank + 1) << RANK_SHIFT, lane).first, address, signalled);
    }
  }
};

Action remote_store(Decoder &d) {
  d.numbered("v"), d.has("mbarrier::complete_tx::bytes");
  const Space space = d.space();
  const Address to = d.address(0, space), barrier = d.address(2, space);
  const vector<Reg> values = d.sources(d.operand(1), d.type());
  const u32 element = bits_of(d.type()) / 8, size = element * values.size();
  if (size > 16) d.unsupported();
  return [=](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      struct { u8 bytes[16]; } held;
      for (size_t at = 0; at < values.size(); ++at) {
        const u64 value = w.get(values[at], lane);
        memcpy(held.bytes + at * element, &value, element);
      }
      u8 *target = w.resolve(space, w.address(to, lane), size, lane, false);
      const auto place = w.owner(space, w.address(barrier, lane), lane);
      memset(target, POISON, size);
      place.first->arrivals[place.second].push_back([=, &w] {
        memcpy(target, held.bytes, size), place.first->complete_bytes(place.second, size, w, lane);
      });
    }
    ++w.grid->activity;
  };
}

}  // namespace

Action decode_copies(Decoder &d) {
  if (d.name == "st" && d.has("async")) return remote_store(d);
  if (d.name != "cp" || !d.has("async")) return {};
  const bool is_bulk = d.has("bulk");
  if (d.has("commit_group"))
    return [=](Warp &w, u32 mask) { FOR_LANES(lane, mask) ++(is_bulk ? w.store_groups : w.copy_groups)[lane]; };
  if (d.has("wait_all")) return [](Warp &w, u32 mask) { w.finish_copies(mask, -1); };
  if (d.has("wait_group"))
    return [=, pending = d.integer(0), only_reading = d.has("read")](Warp &w, u32 mask) {
      is_bulk ? w.finish_stores(mask, pending, only_reading) : w.finish_copies(mask, pending);
    };
  if (d.has("prefetch")) {
    for (const string &word : d.statement->words) d.has(word.c_str());
    return [](Warp &, u32) {};
  }
  return is_bulk ? BulkCopy(d) : small_copy(d);
}
