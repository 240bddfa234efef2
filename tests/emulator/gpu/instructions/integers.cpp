// Arithmetic and logic on integers and predicates.
#include <limits>

#include "../decoder.h"

namespace {

template <class T> using Twice = std::conditional_t<sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, i32, u32>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, i64, u64>,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

// The operations for which signs make no difference.
template <class T> Action on_bits(Decoder &d) {
  constexpr u32 BITS = 8 * sizeof(T);
  const string &name = d.name;
  if (name == "add") return lanewise<T, T, T>(d, [](T a, T b) { return a + b; });
  if (name == "sub") return lanewise<T, T, T>(d, [](T a, T b) { return a - b; });
  if (name == "mul" && d.has("lo")) return lanewise<T, T, T>(d, [](T a, T b) { return a * b; });
  if (name == "mad" && d.has("lo")) return lanewise<T, T, T, T>(d, [](T a, T b, T c) { return a * b + c; });
  if (name == "neg") return lanewise<T, T>(d, [](T a) { return -a; });
  if (name == "and") return lanewise<T, T, T>(d, [](T a, T b) { return a & b; });
  if (name == "or") return lanewise<T, T, T>(d, [](T a, T b) { return a | b; });
  if (name == "xor") return lanewise<T, T, T>(d, [](T a, T b) { return a ^ b; });
  if (name == "not") return lanewise<T, T>(d, [](T a) { return ~a; });
  if (name == "shl") return lanewise<T, T, u32>(d, [](T a, u32 by) { return by < BITS ? a << by : 0; });
  if (name == "popc") return lanewise<u32, T>(d, [](T a) { return __builtin_popcountll(a); });
  if (name == "clz") return lanewise<u32, T>(d, [](T a) { return a ? __builtin_clzll(a) - (64 - BITS) : BITS; });
  if (name == "brev")
    return lanewise<T, T>(d, [](T a) {
      T reversed = 0;
      for (u32 bit = 0; bit < BITS; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (name == "bfi")
    return lanewise<T, T, T, u32, u32>(d, [](T field, T base, u32 start, u32 length) -> T {
      start &= 255, length &= 255;
      if (start >= BITS) return base;
      const T place = (length < BITS ? ((T)1 << length) - 1 : ~(T)0) << start;
      return (base & ~place) | (field << start & place);
    });
  return {};
}

template <class T> Action comparison(Decoder &d) {
  // Which of less, equal and greater make it true.
  static constexpr int OUTCOMES[] = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6};
  const int test = d.which({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"});
  if (test < 0) d.unsupported();
  const u32 less = OUTCOMES[test] & 1, equal = OUTCOMES[test] >> 1 & 1, greater = OUTCOMES[test] >> 2;
  const auto compare = [=](T a, T b) { return a < b ? less : a == b ? equal : greater; };
  const int logic = d.which({"and", "or", "xor"});
  if (logic < 0) return lanewise<u32, T, T>(d, compare);
  return lanewise<u32, T, T, u32>(d, [=](T a, T b, u32 c) {
    return logic == 0 ? compare(a, b) & c : logic == 1 ? compare(a, b) | c : compare(a, b) ^ c;
  });
}

template <class T> Action on_numbers(Decoder &d) {
  using U = std::make_unsigned_t<T>;
  using W = Twice<T>;
  constexpr u32 BITS = 8 * sizeof(T);
  constexpr bool SIGNED = std::is_signed_v<T>;
  const string &name = d.name;
  if (name == "setp") return comparison<T>(d);
  const T least = (name == "min" || name == "max") && d.has("relu") ? 0 : std::numeric_limits<T>::min();
  if (name == "min") return lanewise<T, T, T>(d, [=](T a, T b) { return std::max(least, std::min(a, b)); });
  if (name == "max") return lanewise<T, T, T>(d, [=](T a, T b) { return std::max(least, std::max(a, b)); });
  if (name == "abs") return lanewise<T, T>(d, [](T a) { return SIGNED && a >> (BITS - 1) ? -a : a; });
  if (name == "div") return lanewise<T, T, T>(d, [](T a, T b) -> T { return !b ? -1 : SIGNED && b == (T)-1 ? -a : a / b; });
  if (name == "rem") return lanewise<T, T, T>(d, [](T a, T b) -> T { return !b ? -1 : SIGNED && b == (T)-1 ? 0 : a % b; });
  if (name == "shr")
    return lanewise<T, T, u32>(d, [](T a, u32 by) { return by < BITS ? a >> by : SIGNED ? a >> (BITS - 1) : 0; });
  if (name == "mul" && d.has("hi")) return lanewise<T, T, T>(d, [](T a, T b) { return (W)a * b >> BITS; });
  if (name == "mad" && d.has("hi")) return lanewise<T, T, T, T>(d, [](T a, T b, T c) { return ((W)a * b >> BITS) + c; });
  if constexpr (BITS < 64) {
    if (name == "mul" && d.has("wide")) return lanewise<W, T, T>(d, [](T a, T b) { return (W)a * b; });
    if (name == "mad" && d.has("wide")) return lanewise<W, T, T, W>(d, [](T a, T b, W c) { return (W)a * b + c; });
  }
  if (name == "bfe")
    return lanewise<T, T, u32, u32>(d, [](T a, u32 start, u32 length) -> T {
      start &= 255, length &= 255;
      if (!length) return 0;
      if (start >= BITS) return SIGNED ? a >> (BITS - 1) : 0;
      length = std::min(length, BITS - start);
      return (T)((U)a << (BITS - start - length)) >> (BITS - length);
    });
  if (name == "bfind")
    return lanewise<u32, T>(d, [as_shift = d.has("shiftamt")](T a) -> u32 {
      const U bits = SIGNED && a >> (BITS - 1) ? ~a : a;
      if (!bits) return ~0u;
      return as_shift ? __builtin_clzll(bits) - (64 - BITS) : 63 - __builtin_clzll(bits);
    });
  return on_bits<U>(d);
}

// The carry flag has the third slot.
Action with_carry(Decoder &d) {
  const bool takes = d.name.back() == 'c', gives = d.has("cc"), subtracts = d.name[0] == 's', multiplies = d.name[0] == 'm';
  const Type type = d.type();
  const int bits = bits_of(type), shift = multiplies && d.which({"lo", "hi"}) == 1 ? bits : 0;
  if (shift && is_signed(type)) d.unsupported();
  const Reg result = d.out(0, type), a = d.in(1, type), b = d.in(2, type), c = multiplies ? d.in(3, type) : b, flag{2 * SLOT};
  return [=](Warp &w, u32 mask) {
    using Long = unsigned __int128;
    FOR_LANES(lane, mask) {
      Long left = w.get(a, lane);
      if (multiplies) left = left * w.get(b, lane) >> shift & (((Long)1 << bits) - 1);
      const Long right = (Long)w.get(c, lane) + (takes ? w.get(flag, lane) & 1 : 0), sum = subtracts ? left - right : left + right;
      w.set(result, lane, sum);
      if (gives) w.set(flag, lane, sum >> bits & 1);
    }
  };
}

Action on_words(Decoder &d) {
  const string &name = d.name;
  if (const int is_signed = d.which({"u16x2", "s16x2"}); is_signed >= 0 && (name == "add" || name == "min" || name == "max"))
    return lanewise<u32, u32, u32>(d, [=, adds = name == "add", is_min = name == "min", least = d.has("relu") ? 0 : INT32_MIN](u32 a, u32 b) {
      u32 result = 0;
      for (int shift = 0; shift < 32; shift += 16) {
        const i32 x = is_signed ? (i16)(a >> shift) : (u16)(a >> shift), y = is_signed ? (i16)(b >> shift) : (u16)(b >> shift);
        result |= (u32)(u16)(adds ? x + y : std::max(least, is_min ? std::min(x, y) : std::max(x, y))) << shift;
      }
      return result;
    });
  if (name == "szext")
    return lanewise<u32, u32, u32>(d, [clamps = d.which({"wrap", "clamp"}), extends = is_signed(d.type())](u32 a, u32 length) {
      length = clamps ? std::min(length, 32u) : length & 31;
      const u64 kept = (1ull << length) - 1, sign = extends && length ? kept / 2 + 1 : 0;
      return ((a & kept) ^ sign) - sign;
    });
  if (name == "prmt")
    return lanewise<u32, u32, u32, u32>(d, [](u32 a, u32 b, u32 selectors) {
      u32 result = 0;
      for (int at = 0; at < 4; ++at) {
        const u32 selector = selectors >> 4 * at, byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 255;
        result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * at;
      }
      return result;
    });
  if (name == "lop3")
    return lanewise<u32, u32, u32, u32>(d, [table = (u32)d.integer(4)](u32 a, u32 b, u32 c) {
      u32 result = 0;
      for (int row = 0; row < 8; ++row) result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      return result;
    });
  if (name == "shf")
    return lanewise<u32, u32, u32, u32>(d, [left = d.which({"r", "l"}), clamps = d.which({"wrap", "clamp"})](u32 low, u32 high, u32 by) {
      const u64 both = (u64)high << 32 | low;
      by = clamps ? std::min(by, 32u) : by & 31;
      return left ? both << by >> 32 : both >> by;
    });
  if (name == "dp4a")
    return lanewise<u32, u32, u32, u32>(d, [x = is_signed(d.types.at(0)), y = is_signed(d.types.at(1))](u32 a, u32 b, u32 sum) {
      for (int at = 0; at < 32; at += 8) sum += (x ? (i8)(a >> at) : (u8)(a >> at)) * (y ? (i8)(b >> at) : (u8)(b >> at));
      return sum;
    });
  if (name == "dp2a")
    return lanewise<u32, u32, u32, u32>(d, [x = is_signed(d.types.at(0)), y = is_signed(d.types.at(1)), high = d.which({"lo", "hi"})](u32 a, u32 b, u32 sum) {
      for (int at = 0; at < 2; ++at) {
        const u32 half = a >> 16 * at, byte = b >> (16 * high + 8 * at);
        sum += (x ? (i16)half : (u16)half) * (y ? (i8)byte : (u8)byte);
      }
      return sum;
    });
  if (name == "mul24" && d.has("lo"))
    return lanewise<u32, u32, u32>(d, [sign = is_signed(d.type()) ? 1u << 23 : 0](u32 a, u32 b) {
      return (((a & 0xffffff) ^ sign) - sign) * (((b & 0xffffff) ^ sign) - sign);
    });
  if (name == "bmsk")
    return lanewise<u32, u32, u32>(d, [clamps = d.which({"wrap", "clamp"})](u32 start, u32 length) {
      start = clamps ? std::min(start, 32u) : start & 31, length = clamps ? std::min(length, 32u) : length & 31;
      return ((1ull << length) - 1) << start;
    });
  return {};
}

}  // namespace

Action decode_integers(Decoder &d) {
  if (d.name == "addc" || d.name == "subc" || d.name == "madc" || d.has("cc")) return with_carry(d);
  if (Action action = on_words(d)) return action;
  switch (d.type()) {
    case PRED: return on_bits<u32>(d);  // Only a predicate's lowest bit is ever looked at.
    case B16: case U16: return on_numbers<u16>(d);
    case B32: case U32: return on_numbers<u32>(d);
    case B64: case U64: return on_numbers<u64>(d);
    case S16: return on_numbers<i16>(d);
    case S32: return on_numbers<i32>(d);
    case S64: return on_numbers<i64>(d);
    default: return {};
  }
}
