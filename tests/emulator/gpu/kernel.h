// A decoded kernel, and a launch of it. This is all that the driver sees of the GPU.
#pragma once
#include "syntax.h"

struct Warp;

// What an instruction does to the lanes in a mask. Lighter to compile than std::function. Kernels are never freed.
class Action {
 public:
  Action() = default;
  template <class F> Action(F f) : state(new F(f)), call([](void *f, Warp &w, u32 mask) { (*(F *)f)(w, mask); }) {}
  void operator()(Warp &w, u32 mask) const { call(state, w, mask); }
  explicit operator bool() const { return call; }

 private:
  void *state = nullptr;
  void (*call)(void *, Warp &, u32) = nullptr;
};

// Where the 32 lanes of an operand lie: in a warp's registers, or among the kernel's constants. A lane takes eight
// bytes if it is wide, and else four.
struct Reg {
  u32 offset = 0;
  bool constant = false, wide = false;
};
constexpr u32 SLOT = 128;

struct Predicate {
  Reg reg;
  bool negated = false;
};

// Lanes may meet in an instruction of one of these kinds from different places in the code.
enum class Meeting : u8 { None, Shuffle, WarpSync, Barrier };

struct Instruction {
  Action action;
  Predicate guard;
  bool is_guarded = false;
  Meeting meeting = Meeting::None;
};

// What is seldom needed of an instruction.
struct Details {
  int line = 0;
  vector<u32> reads, writes;  // Slots.
  bool is_move = false, is_wgmma = false;
  Reg shuffled;
};

struct Kernel : Interface {
  Kernel(const Module &module, const string &name);
  const Module &module;
  string name;
  vector<Instruction> code;
  vector<Details> details;
  vector<u8> constants;
  u32 register_bytes = 0;
};

struct Launch {
  const Kernel *kernel = nullptr;
  u32 grid[3] = {1, 1, 1}, block[3] = {1, 1, 1}, cluster[3] = {1, 1, 1}, shared = 0;
  vector<u8> parameters;
  bool overlaps = false;  // Programmatic dependent launch.
  u32 threads() const { return block[0] * block[1] * block[2]; }
  u32 cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }
  u64 blocks() const { return (u64)grid[0] * grid[1] * grid[2]; }
};

// The launches that may still be running when a dependent one starts.
using Unfinished = vector<u32>;

// Registers are not counted, since only ptxas knows them.
int blocks_per_processor(const Kernel &kernel, u32 threads, u64 dynamic_shared);
// Runs it to its end, and gives the nanoseconds that its instructions stand for.
u64 execute(const Launch &launch, Unfinished &unfinished);
