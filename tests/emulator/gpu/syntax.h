// PTX as it is written: a module's declarations, and a kernel's statements with every name resolved.
#pragma once
#include <map>

#include "types.h"

enum class Space { Generic, Global, Shared, Cluster, Local, Param };
// Shared memory starts after the kilobyte that a card keeps for itself, so that a null pointer faults.
constexpr u32 SHARED_START = 1024;

struct Operand {
  enum Kind { Register, Special, Integer, Real, Variable, Label, Sink, Vector, Address, Pair } kind = Sink;
  i64 value = 0;  // The number of a register or label, an integer, a variable's address, or an address's offset.
  double real = 0;
  Space space = Space::Generic;
  bool negated = false;
  string name;
  vector<Operand> parts;
};

struct Statement {
  int line = 0;
  vector<string> words;  // The opcode, split at its dots.
  Operand guard;
  vector<Operand> operands;
};

struct Parameter { u32 offset, size; };
struct Interface {
  vector<Parameter> parameters;
  u32 parameter_bytes = 0, static_shared = 0, dynamic_start = SHARED_START, local_bytes = 0;
  u32 max_threads = 1024, cluster[3] = {};
};

// A kernel, with the functions that it calls inlined.
struct Body : Interface {
  vector<Statement> statements;
  vector<Type> registers;
  vector<u32> labels;  // For each label, its statement.
  bool is_wide(size_t number) const { return bits_of(registers[number]) == 64; }
};

struct Token {
  string text;
  int line;
};

class Module {
 public:
  Module(const string &source, void *owner);
  Body body_of(const string &kernel) const;
  string line(int number) const;
  bool has_kernel(const string &name) const { return kernels.count(name); }

  string source, target;
  int version = 0;  // 8.3 is 83.
  vector<Token> tokens;
  struct Global { Space space; u64 address, size, alignment; };
  std::map<string, Global> variables;
  std::map<string, size_t> kernels, functions;  // The token after `.entry` or `.func`.
};
