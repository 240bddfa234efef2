// `cvt`.
#include <cmath>

#include "../decoder.h"

namespace {

using Long = __int128;

// Extends the low bits that a type has.
struct Extension {
  explicit Extension(Type type) : kept(~0ull >> (64 - bits_of(type))), sign(is_signed(type) ? kept / 2 + 1 : 0) {}
  u64 kept, sign;
  u64 operator()(u64 bits) const { return ((bits & kept) ^ sign) - sign; }
  Long value(u64 bits) const { return sign ? (Long)(i64)(*this)(bits) : (Long)(*this)(bits); }
  u64 clamped(Long value) const { return std::clamp(value, -(Long)sign, (Long)(kept - sign)); }
};

// `cvt` takes registers that are wider than its types.
template <class F> Action converting(Decoder &d, F f) {
  const Reg result = d.target(d.operand(0), d.types[0]), input = d.source(d.operand(1), d.types[1]);
  if (result.wide) return input.wide ? lanewise<u64, u64>(d, f) : lanewise<u64, u32>(d, f);
  return input.wide ? lanewise<u32, u64>(d, f) : lanewise<u32, u32>(d, f);
}

double whole(double x, int mode) { return mode == 0 ? nearbyint(x) : mode == 1 ? trunc(x) : mode == 2 ? floor(x) : mode == 3 ? ceil(x) : x; }

Action packing(Decoder &d) {
  const Extension to(d.type());
  const int bits = bits_of(d.type());
  const auto pair = [=](i32 a, i32 b) { return (to.clamped(a) & to.kept) << bits | (to.clamped(b) & to.kept); };
  if (d.count() == 3) return lanewise<u32, i32, i32>(d, pair);
  return lanewise<u32, i32, i32, u32>(d, [=](i32 a, i32 b, u32 rest) { return pair(a, b) | (u64)rest << 2 * bits; });
}

Action from_integer(Decoder &d, Type to, Type from) {
  const Extension input(from);
  if (!is_float(to)) {
    const Extension output(to);
    if (d.has("sat")) return converting(d, [=](u64 x) { return output.clamped(input.value(x)); });
    return converting(d, [=](u64 x) { return output(input(x)); });
  }
  const Rounding rounding = d.rounding();
  if (to != F32 && to != F64) return converting(d, [=](u64 x) { return float_bits((double)input.value(x), to, rounding); });
  return with_rounding(rounding, converting(d, [=](u64 x) -> u64 {
    if (to == F64) return bits_as<u64>(input.sign ? (double)(i64)input(x) : (double)input(x));
    return bits_as<u32>(input.sign ? (float)(i64)input(x) : (float)input(x));
  }));
}

Action from_float(Decoder &d, Type to, Type from) {
  const int mode = d.which({"rni", "rzi", "rmi", "rpi"});
  const double smallest = d.has("ftz") ? 0x1p-126 : 0;
  const bool saturates = d.has("sat"), rectifies = d.has("relu"), finite = d.has("satfinite");
  const Type input = element_of(from), output = element_of(to);
  const auto value = [=](u64 bits) {
    const double x = float_value(bits, input);
    return whole(fabs(x) < smallest ? copysign(0, x) : x, mode);
  };
  if (!is_float(to))
    return converting(d, [=, limits = Extension(to)](u64 bits) -> u64 {
      const double x = value(bits);
      // NaN gives zero, but the lowest signed number where either type has 64 bits.
      if (x != x) return from == F64 || bits_of(to) == 64 ? limits(limits.kept / 2 + 1) : 0;
      return fabs(x) < 0x1p62 ? limits.clamped((i64)x) : limits.clamped((Long)std::clamp(x, -0x1p65, 0x1p65));
    });
  const Rounding rounding = d.rounding();
  const auto one = [=](u64 bits) {
    double x = value(bits);
    if (saturates) x = x > 0 ? std::min(x, 1.) : 0;
    return float_bits(rectifies && x < 0 ? 0 : x, output, rounding, finite);
  };
  const int width = bits_of(output), step = bits_of(input);
  if (is_pair(from)) return converting(d, [=](u64 bits) { return one(bits) | one(bits >> step) << width; });
  if (is_pair(to)) return lanewise<u32, u32, u32>(d, [=](u32 high, u32 low) { return one(low) | one(high) << width; });
  if (from == F16 && to == F32 && !saturates && !smallest) {
    static float table[1 << 16];
    for (u32 bits = table[1] ? 1 << 16 : 0; bits < 1 << 16; ++bits) table[bits] = bits_as<float>((u32)one(bits));
    return converting(d, [](u64 bits) { return bits_as<u32>(table[(u16)bits]); });
  }
  return with_rounding(to == F32 ? rounding : Rounding::Nearest, converting(d, one));
}

}  // namespace

Action decode_conversions(Decoder &d) {
  if (d.name != "cvt" || d.types.size() < 2) return {};
  if (d.has("pack") && d.has("sat")) return packing(d);
  return (is_float(d.types[1]) ? from_float : from_integer)(d, d.types[0], d.types[1]);
}
