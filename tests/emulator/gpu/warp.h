// The state of a running kernel. A warp runs each instruction for all of its lanes at once.
#pragma once
#include <functional>
#include <memory>
#include <type_traits>

#include "kernel.h"
#include "memory.h"

constexpr u32 ALL = ~0u;
#define FOR_LANES(lane, mask) for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

// Generic addresses of the other spaces. A shared address in another block has that block's rank, plus one, on top.
constexpr u64 SHARED_WINDOW = 0xfe00ull << 48, LOCAL_WINDOW = 0xfd00ull << 48, PARAM_WINDOW = 0xfc00ull << 48;
constexpr int RANK_SHIFT = 24;

struct Address {
  Reg base;
  i64 offset = 0;
  Space space = Space::Generic;
};

template <class T> using Lane = std::conditional_t<sizeof(T) >= 4, T, u32>;

struct Block;
struct Cluster;

struct Grid {
  const Launch &launch;
  u32 number;
  Unfinished unfinished;
  bool tracks_writes;
  bool has_waited_before_trigger = false, has_polled = false;
  // `progress` counts what another block could be waiting for, and `activity` any other sign of life.
  u64 progress = 0, activity = 0, work = 0;
  memory::Allocation recent[2] = {};

  u8 *global(u64 address, u64 bytes);
};

// A cp.async of one lane.
struct AsyncCopy {
  u8 *target;
  const u8 *source;
  u32 group;
  u8 lane, size, source_size;
};

// A bulk store first reads shared memory, and then writes global memory.
struct BulkStore {
  u32 lane, group;
  std::function<void()> read, write;
};

struct Warp {
  struct Path {
    u32 pc, mask;
    bool is_parked;
  };
  enum class Signal : u8 { None, Stall, Jump, Exit, Regroup };

  u8 *bases[2];
  u32 pc = 0, live = 0, diverted = 0, target = 0, index = 0;
  Signal signal = Signal::None;
  bool is_polling = false;
  Grid *grid = nullptr;
  Block *block = nullptr;
  const Kernel *kernel = nullptr;
  vector<Path> paths;  // While the warp runs, all but the one that is running.
  vector<u8> registers, local;

  int barrier = -1;  // The one that it has arrived at and waits for.
  u32 barrier_phase = 0, cluster_phase = 0, wgmma_turn = 0;
  bool is_at_wgmma = false, has_fenced_wgmma = false;
  u32 pool[32], pooled_for = 0;  // The values of a shuffle, and the lanes that have yet to take theirs.
  u64 polled = 0;
  vector<AsyncCopy> copies;
  vector<BulkStore> stores;
  u32 copy_groups[32], store_groups[32];
  // Groups of wgmma are numbered from 1. A slot's tag is the group that writes it.
  u32 wgmma_issued = 0, wgmma_committed = 0, wgmma_finished = 0;
  vector<u32> tags;

  void start(Block &block, u32 index);
  void run();
  [[noreturn, gnu::format(printf, 4, 5)]] void fault(Status status, int lane, const char *pattern, ...) const;
  string position(u32 pc) const;
  u32 thread(u32 lane) const { return index * 32 + lane; }

  template <class T> Lane<T> *lanes(Reg reg) const { return (Lane<T> *)(bases[reg.constant] + reg.offset); }
  u64 get(Reg reg, u32 lane) const { return reg.wide ? lanes<u64>(reg)[lane] : lanes<u32>(reg)[lane]; }
  void set(Reg reg, u32 lane, u64 value) { reg.wide ? lanes<u64>(reg)[lane] = value : lanes<u32>(reg)[lane] = value; }
  template <class T> void put(Reg reg, const T (&values)[32], u32 mask) {
    if (mask == ALL) memcpy(lanes<T>(reg), values, sizeof values);
    else blend(lanes<T>(reg), values, sizeof(T), mask);
  }
  static void blend(void *target, const void *values, int size, u32 mask);
  u32 holds(Predicate predicate) const;
  // The value that all lanes of the mask must agree on.
  u64 uniform(Reg reg, u32 mask) const;

  // Whether every live one of `members` is here. If not, the running lanes stall.
  bool meet(u32 mask, u32 members = ALL);
  // Lets those of `members` that wait elsewhere in the code go on.
  void release(u32 members);
  // Sends some of the running lanes elsewhere than the jump of the rest.
  void divert(u32 to, u32 mask) { diverted |= mask, join(to, mask, false); }
  // Notes a read that may be a spin-wait, so that the warp yields at the end of its loop.
  void poll(u64 address, bool is_global);

  u64 address(const Address &address, u32 lane) const {
    return address.base.wide ? lanes<u64>(address.base)[lane] + address.offset : (u32)(lanes<u32>(address.base)[lane] + address.offset);
  }
  // These check bounds and alignment.
  u8 *resolve(Space space, u64 address, u32 size, u32 lane, bool writes);
  void locate(const Address &address, u32 size, u32 mask, bool writes, u8 **pointers);
  u8 *global(u64 address, u64 size, u32 lane, bool writes);
  // The block of the cluster that a shared address lies in, and the address there.
  std::pair<Block *, u32> owner(Space space, u64 address, u32 lane) const;

  void finish_copies(u32 mask, int pending);
  void finish_stores(u32 mask, int pending, bool only_reading);

 private:
  void join(u32 pc, u32 mask, bool is_parked);
  void check_accumulators();
};

struct NamedBarrier {
  u32 arrived = 0, expected = 0, phase = 0, votes = 0, voters = 0, last_votes = 0, last_voters = 0;
};

struct Warpgroup {
  // A wgmma in flight, with a checksum of the shared memory that it reads.
  struct Reading {
    u32 group, pc;
    vector<u32> chunks;
    u64 checksum;
  };
  u32 arrived = 0, turn = 0;
  vector<Reading> readings;
};

struct Block {
  Grid *grid;
  Cluster *cluster;
  u32 id[3], rank, live_warps;
  vector<u8> shared;
  vector<u8> unfenced;  // For each 16 bytes, whether they were stored since the last fence.proxy.async.
  vector<Warp> warps;
  NamedBarrier barriers[16];
  Warpgroup warpgroups[8];
  bool has_waited, has_triggered;
  // By the address of an mbarrier, the copies that will signal it. They land only once it is waited for.
  std::map<u32, vector<std::function<void()>>> arrivals;

  u8 *shared_at(u32 address, u32 size, const Warp &by, int lane);
  void require_fenced(u32 address, u32 size, const Warp &by, int lane) const;
  void settle(NamedBarrier &barrier);
  void complete_bytes(u32 mbarrier, i32 bytes, const Warp &by, int lane);
};

struct Cluster {
  vector<Block> blocks;
  u32 live_threads, arrived, phase;
  void settle();
};
