// Runs one warp. Lanes that branch apart become paths. The path that is furthest behind runs first, so paths rejoin.
#include "warp.h"

#include <cstdarg>
#include <cstdio>

constexpr int JUMPS_PER_TURN = 4096;

void Warp::start(Block &own, u32 position) {
  block = &own, grid = own.grid, kernel = grid->launch.kernel, index = position;
  if (registers.empty()) registers.assign(kernel->register_bytes + 64, POISON);
  local.assign(32 * round_up(kernel->local_bytes, 16), POISON);
  bases[0] = (u8 *)round_up((u64)registers.data(), 64), bases[1] = (u8 *)kernel->constants.data();
  const u32 count = grid->launch.threads() - 32 * index;
  live = count >= 32 ? ALL : (1u << count) - 1;
  paths = {{0, live, false}};
  barrier = -1, is_polling = is_at_wgmma = has_fenced_wgmma = false;
  cluster_phase = wgmma_issued = wgmma_committed = wgmma_finished = 0;
  tags.clear();
  std::fill_n(copy_groups, 32, 0), std::fill_n(store_groups, 32, 0);
}

string Warp::position(u32 at) const {
  const int line = kernel->details[at].line;
  return format("PTX line %d `%s`", line, kernel->module.line(line).c_str());
}

void Warp::fault(Status status, int lane, const char *pattern, ...) const {
  char text[2048];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  fail(status, "kernel %s, block (%u, %u, %u), thread %u, %s: %s", kernel->name.c_str(), block->id[0], block->id[1],
       block->id[2], thread(lane), position(pc).c_str(), text);
}

void Warp::blend(void *target, const void *values, int size, u32 mask) {
  if (size == 4)
    for (u32 lane = 0; lane < 32; ++lane) {
      const u32 take = -(mask >> lane & 1);
      ((u32 *)target)[lane] = (((const u32 *)values)[lane] & take) | (((u32 *)target)[lane] & ~take);
    }
  else
    FOR_LANES(lane, mask) ((u64 *)target)[lane] = ((const u64 *)values)[lane];
}

u32 Warp::holds(Predicate predicate) const {
  const u32 *values = lanes<u32>(predicate.reg);
  u32 mask = 0;
  for (u32 lane = 0; lane < 32; ++lane) mask |= (values[lane] & 1) << lane;
  return predicate.negated ? ~mask : mask;
}

u64 Warp::uniform(Reg reg, u32 mask) const {
  const u64 value = get(reg, __builtin_ctz(mask));
  if (!reg.constant)
    FOR_LANES(lane, mask)
      if (get(reg, lane) != value) fault(ILLEGAL_INSTRUCTION, lane, "an operand differs between the lanes of a warp");
  return value;
}

bool Warp::meet(u32 mask, u32 members) {
  if (const Meeting kind = kernel->code[pc].meeting; kind != Meeting::None)
    for (const Path &path : paths) {
      const Instruction &there = kernel->code[path.pc];
      if (there.meeting == kind && !there.is_guarded) mask |= path.mask & ~pooled_for;
    }
  if (members & live & ~mask) signal = Signal::Stall;
  return signal != Signal::Stall;
}

void Warp::release(u32 members) {
  for (Path &path : paths)
    if (path.mask & members) ++path.pc, path.is_parked = false, signal = Signal::Regroup;
}

void Warp::poll(u64 at, bool is_global) {
  grid->activity += at != polled, grid->has_polled |= is_global;
  polled = at, is_polling = true;
}

void Warp::join(u32 at, u32 mask, bool is_parked) {
  if (!mask) return;
  for (Path &path : paths)
    if (path.pc == at) {
      path.mask |= mask, path.is_parked = false;
      return;
    }
  paths.push_back({at, mask, is_parked});
}

// A wgmma's results are written at once, since the compiler moves them between registers before the wait. Any other use
// of them before it is a fault.
void Warp::check_accumulators() {
  const Details &details = kernel->details[pc];
  if (details.is_wgmma) return;
  u32 tag = 0;
  for (u32 slot : details.reads) tag = std::max(tag, tags[slot]);
  if (tag > wgmma_finished && !details.is_move)
    fault(LAUNCH_FAILED, 0, "it reads the accumulator of a wgmma that no wgmma.wait_group has waited for");
  for (u32 slot : details.writes) tags[slot] = tag;
}

void Warp::run() {
  for (Path &path : paths) path.is_parked = false;
  const Instruction *code = kernel->code.data();
  for (int jumps = 0;;) {
    Path *first = nullptr;
    for (Path &path : paths)
      if (!path.is_parked && (!first || path.pc < first->pc)) first = &path;
    if (!first) return;
    const u32 active = first->mask;
    pc = first->pc, *first = paths.back(), paths.pop_back();
    u32 next_path = ~0u, mask = 0, count = 0;
    for (const Path &path : paths)
      if (path.pc >= pc) next_path = std::min(next_path, path.pc);

    for (; pc != next_path; ++pc) {
      const Instruction &instruction = code[pc];
      mask = instruction.is_guarded ? active & holds(instruction.guard) : active;
      ++count;
      if (!mask) continue;
      if (wgmma_issued > wgmma_finished) check_accumulators();
      instruction.action(*this, mask);
      if (signal != Signal::None) break;
    }
    const Signal raised = signal;
    signal = Signal::None;
    if (!is_polling && raised != Signal::Stall) grid->work += count;

    if (raised == Signal::None || raised == Signal::Regroup) {
      join(pc + (raised == Signal::Regroup), active, false);
      continue;
    }
    if (raised == Signal::Stall) {
      grid->work += count - 1;
      join(pc, mask, true);
    } else if (raised == Signal::Jump) {
      const bool loops = target <= pc, is_tired = loops && ++jumps > JUMPS_PER_TURN;
      grid->activity += is_tired;
      join(target, mask & ~diverted, is_tired || (loops && is_polling));
      diverted = 0;
      if (loops) is_polling = false;
    } else {
      finish_copies(mask, -1), finish_stores(mask, -1, false);
      live &= ~mask, ++grid->progress;
      block->live_warps -= !live, block->cluster->live_threads -= __builtin_popcount(mask);
      for (Path &path : paths) path.is_parked = false;
      if (!live)
        for (NamedBarrier &one : block->barriers) block->settle(one);
      block->cluster->settle();
      if (!block->live_warps && !block->arrivals.empty())
        fault(LAUNCH_FAILED, 0, "the block ends while copies into its shared memory are in flight, for the mbarrier at %u",
              block->arrivals.begin()->first);
    }
    join(pc + 1, active & ~mask, false);
  }
}
