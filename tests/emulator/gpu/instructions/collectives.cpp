// What the lanes of a warp do together: shuffles, votes, matches and reductions.
#include "../decoder.h"

namespace {

// Whether all the lanes that the running ones name have come.
bool have_met(Warp &w, Reg members, u32 mask, u32 &named) {
  named = 0;
  FOR_LANES(lane, members.constant && w.get(members, 0) == ALL ? 1 : mask) {
    named |= w.get(members, lane);
    if (!(w.get(members, lane) >> lane & 1)) w.fault(ILLEGAL_INSTRUCTION, lane, "the lane is not in its own member mask");
  }
  return w.meet(mask, named);
}

Action shuffle(Decoder &d) {
  const int mode = d.which({"up", "down", "bfly", "idx"});
  const vector<Reg> results = d.targets(d.operand(0), B32);
  const Reg value = d.in(1, B32), step = d.in(2, B32), limits = d.in(3, B32), members = d.in(4, B32);
  d.instruction().meeting = Meeting::Shuffle, d.details().shuffled = value;
  return [=](Warp &w, u32 mask) {
    // Lanes at different shuffles first pool their values, and each path then takes its own from the pool.
    if (mask & ~w.pooled_for) {
      u32 named;
      if (!have_met(w, members, mask, named)) return;
      FOR_LANES(lane, ~named | ~w.live)
        if (!(w.pooled_for >> lane & 1)) w.pool[lane] = ~0u;
      Warp::blend(w.pool, w.lanes<u32>(value), 4, mask);
      for (Warp::Path &path : w.paths)
        if (path.mask & named) {
          Warp::blend(w.pool, w.lanes<u32>(w.kernel->details[path.pc].shuffled), 4, path.mask);
          w.pooled_for |= path.mask, path.is_parked = false;
        }
    }
    w.pooled_for &= ~mask;
    u32 values[32], inside[32];
    for (int lane = 0; lane < 32; ++lane) {
      const int by = w.lanes<u32>(step)[lane] & 31, packed = w.lanes<u32>(limits)[lane], segment = packed >> 8 & 31;
      const int low = lane & segment, edge = low | (packed & 31 & ~segment);
      const int from = mode == 0 ? lane - by : mode == 1 ? lane + by : mode == 2 ? lane ^ by : low | (by & ~segment);
      inside[lane] = mode == 0 ? from >= edge : from <= edge;
      values[lane] = w.pool[inside[lane] ? from : lane];
    }
    w.put(results[0], values, mask);
    if (results.size() > 1) w.put(results[1], inside, mask);
  };
}

// `f` gives a lane's result from the lanes that it names.
template <class F> Action among_members(Decoder &d, F f) {
  return [=, results = d.targets(d.operand(0), B32), members = d.in(d.count() - 1, B32)](Warp &w, u32 mask) {
    u32 named, values[2][32] = {};
    if (!have_met(w, members, mask, named)) return;
    FOR_LANES(lane, mask) {
      const std::pair<u32, bool> result = f(w, lane, w.get(members, lane) & mask);
      values[0][lane] = result.first, values[1][lane] = result.second;
    }
    for (size_t at = 0; at < results.size(); ++at) w.put(results[at], values[at], mask);
  };
}

}  // namespace

Action decode_collectives(Decoder &d) {
  using Result = std::pair<u32, bool>;
  const string &name = d.name;
  if (name == "shfl") return shuffle(d);
  if (name == "activemask")
    return [result = d.out(0, B32)](Warp &w, u32 mask) { FOR_LANES(lane, mask) w.set(result, lane, mask); };
  if (name == "elect")
    return among_members(d, [](Warp &, u32 lane, u32 members) { return Result(__builtin_ctz(members), lane == (u32)__builtin_ctz(members)); });
  if (name == "vote")
    return among_members(d, [mode = d.which({"all", "any", "uni", "ballot"}), predicate = d.predicate(1)](Warp &w, u32, u32 members) {
      const u32 ayes = w.holds(predicate) & members;
      return Result(mode == 0 ? ayes == members : mode == 1 ? ayes != 0 : mode == 2 ? !ayes || ayes == members : ayes, false);
    });
  if (name == "match")
    return among_members(d, [all = d.which({"any", "all"}), value = d.in(1, d.type())](Warp &w, u32 lane, u32 members) {
      u32 same = 0;
      FOR_LANES(other, members) same |= (u32)(w.get(value, other) == w.get(value, lane)) << other;
      return Result(all && same != members ? 0 : same, same == members);
    });
  if (name == "redux" && !is_float(d.type())) {
    const int operation = d.which({"add", "min", "max", "and", "or", "xor"});
    return among_members(d, [=, sign = is_signed(d.type()) ? 1u << 31 : 0, value = d.in(1, B32)](Warp &w, u32, u32 members) {
      u32 a = w.get(value, __builtin_ctz(members));
      FOR_LANES(other, members & (members - 1)) {
        const u32 b = w.get(value, other), low = (a ^ sign) < (b ^ sign) ? a : b;
        const u32 outcomes[] = {a + b, low, a ^ b ^ low, a & b, a | b, a ^ b};
        a = outcomes[operation];
      }
      return Result(a, false);
    });
  }
  if (name == "bar" && d.has("warp")) {
    d.instruction().meeting = Meeting::WarpSync;
    return [members = d.in(0, B32)](Warp &w, u32 mask) {
      if (u32 named; have_met(w, members, mask, named)) w.release(named);
    };
  }
  return {};
}
