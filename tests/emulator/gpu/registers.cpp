// PTX has a new register for nearly every value. Those that live within one basic block share slots, so that a warp's
// registers stay in the host's cache.
#include "decoder.h"

namespace {

template <class F> void each_register(const Operand &operand, F visit) {
  if (operand.kind == Operand::Register) visit(operand.value);
  for (const Operand &part : operand.parts) each_register(part, visit);
}

struct Life {
  int first = -1, last = -1;
  bool is_brief = false;
};

vector<Life> lives_in(const Body &body) {
  vector<bool> is_labelled(body.statements.size() + 1);
  for (u32 label : body.labels) is_labelled[label] = true;
  vector<Life> lives(body.registers.size());
  for (int at = 0, block_start = 0; at < (int)body.statements.size(); ++at) {
    const Statement &statement = body.statements[at];
    if (is_labelled[at]) block_start = at;
    const auto mention = [&](bool defines) {
      return [&, defines](i64 number) {
        Life &life = lives[number];
        if (life.first < 0) life.first = at, life.is_brief = defines;
        life.last = at, life.is_brief &= life.first >= block_start;
      };
    };
    each_register(statement.guard, mention(false));
    const bool overwrites = statement.guard.kind == Operand::Sink && statement.words[0] != "wgmma";
    for (size_t place = statement.operands.size(); place--;)
      each_register(statement.operands[place], mention(!place && overwrites && statement.operands[0].kind != Operand::Address));
  }
  return lives;
}

}  // namespace

vector<u32> allocate_registers(const Body &body, u32 &bytes) {
  const vector<Life> lives = lives_in(body);
  vector<vector<u32>> born(body.statements.size()), dead(body.statements.size());
  for (u32 number = 0; number < lives.size(); ++number) {
    if (lives[number].first >= 0) born[lives[number].first].push_back(number);
    if (lives[number].is_brief) dead[lives[number].last].push_back(number);
  }
  vector<u32> offsets(lives.size()), unused[2];
  bytes = 3 * SLOT;
  for (size_t at = 0; at < born.size(); ++at) {
    for (u32 number : born[at]) {
      vector<u32> &pool = unused[body.is_wide(number)];
      if (lives[number].is_brief && !pool.empty()) offsets[number] = pool.back(), pool.pop_back();
      else offsets[number] = bytes, bytes += body.is_wide(number) ? 2 * SLOT : SLOT;
    }
    for (u32 number : dead[at]) unused[body.is_wide(number)].push_back(offsets[number]);
  }
  return offsets;
}
