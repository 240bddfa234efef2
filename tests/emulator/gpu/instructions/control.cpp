// Branches, exits, fences, hints and printf.
#include <cstdio>

#include "../decoder.h"

namespace {

template <class T> T read(Warp &w, Space space, u64 &address, u32 lane) {
  address = round_up(address, sizeof(T)) + sizeof(T);
  return *(T *)w.resolve(space, address - sizeof(T), sizeof(T), lane, false);
}

string text_at(Warp &w, u64 address, u32 lane) {
  string text;
  while (const char c = read<char>(w, Space::Generic, address, lane)) text += c;
  return text;
}

Action print(Decoder &d) {
  return [first = d.operand(d.count() - 2).value, second = d.operand(d.count() - 1).value](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      u64 places[] = {(u64)first, (u64)second}, values = read<u64>(w, Space::Local, places[1], lane);
      const string pattern = text_at(w, read<u64>(w, Space::Local, places[0], lane), lane);
      for (size_t at = 0; at < pattern.size();) {
        const size_t end = pattern[at] == '%' ? std::min(pattern.find_first_of("%cdiouxXpeEfgGaAs", at + 1), pattern.size() - 1) : at;
        const string piece = pattern.substr(at, end + 1 - at);
        const char kind = piece.back(), *form = piece.c_str();
        if (end == at || kind == '%') putchar(kind);
        else if (kind == 's') printf(form, text_at(w, read<u64>(w, Space::Generic, values, lane), lane).c_str());
        else if (strchr("eEfgGaA", kind)) printf(form, read<double>(w, Space::Generic, values, lane));
        else if (kind == 'p' || strchr(form, 'l')) printf(form, read<u64>(w, Space::Generic, values, lane));
        else printf(form, read<u32>(w, Space::Generic, values, lane));
        at = end + 1;
      }
    }
    fflush(stdout);
  };
}

Action indexed_branch(Decoder &d) {
  vector<u32> targets;
  for (const Operand &label : d.operand(1).parts) targets.push_back(d.label(label));
  return [=, index = d.in(0, U32)](Warp &w, u32 mask) {
    // The lanes that go elsewhere than the first become paths of their own.
    const auto target_of = [&](u32 lane) {
      if (w.get(index, lane) >= targets.size()) w.fault(ILLEGAL_INSTRUCTION, lane, "the index is past the branch's targets");
      return targets[w.get(index, lane)];
    };
    w.target = target_of(__builtin_ctz(mask)), w.signal = Warp::Signal::Jump;
    FOR_LANES(lane, mask)
      if (target_of(lane) != w.target) w.divert(target_of(lane), 1u << lane);
  };
}

}  // namespace

Action decode_control(Decoder &d) {
  const string &name = d.name;
  if (name == "bra") return [target = d.label(d.operand(0))](Warp &w, u32) { w.target = target, w.signal = Warp::Signal::Jump; };
  if (name == "brx" && d.has("idx")) return indexed_branch(d);
  if (name == "exit") return [](Warp &w, u32) { w.signal = Warp::Signal::Exit; };
  if (name == "trap") return [](Warp &w, u32 mask) { w.fault(LAUNCH_FAILED, __builtin_ctz(mask), "it traps"); };
  if (name == "vprintf") return print(d);
  if (name == "nanosleep") return [](Warp &w, u32) { w.poll(w.polled, true); };
  if (name == "griddepcontrol" && d.has("launch_dependents")) return [](Warp &w, u32) { w.block->has_triggered = true; };
  if (name == "griddepcontrol" && d.has("wait"))
    return [](Warp &w, u32) { w.block->has_waited = true, w.grid->has_waited_before_trigger |= !w.block->has_triggered; };
  if (name == "fence" && d.has("proxy") && d.has("async")) {
    const bool covers_shared = d.space() != Space::Global;
    return [=](Warp &w, u32) {
      if (covers_shared) std::fill(w.block->unfenced.begin(), w.block->unfenced.end(), false);
    };
  }
  if (name == "setmaxnreg") {
    d.which({"inc", "dec"});
    if (d.integer(0) % 8 || d.integer(0) < 24 || d.integer(0) > 256) d.unsupported();
    return [](Warp &w, u32 mask) { w.meet(mask); };
  }
  for (const char *idle : {"fence", "membar", "prefetch", "prefetchu", "createpolicy", "applypriority", "discard"})
    if (name == idle) {
      for (const string &word : d.statement->words) d.has(word.c_str());
      return [](Warp &, u32) {};
    }
  return {};
}
