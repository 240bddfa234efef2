// A block's named barriers, a cluster's barrier, and mbarriers.
#include "../decoder.h"

void Block::settle(NamedBarrier &barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : 32 * live_warps)) return;
  barrier = {0, 0, barrier.phase + 1, 0, 0, barrier.votes, barrier.voters};
  ++grid->activity;
}

void Cluster::settle() {
  if (arrived && arrived >= live_threads) arrived = 0, ++phase, ++blocks[0].grid->activity;
}

namespace {

Action named_barrier(Decoder &d) {
  const bool waits = !d.has("arrive"), reduces = d.has("red");
  const int operation = reduces ? d.which({"popc", "and", "or"}) : 0;
  const Reg result = reduces ? d.out(0, B32) : Reg(), number = d.in(reduces, B32);
  const Reg threads = d.count() > 1u + 2 * reduces ? d.in(reduces + 1, B32) : d.constant(0, false);
  const Predicate vote = reduces ? d.predicate(d.count() - 1) : Predicate();
  if (waits && !reduces) d.instruction().meeting = Meeting::Barrier;
  return [=](Warp &w, u32 mask) {
    if (!w.meet(mask)) return;
    if (w.barrier < 0) {
      const u32 which = w.uniform(number, mask), expected = w.uniform(threads, mask);
      if (which > 15 || expected % 32) w.fault(ILLEGAL_INSTRUCTION, 0, "there is no barrier %u of %u threads", which, expected);
      NamedBarrier &barrier = w.block->barriers[which];
      const u32 whole = 32 * w.block->warps.size();
      if (barrier.arrived && (barrier.expected ? barrier.expected : whole) != (expected ? expected : whole))
        w.fault(ILLEGAL_INSTRUCTION, 0, "warps give barrier %u different counts of threads", which);
      if (waits) w.barrier = which, w.barrier_phase = barrier.phase;
      barrier.arrived += 32, barrier.expected = expected;
      if (reduces) barrier.votes += __builtin_popcount(w.holds(vote) & mask), barrier.voters += __builtin_popcount(mask);
      w.block->settle(barrier);
      if (!waits) return;
    }
    const NamedBarrier &barrier = w.block->barriers[w.barrier];
    if (barrier.phase == w.barrier_phase) {
      w.signal = Warp::Signal::Stall;
      return;
    }
    w.barrier = -1, w.release(ALL);
    const u32 votes = barrier.last_votes;
    if (reduces) FOR_LANES(lane, mask) w.set(result, lane, operation == 0 ? votes : operation == 1 ? votes == barrier.last_voters : votes > 0);
  };
}

Action cluster_barrier(Decoder &d) {
  if (d.has("arrive"))
    return [](Warp &w, u32 mask) {
      if (!w.meet(mask)) return;
      Cluster &cluster = *w.block->cluster;
      w.cluster_phase = cluster.phase, cluster.arrived += __builtin_popcount(mask);
      cluster.settle();
    };
  d.has("wait");
  return [](Warp &w, u32 mask) {
    if (w.meet(mask) && w.cluster_phase == w.block->cluster->phase) w.signal = Warp::Signal::Stall;
  };
}

// It lies in its eight bytes of shared memory, where poison reads as invalid.
struct Mbarrier {
  u64 parity : 1, pending : 20, expected : 20;
  i64 bytes : 22;
  u64 is_invalid : 1;

  static Mbarrier &at(Block &block, u32 address, const Warp &by, int lane, bool must_be_valid = true) {
    if (address % 8) by.fault(MISALIGNED_ADDRESS, lane, "misaligned: an mbarrier at shared offset %u", address - SHARED_START);
    Mbarrier &found = *(Mbarrier *)block.shared_at(address, 8, by, lane);
    if (must_be_valid && found.is_invalid)
      by.fault(LAUNCH_FAILED, lane, "the mbarrier at shared offset %u is not initialized", address - SHARED_START);
    return found;
  }

