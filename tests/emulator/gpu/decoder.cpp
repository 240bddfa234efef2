#include "decoder.h"

#include <cfenv>

namespace {

// Words that change nothing where one instruction runs at a time: cache hints, scopes and orderings.
bool is_hint(const string &word) {
  for (const char *hint : {"uni", "sync", "aligned", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "relaxed",
                           "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"})
    if (word == hint) return true;
  return !word.rfind("L1::", 0) || !word.rfind("L2::", 0);
}

}  // namespace

Kernel::Kernel(const Module &module, const string &name) : module(module), name(name) {
  const Body body = module.body_of(name);
  (Interface &)*this = body;
  Decoder decoder(*this, body);
  for (const Statement &statement : body.statements) decoder.decode(statement);
}

Decoder::Decoder(Kernel &kernel, const Body &body)
    : kernel(kernel), body(body), offsets(allocate_registers(body, kernel.register_bytes)) {}

void Decoder::decode(const Statement &given) {
  statement = &given, name = given.words[0], types.clear();
  asked.assign(given.words.size(), false), asked[0] = true;
  for (size_t at = 1; at < given.words.size(); ++at)
    if (const Type found = type_named(given.words[at]); found != NO_TYPE) types.push_back(found), asked[at] = true;
  kernel.code.emplace_back(), kernel.details.emplace_back().line = given.line;
  if (given.guard.kind != Operand::Sink)
    instruction().guard = {source(given.guard, PRED), given.guard.negated}, instruction().is_guarded = true;
  for (auto family : {decode_moves, decode_conversions, decode_accesses, decode_control, decode_collectives,
                      decode_barriers, decode_mma, decode_wgmma, decode_copies, decode_floats, decode_integers})
    if ((instruction().action = family(*this))) break;
  if (!instruction().action) unsupported();
  for (size_t at = 0; at < asked.size(); ++at)
    if (!asked[at] && !is_hint(given.words[at])) unsupported();
}

void Decoder::unsupported() const {
  fail(INVALID_PTX, "kernel %s, PTX line %d `%s`: the emulator lacks this form of instruction", kernel.name.c_str(),
       statement->line, kernel.module.line(statement->line).c_str());
}

bool Decoder::has(const char *word) {
  bool found = false;
  for (size_t at = 1; at < asked.size(); ++at)
    if (statement->words[at] == word) asked[at] = found = true;
  return found;
}

int Decoder::which(std::initializer_list<const char *> words) {
  for (const char *const &word : words)
    if (has(word)) return &word - words.begin();
  return -1;
}

string Decoder::numbered(const char *prefix) {
  for (size_t at = 1; at < asked.size(); ++at) {
    const string &word = statement->words[at];
    if (!asked[at] && !word.rfind(prefix, 0) && isdigit(word[strlen(prefix)])) return asked[at] = true, word;
  }
  return "";
}

Type Decoder::type() const {
  if (types.empty()) unsupported();
  return types[0];
}

Space Decoder::space() {
  if (has("global") || has("const")) return Space::Global;
  if (has("shared") || has("shared::cta")) return Space::Shared;
  if (has("param") || has("param::entry") || has("param::func")) return Space::Param;
  return has("shared::cluster") ? Space::Cluster : has("local") ? Space::Local : Space::Generic;
}

Rounding Decoder::rounding() { return (Rounding)std::max(which({"rn", "rz", "rm", "rp", "rna"}), 0); }

const Operand &Decoder::operand(size_t at) const {
  if (at >= count()) unsupported();
  return statement->operands[at];
}

Reg Decoder::constant(u64 bits, bool wide) {
  const auto [found, is_new] = pooled.insert({{bits, wide}, kernel.constants.size()});
  for (int lane = 0; is_new && lane < 32; ++lane)
    kernel.constants.insert(kernel.constants.end(), (u8 *)&bits, (u8 *)&bits + (wide ? 8 : 4));
  return {found->second, true, wide};
}

Reg Decoder::source(const Operand &given, Type type) {
  const bool wide = bits_of(type) == 64;
  switch (given.kind) {
    case Operand::Register:
      details().reads.push_back(offsets[given.value] / SLOT);
      return {offsets[given.value], false, body.is_wide(given.value)};
    case Operand::Vector:
      if (given.parts.size() == 1) return source(given.parts[0], type);
      unsupported();
    case Operand::Real:
      return constant(given.name == (wide ? "d" : "f") ? given.value : float_bits(given.real, wide ? F64 : F32), wide);
    case Operand::Integer:
    case Operand::Variable:
      return constant(type == PRED ? given.value != 0 : given.value, wide);
    default:
      unsupported();
  }
}

Reg Decoder::target(const Operand &given, Type type) {
  if (given.kind == Operand::Sink) return {0, false, bits_of(type) == 64};
  if (given.kind == Operand::Vector && given.parts.size() == 1) return target(given.parts[0], type);
  if (given.kind != Operand::Register) unsupported();
  details().writes.push_back(offsets[given.value] / SLOT);
  return {offsets[given.value], false, body.is_wide(given.value)};
}

Reg Decoder::in(size_t at, Type type) {
  const Reg reg = source(operand(at), type);
  if (reg.wide != (bits_of(type) == 64) || operand(at).negated) unsupported();
  return reg;
}

Reg Decoder::out(size_t at, Type type) {
  const Reg reg = target(operand(at), type);
  if (reg.wide != (bits_of(type) == 64)) unsupported();
  return reg;
}

vector<Reg> Decoder::sources(const Operand &given, Type type) {
  if (given.kind != Operand::Vector) return {source(given, type)};
  vector<Reg> regs;
  for (const Operand &part : given.parts) regs.push_back(source(part, type));
  return regs;
}

vector<Reg> Decoder::targets(const Operand &given, Type type) {
  if (given.kind != Operand::Vector && given.kind != Operand::Pair) return {target(given, type)};
  vector<Reg> regs;
  for (const Operand &part : given.parts) regs.push_back(target(part, type));
  return regs;
}

Predicate Decoder::predicate(size_t at) { return {source(operand(at), PRED), operand(at).negated}; }

Address Decoder::address(size_t at, Space space) {
  if (operand(at).kind != Operand::Address) unsupported();
  const Operand &base = operand(at).parts[0];
  return {source(base, B64), operand(at).value, base.kind == Operand::Variable ? base.space : space};
}

i64 Decoder::integer(size_t at) const {
  if (operand(at).kind != Operand::Integer) unsupported();
  return operand(at).value;
}

u32 Decoder::label(const Operand &given) const {
  if (given.kind != Operand::Label) unsupported();
  return body.labels[given.value];
}

Action with_rounding(Rounding rounding, Action inner) {
  if (rounding == Rounding::Nearest) return inner;
  const int mode = rounding == Rounding::Zero ? FE_TOWARDZERO : rounding == Rounding::Down ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp &w, u32 mask) { fesetround(mode), inner(w, mask), fesetround(FE_TONEAREST); };
}
