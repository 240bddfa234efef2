// Runs a grid. One cluster runs at a time, and more become resident, up to what the card holds, only while those that
// are resident spin on global memory.
#include <chrono>
#include <numeric>
#include <random>

#include "warp.h"

namespace {

constexpr int IDLE_ROUNDS = 200;
constexpr u64 LAUNCH_NANOSECONDS = 2000, INSTRUCTIONS_PER_NANOSECOND = 6;

class Scheduler {
 public:
  explicit Scheduler(Grid &grid) : grid(grid), launch(grid.launch), seed(setting("SEED")), random(seed) {}

  void run() {
    const u64 total = launch.blocks() / launch.cluster_size();
    const u64 room = setting("PROCESSORS") * blocks_per_processor(*launch.kernel, launch.threads(), launch.shared);
    const u64 capacity = std::max<u64>(room / launch.cluster_size(), 1);
    const u64 at_once = seed ? std::min<u64>(capacity, 3) : 1;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(setting("WATCHDOG_SECONDS"));
    for (u64 started = 0, idle = 0, rounds = 0; started < total || !resident.empty(); ++rounds) {
      while (resident.size() < at_once && started < total) admit(started++);
      const u64 progress = grid.progress, activity = grid.activity;
      grid.has_polled = false;
      round();
      idle = progress == grid.progress && activity == grid.activity ? idle + 1 : 0;
      if (progress == grid.progress && grid.has_polled && started < total && resident.size() < capacity)
        admit(started++), idle = 0;
      if (idle > IDLE_ROUNDS)
        report(started < total && grid.has_polled ? format("deadlock, with %lu clusters that the card has no room for", total - started) : "deadlock");
      if (rounds % 64 == 63 && std::chrono::steady_clock::now() > deadline) report("it outran the emulator's watchdog");
    }
  }

 private:
  Grid &grid;
  const Launch &launch;
  const i64 seed;
  std::minstd_rand random;
  vector<std::unique_ptr<Cluster>> resident, spare;
  vector<Warp *> order;

  void admit(u64 number) {
    if (spare.empty()) spare.push_back(std::make_unique<Cluster>());
    Cluster &cluster = *resident.emplace_back(std::move(spare.back()));
    spare.pop_back();
    cluster.blocks.resize(launch.cluster_size());
    cluster.live_threads = launch.cluster_size() * launch.threads(), cluster.arrived = cluster.phase = 0;
    for (u32 rank = 0; rank < launch.cluster_size(); ++rank) {
      Block &block = cluster.blocks[rank];
      block.grid = &grid, block.cluster = &cluster, block.rank = rank;
      for (u64 axis = 0, outer = number, inner = rank; axis < 3; ++axis) {
        const u32 size = launch.cluster[axis], count = launch.grid[axis] / size;
        block.id[axis] = outer % count * size + inner % size;
        outer /= count, inner /= size;
      }
      block.shared.assign(launch.kernel->dynamic_start + launch.shared, POISON);
      block.unfenced.assign(block.shared.size() / 16 + 1, false);
      std::fill_n(block.barriers, 16, NamedBarrier{});
      for (Warpgroup &group : block.warpgroups) group.arrived = 0, group.readings.clear();
      block.has_waited = block.has_triggered = false;
      block.warps.resize(block.live_warps = (launch.threads() + 31) / 32);
      for (u32 index = 0; index < block.live_warps; ++index) block.warps[index].start(block, index);
    }
  }

  // Each warp runs as far as it can, which is what shows up a missing barrier.
  void round() {
    order.clear();
    for (auto &cluster : resident)
      for (Block &block : cluster->blocks)
        for (Warp &warp : block.warps)
          if (warp.live) order.push_back(&warp);
    if (seed) std::shuffle(order.begin(), order.end(), random);
    for (Warp *warp : order) warp->run();
    for (size_t at = resident.size(); at--;)
      if (!resident[at]->live_threads) spare.push_back(std::move(resident[at])), resident.erase(resident.begin() + at);
  }

  [[noreturn]] void report(const string &what) {
    std::map<u32, vector<const Warp *>> waiting;
    for (const Warp *warp : order)
      for (const Warp::Path &path : warp->paths) waiting[path.pc].push_back(warp);
    string places;
    for (const auto &[pc, warps] : waiting) {
      const Warp &one = *warps[0];
      places += format("\n  %zu warps, such as warp %u of block (%u, %u, %u), at %s", warps.size(), one.index,
                       one.block->id[0], one.block->id[1], one.block->id[2], one.position(pc).c_str());
      if (one.polled && one.polled < 1 << RANK_SHIFT) places += format(", last polling shared offset %lu", one.polled - SHARED_START);
    }
    fail(LAUNCH_TIMEOUT, "kernel %s: %s%s", launch.kernel->name.c_str(), what.c_str(), places.c_str());
  }
};

}  // namespace

int blocks_per_processor(const Kernel &kernel, u32 threads, u64 dynamic_shared) {
  const u64 reserved = setting("CAPABILITY") >= 80 ? 1024 : 0, shared = kernel.static_shared + dynamic_shared + reserved;
  const u64 by_shared = (setting("SHARED_BYTES") + reserved) / std::max<u64>(shared, 1);
  return std::min<u64>({by_shared, setting("THREADS_PER_PROCESSOR") / round_up(threads, 32), (u64)setting("BLOCKS_PER_PROCESSOR")});
}

u64 execute(const Launch &launch, Unfinished &unfinished) {
  static u32 launches;
  if (!launch.overlaps) unfinished.clear();
  Grid grid{launch, ++launches, unfinished, setting("CAPABILITY") >= 90};
  Scheduler(grid).run();
  if (grid.has_waited_before_trigger) unfinished.clear();
  unfinished.push_back(grid.number);
  const u64 waves = (launch.blocks() - 1) / setting("PROCESSORS") + 1;
  return LAUNCH_NANOSECONDS + grid.work / launch.blocks() * waves / INSTRUCTIONS_PER_NANOSECOND;
}
