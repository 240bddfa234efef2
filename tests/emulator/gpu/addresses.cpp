// Turns the addresses of each state space into the host's, and checks them.
#include "warp.h"

u8 *Grid::global(u64 address, u64 bytes) {
  if (!recent[0].holds(address, bytes)) {
    std::swap(recent[0], recent[1]);
    if (!recent[0].holds(address, bytes)) recent[0] = memory::require(address, bytes, ILLEGAL_ADDRESS);
  }
  return (u8 *)address;
}

u8 *Warp::global(u64 address, u64 size, u32 lane, bool writes) {
  try {
    grid->global(address, size);
  } catch (const Failure &failure) {
    fault(failure.status, lane, "%s", failure.message.c_str());
  }
  const bool is_early = !block->has_waited && !grid->unfinished.empty();
  if (is_early || (writes && grid->tracks_writes))
    for (u64 at = address & ~15ull; at < address + size; at += 16) {
      u32 &writer = memory::last_writer(at);
      if (is_early && std::count(grid->unfinished.begin(), grid->unfinished.end(), writer))
        fault(LAUNCH_FAILED, lane, "before griddepcontrol.wait, it touches what a kernel that may still be running writes");
      if (writes) writer = grid->number;
    }
  return (u8 *)address;
}

u8 *Block::shared_at(u32 address, u32 size, const Warp &by, int lane) {
  if (address < SHARED_START || (u64)address + size > shared.size())
    by.fault(ILLEGAL_ADDRESS, lane, "out of bounds: %u bytes at offset %d of %zu bytes of shared memory", size,
             (i32)(address - SHARED_START), shared.size() - SHARED_START);
  return shared.data() + address;
}

void Block::require_fenced(u32 address, u32 size, const Warp &by, int lane) const {
  for (u32 chunk = address / 16; chunk < (address + size) / 16; ++chunk)
    if (unfenced[chunk])
      by.fault(LAUNCH_FAILED, lane, "it reads shared memory at offset %u, stored with no fence.proxy.async since",
               chunk * 16 - SHARED_START);
}

std::pair<Block *, u32> Warp::owner(Space space, u64 address, u32 lane) const {
  if (space == Space::Generic) address -= SHARED_WINDOW;
  const u64 rank = address >> RANK_SHIFT;
  if (!rank) return {block, address};
  vector<Block> &blocks = block->cluster->blocks;
  if (rank > blocks.size() || (space == Space::Shared && rank - 1 != block->rank))
    fault(ILLEGAL_ADDRESS, lane, "out of bounds: %#lx is no address in this %s's shared memory", address,
          space == Space::Shared ? "block" : "cluster");
  if (!blocks[rank - 1].live_warps) fault(ILLEGAL_ADDRESS, lane, "block %lu of the cluster has ended", rank - 1);
  return {&blocks[rank - 1], address & ((1 << RANK_SHIFT) - 1)};
}

u8 *Warp::resolve(Space space, u64 address, u32 size, u32 lane, bool writes) {
  if (address & (size - 1)) fault(MISALIGNED_ADDRESS, lane, "misaligned: %u bytes at %#lx", size, address);
  if (space == Space::Generic) {
    const u64 window = address >> 48 << 48;
    space = window == SHARED_WINDOW ? Space::Cluster : window == LOCAL_WINDOW ? Space::Local : window == PARAM_WINDOW ? Space::Param : Space::Global;
    if (space != Space::Global) address -= window;
  }
  if (space == Space::Global) return grid->progress += writes, global(address, size, lane, writes);
  if (space == Space::Shared || space == Space::Cluster) {
    const auto [holder, offset] = owner(space, address, lane);
    u8 *pointer = holder->shared_at(offset, size, *this, lane);
    if (writes) holder->unfenced[offset / 16] = true;
    return pointer;
  }
  const bool is_local = space == Space::Local;
  const u64 extent = is_local ? kernel->local_bytes : grid->launch.parameters.size();
  if (address > extent || size > extent - address || (writes && !is_local))
    fault(ILLEGAL_ADDRESS, lane, "out of bounds: %u bytes at offset %ld of %lu bytes of %s", size, address, extent,
          is_local ? "local memory" : "parameters");
  return is_local ? &local[local.size() / 32 * lane + address] : (u8 *)&grid->launch.parameters[address];
}

void Warp::locate(const Address &where, u32 size, u32 mask, bool writes, u8 **pointers) {
  u64 addresses[32];
  if (where.base.wide)
    for (int lane = 0; lane < 32; ++lane) addresses[lane] = lanes<u64>(where.base)[lane] + where.offset;
  else
    for (int lane = 0; lane < 32; ++lane) addresses[lane] = (u32)(lanes<u32>(where.base)[lane] + where.offset);
  const u32 leader = __builtin_ctz(mask);
  const u64 first = addresses[leader];
  pointers[leader] = resolve(where.space, first, size, leader, writes);

  // Lanes that lie in the first one's allocation, or in the block's shared memory, need only one comparison.
  const bool is_shared = where.space == Space::Shared;
  const bool is_global = (u64)pointers[leader] == first && (block->has_waited || grid->unfinished.empty());
  const u64 start = is_shared ? SHARED_START : grid->recent[0].start;
  const u64 extent = is_shared ? block->shared.size() - SHARED_START : grid->recent[0].size;
  const u64 shift = is_shared ? (u64)block->shared.data() : 0;
  if ((is_shared || is_global) && extent >= size) {
    u64 wrong = 0;
    if (mask != ALL) FOR_LANES(lane, ~mask) addresses[lane] = first;
    for (int lane = 0; lane < 32; ++lane) {
      wrong |= (addresses[lane] - start > extent - size) | (addresses[lane] & (size - 1));
      pointers[lane] = (u8 *)(addresses[lane] + shift);
    }
    if (!wrong) {
      if (writes && grid->tracks_writes)
        for (u64 at : addresses) is_shared ? block->unfenced[at / 16] = true : memory::last_writer(at) = grid->number;
      return;
    }
  }
  FOR_LANES(lane, mask) pointers[lane] = resolve(where.space, addresses[lane], size, lane, writes);
}