  void settle(Grid &grid) {
    if (!pending && !bytes) parity ^= 1, pending = expected;
    ++grid.activity;
  }
};
static_assert(sizeof(Mbarrier) == 8);

// Calls `f` with each lane's mbarrier.
template <class F> Action on_mbarriers(Address address, bool must_be_valid, F f) {
  return [=](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      const auto [block, offset] = w.owner(address.space, w.address(address, lane), lane);
      f(w, lane, Mbarrier::at(*block, offset, w, lane, must_be_valid), *block, offset);
    }
  };
}

Action mbarrier(Decoder &d) {
  const Space space = d.space();
  if (d.has("init"))
    return on_mbarriers(d.address(0, space), false, [count = d.in(1, U32)](Warp &w, u32 lane, Mbarrier &barrier, Block &, u32) {
      const u64 expected = w.get(count, lane);
      if (expected - 1 >= (1 << 20) - 1) w.fault(ILLEGAL_INSTRUCTION, lane, "an mbarrier cannot count %lu arrivals", expected);
      barrier = {0, expected, expected, 0, 0};
    });
  if (d.has("inval"))
    return on_mbarriers(d.address(0, space), false, [](Warp &, u32, Mbarrier &barrier, Block &, u32) { barrier.is_invalid = 1; });
  if (const int drops = d.which({"arrive", "arrive_drop"}); drops >= 0) {
    const bool expects = d.has("expect_tx");
    const Reg state = d.out(0, B64), amount = d.count() > 2 ? d.in(2, U32) : d.constant(1, false);
    d.has("noComplete");
    return on_mbarriers(d.address(1, space), true, [=](Warp &w, u32 lane, Mbarrier &barrier, Block &, u32 offset) {
      const u32 count = expects ? 1 : w.get(amount, lane);
      if (count > barrier.pending)
        w.fault(LAUNCH_FAILED, lane, "the mbarrier at shared offset %u gets more arrivals than its phase expects", offset - SHARED_START);
      w.set(state, lane, barrier.parity);
      barrier.bytes += expects ? w.get(amount, lane) : 0, barrier.pending -= count, barrier.expected -= drops * count;
      barrier.settle(*w.grid);
    });
  }
  if (const int completes = d.which({"expect_tx", "complete_tx"}); completes >= 0)
    return on_mbarriers(d.address(0, space), true, [=, bytes = d.in(1, U32)](Warp &w, u32 lane, Mbarrier &, Block &block, u32 offset) {
      block.complete_bytes(offset, completes ? w.get(bytes, lane) : -w.get(bytes, lane), w, lane);
    });
  if (d.which({"try_wait", "test_wait"}) < 0) return {};
  const Reg result = d.out(0, PRED), phase = d.in(2, d.has("parity") ? U32 : B64);
  return on_mbarriers(d.address(1, space), true, [=](Warp &w, u32 lane, Mbarrier &barrier, Block &block, u32 offset) {
    const auto is_over = [&] { return barrier.parity != (w.get(phase, lane) & 1); };
    if (!is_over())
      if (auto landing = block.arrivals.extract(offset))
        for (const auto &land : landing.mapped()) land();
    if (!is_over()) w.poll(offset, false);
    w.set(result, lane, is_over());
  });
}

}  // namespace

void Block::complete_bytes(u32 address, i32 bytes, const Warp &by, int lane) {
  Mbarrier &barrier = Mbarrier::at(*this, address, by, lane);
  if (bytes) barrier.bytes -= bytes, barrier.settle(*grid);
}

Action decode_barriers(Decoder &d) {
  if (d.name == "mbarrier") return mbarrier(d);
  if (d.name == "cp" && d.has("mbarrier") && d.has("async") && d.has("arrive"))
    return on_mbarriers(d.address(0, d.space()), true, [counts = d.has("noinc")](Warp &w, u32 lane, Mbarrier &barrier, Block &, u32) {
      w.finish_copies(1u << lane, -1);
      if (counts) --barrier.pending, barrier.settle(*w.grid);
    });
  if (d.name != "bar" && d.name != "barrier") return {};
  return d.has("cluster") ? cluster_barrier(d) : named_barrier(d);
}
