// Turns one statement into an Action. Each file of instructions/ has the rules for one family.
#pragma once
#include <utility>

#include "warp.h"

class Decoder {
 public:
  Decoder(Kernel &kernel, const Body &body);
  void decode(const Statement &statement);

  const Statement *statement = nullptr;
  string name;         // The opcode's first word.
  vector<Type> types;  // In the order written.
  Kernel &kernel;

  // Whether the opcode has this word. A word that no rule asks about makes the instruction unsupported.
  bool has(const char *word);
  // The position in `words` of the one that the opcode has, or -1.
  int which(std::initializer_list<const char *> words);
  // The word that starts with `prefix` and a digit, or "".
  string numbered(const char *prefix);
  Type type() const;
  Space space();
  Rounding rounding();
  [[noreturn]] void unsupported() const;

  size_t count() const { return statement->operands.size(); }
  const Operand &operand(size_t at) const;
  Reg source(const Operand &operand, Type type);
  Reg target(const Operand &operand, Type type);
  // These insist that the register is as wide as the type.
  Reg in(size_t at, Type type);
  Reg out(size_t at, Type type);
  // The elements of a vector, or else the operand alone.
  vector<Reg> sources(const Operand &operand, Type type);
  vector<Reg> targets(const Operand &operand, Type type);
  Predicate predicate(size_t at);
  bool is_predicate(const Operand &given) const { return given.kind == Operand::Register && body.registers[given.value] == PRED; }
  Address address(size_t at, Space space);
  i64 integer(size_t at) const;
  u32 label(const Operand &operand) const;
  Reg constant(u64 bits, bool wide);

  Instruction &instruction() { return kernel.code.back(); }
  Details &details() { return kernel.details.back(); }

 private:
  const Body &body;
  vector<u32> offsets;
  vector<bool> asked;
  std::map<std::pair<u64, bool>, u32> pooled;
};

// Gives the offset of each register, and sets `bytes`. Two slots take what is written to `_`, and one the carry flag.
vector<u32> allocate_registers(const Body &body, u32 &bytes);

// Each gives no Action for an opcode of another family.
Action decode_integers(Decoder &d), decode_floats(Decoder &d), decode_conversions(Decoder &d), decode_moves(Decoder &d),
    decode_accesses(Decoder &d), decode_control(Decoder &d), decode_collectives(Decoder &d), decode_barriers(Decoder &d),
    decode_mma(Decoder &d), decode_wgmma(Decoder &d), decode_copies(Decoder &d);

// Has `inner` run with the host rounding that way.
Action with_rounding(Rounding rounding, Action inner);

template <class T> constexpr Type type_of() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? F64 : F32;
  return sizeof(T) == 8 ? B64 : B32;
}

template <class D, class... S, class F, size_t... I> Action lanewise_of(Decoder &d, F f, std::index_sequence<I...>) {
  struct { Reg target, sources[sizeof...(S)]; } regs{d.out(0, type_of<D>()), {d.in(I + 1, type_of<S>())...}};
  return [regs, f](Warp &w, u32 mask) {
    const void *inputs[] = {w.lanes<S>(regs.sources[I])...};
    const F own = f;
    Lane<D> results[32];
    for (int lane = 0; lane < 32; ++lane) results[lane] = (D)own((S)((const Lane<S> *)inputs[I])[lane]...);
    w.put(regs.target, results, mask);
  };
}
// Operand 0 = f(operands 1, 2, ...). `f` is given idle lanes too, so it must not trap.
template <class D, class... S, class F> Action lanewise(Decoder &d, F f) {
  return lanewise_of<D, S...>(d, f, std::index_sequence_for<S...>());
}
