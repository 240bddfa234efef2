// Loads, stores and atomics.
#include "../decoder.h"

namespace {

template <class T> Action load(Decoder &d, Address address, bool polls) {
  const vector<Reg> results = d.targets(d.operand(0), d.type());
  const bool is_uniform = address.base.constant && address.space != Space::Local;
  return [=](Warp &w, u32 mask) {
    u8 *pointers[32];
    const u32 leader = __builtin_ctz(mask), size = sizeof(T) * results.size();
    if (is_uniform) std::fill_n(pointers, 32, w.resolve(address.space, w.address(address, leader), size, leader, false));
    else w.locate(address, size, mask, false, pointers);
    if (polls) w.poll(w.address(address, leader), address.space != Space::Shared);
    for (size_t at = 0; at < results.size(); ++at) {
      const auto gather = [&](auto *values) {
        if (mask == ALL) for (int lane = 0; lane < 32; ++lane) values[lane] = ((const T *)pointers[lane])[at];
        else FOR_LANES(lane, mask) values[lane] = ((const T *)pointers[lane])[at];
      };
      results[at].wide ? gather(w.lanes<u64>(results[at])) : gather(w.lanes<u32>(results[at]));
    }
  };
}

template <class T> Action store(Decoder &d, Address address) {
  return [=, values = d.sources(d.operand(1), d.type())](Warp &w, u32 mask) {
    u8 *pointers[32];
    w.locate(address, sizeof(T) * values.size(), mask, true, pointers);
    for (size_t at = 0; at < values.size(); ++at) {
      const auto scatter = [&](const auto *own) { FOR_LANES(lane, mask) ((T *)pointers[lane])[at] = own[lane]; };
      values[at].wide ? scatter(w.lanes<u64>(values[at])) : scatter(w.lanes<u32>(values[at]));
    }
  };
}

Action atomic(Decoder &d) {
  const bool returns = d.name == "atom";
  const Type type = d.type();
  const int operation = d.which({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"}), bits = bits_of(type);
  if (operation < 0 || (is_float(type) && operation)) d.unsupported();
  d.has("noftz");
  const Address address = d.address(returns, d.space());
  const Reg result = returns ? d.out(0, type) : Reg(), given = d.in(returns + 1, type), other = operation == 9 ? d.in(3, type) : given;
  const u64 kept = ~0ull >> (64 - bits), sign = is_signed(type) ? kept / 2 + 1 : 0;
  const auto sum = [=](u64 a, u64 b) {
    if (!is_float(type)) return a + b;
    const Type element = element_of(type);
    u64 total = 0;
    for (int shift = 0; shift < bits; shift += bits_of(element))
      total |= float_bits(float_value(a >> shift, element) + float_value(b >> shift, element), element) << shift;
    return total;
  };
  return [=](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      const u64 at = w.address(address, lane), progress = w.grid->progress, b = w.get(given, lane) & kept;
      u8 *pointer = w.resolve(address.space, at, bits / 8, lane, true);
      u64 a = 0;
      memcpy(&a, pointer, bits / 8);
      const bool less = (a ^ sign) < (b ^ sign);
      const u64 outcomes[] = {sum(a, b), less ? a : b, less ? b : a, a & b, a | b, a ^ b, b, a >= b ? 0 : a + 1,
                              !a || a > b ? b : a - 1, a == b ? w.get(other, lane) : a};
      memcpy(pointer, &outcomes[operation], bits / 8);
      if (returns) w.set(result, lane, a);
      // An atomic that changes nothing is a way to read, or a lock that was not got.
      if ((outcomes[operation] & kept) == a && returns) w.grid->progress = progress, w.poll(at, address.space != Space::Shared);
      else ++w.grid->activity;
    }
  };
}

}  // namespace

Action decode_accesses(Decoder &d) {
  if (d.name == "atom" || d.name == "red") return atomic(d);
  const bool loads = d.name == "ld" || d.name == "ldu";
  if ((!loads && d.name != "st") || d.has("async")) return {};
  d.numbered("v");
  const bool polls = d.has("volatile") || d.has("acquire") || d.has("relaxed") || d.has("cv") || d.has("mmio");
  const Address address = d.address(loads, d.space());
  const bool extends = is_signed(d.type());
  switch (bits_of(d.type())) {
    case 8: return !loads ? store<u8>(d, address) : extends ? load<i8>(d, address, polls) : load<u8>(d, address, polls);
    case 16: return !loads ? store<u16>(d, address) : extends ? load<i16>(d, address, polls) : load<u16>(d, address, polls);
    case 32: return !loads ? store<u32>(d, address) : extends ? load<i32>(d, address, polls) : load<u32>(d, address, polls);
    default: return !loads ? store<u64>(d, address) : load<u64>(d, address, polls);
  }
}
