// Moves between registers, the special registers, and addresses from one state space to another.
#include "../decoder.h"

namespace {

using Special = u64 (*)(const Warp &w, u32 lane, int axis);

u32 coordinate(u32 index, const u32 *dims, int axis) {
  return axis == 0 ? index % dims[0] : axis == 1 ? index / dims[0] % dims[1] : index / dims[0] / dims[1];
}

#define SPECIAL(value) [](const Warp &w, u32 lane, int axis) -> u64 { [[maybe_unused]] const Launch &launch = w.grid->launch; return value; }
const struct { const char *name; Special read; } SPECIALS[] = {
  {"%tid", SPECIAL(launch.block[1] * launch.block[2] == 1 ? (axis ? 0 : w.thread(lane)) : coordinate(w.thread(lane), launch.block, axis))},
  {"%ntid", SPECIAL(launch.block[axis])},
  {"%ctaid", SPECIAL(w.block->id[axis])},
  {"%nctaid", SPECIAL(launch.grid[axis])},
  {"%laneid", SPECIAL(lane)},
  {"%warpid", SPECIAL(w.index)},
  {"%smid", SPECIAL(w.block->id[0] % setting("PROCESSORS"))},
  {"%nsmid", SPECIAL(setting("PROCESSORS"))},
  {"%clusterid", SPECIAL(w.block->id[axis] / launch.cluster[axis])},
  {"%nclusterid", SPECIAL(launch.grid[axis] / launch.cluster[axis])},
  {"%cluster_ctaid", SPECIAL(w.block->id[axis] % launch.cluster[axis])},
  {"%cluster_nctaid", SPECIAL(launch.cluster[axis])},
  {"%cluster_ctarank", SPECIAL(w.block->rank)},
  {"%cluster_nctarank", SPECIAL(launch.cluster_size())},
  {"%lanemask_eq", SPECIAL(1u << lane)},
  {"%lanemask_lt", SPECIAL((1u << lane) - 1)},
  {"%lanemask_le", SPECIAL((2u << lane) - 1)},
  {"%lanemask_gt", SPECIAL(~((2u << lane) - 1))},
  {"%lanemask_ge", SPECIAL(~((1u << lane) - 1))},
  {"%dynamic_smem_size", SPECIAL(launch.shared)},
};

Action special(Decoder &d) {
  const string &written = d.operand(1).name, name = written.substr(0, written.find('.'));
  const Reg result = d.out(0, d.type());
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer")
    return [=](Warp &w, u32 mask) {
      static u64 now;
      now += 1000, ++w.grid->activity;
      FOR_LANES(lane, mask) w.set(result, lane, now);
    };
  const int axis = name == written ? 0 : written.back() - 'x';
  for (const auto &one : SPECIALS)
    if (name == one.name)
      return [=, read = one.read](Warp &w, u32 mask) { FOR_LANES(lane, mask) w.set(result, lane, read(w, lane, axis)); };
  d.unsupported();
}

Action move(Decoder &d) {
  const Type type = d.type();
  const Operand &to = d.operand(0), &from = d.operand(1);
  if (from.kind == Operand::Special) return special(d);
  d.details().is_move = true;
  if (to.parts.size() < 2 && from.parts.size() < 2)
    return bits_of(type) == 64 ? lanewise<u64, u64>(d, [](u64 x) { return x; }) : lanewise<u32, u32>(d, [](u32 x) { return x; });
  const int bits = bits_of(type) / std::max(to.parts.size(), from.parts.size());
  const u32 kept = ~0u >> (32 - bits);
  if (from.kind == Operand::Vector)
    return [=, parts = d.sources(from, B32), whole = d.out(0, type)](Warp &w, u32 mask) {
      u64 wide[32] = {};
      u32 narrow[32];
      for (size_t at = 0; at < parts.size(); ++at)
        for (int lane = 0; lane < 32; ++lane) wide[lane] |= (u64)(w.lanes<u32>(parts[at])[lane] & kept) << at * bits;
      std::copy_n(wide, 32, narrow);
      whole.wide ? w.put(whole, wide, mask) : w.put(whole, narrow, mask);
    };
  return [=, parts = d.targets(to, B32), whole = d.in(1, type)](Warp &w, u32 mask) {
    u64 wide[32];
    u32 part[32];
    whole.wide ? std::copy_n(w.lanes<u64>(whole), 32, wide) : std::copy_n(w.lanes<u32>(whole), 32, wide);
    for (size_t at = 0; at < parts.size(); ++at) {
      for (int lane = 0; lane < 32; ++lane) part[lane] = wide[lane] >> at * bits & kept;
      w.put(parts[at], part, mask);
    }
  };
}

u64 window_of(Space space) {
  return space == Space::Global ? 0 : space == Space::Local ? LOCAL_WINDOW : space == Space::Param ? PARAM_WINDOW : SHARED_WINDOW;
}

template <class T> Action in_block(Decoder &d) {
  d.space();
  return lanewise<T, T, u32>(d, [](T address, u32 rank) { return (address & ~((T)0xff << RANK_SHIFT)) | (T)(rank + 1) << RANK_SHIFT; });
}

}  // namespace

Action decode_moves(Decoder &d) {
  if (d.name == "mov") return move(d);
  if (d.name == "selp") {
    if (bits_of(d.type()) == 64) return lanewise<u64, u64, u64, u32>(d, [](u64 a, u64 b, u32 p) { return p & 1 ? a : b; });
    return lanewise<u32, u32, u32, u32>(d, [](u32 a, u32 b, u32 p) { return p & 1 ? a : b; });
  }
  if (d.name == "cvta") {
    const u64 window = window_of(d.space());
    return lanewise<u64, u64>(d, [shift = d.has("to") ? -window : window](u64 address) { return address + shift; });
  }
  if (d.name == "isspacep")
    return lanewise<u32, u64>(d, [window = window_of(d.space())](u64 address) { return address >> 48 << 48 == window; });
  if (d.name == "mapa") return bits_of(d.type()) == 64 ? in_block<u64>(d) : in_block<u32>(d);
  return {};
}
