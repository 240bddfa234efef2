#include "types.h"

#include <cmath>
#ifdef __F16C__
#include <immintrin.h>
#endif

namespace {

const struct { const char *name; int bits; } TYPES[] = {
  {"pred", 1}, {"b8", 8}, {"b16", 16}, {"b32", 32}, {"b64", 64}, {"u4", 4}, {"u8", 8}, {"u16", 16}, {"u32", 32},
  {"u64", 64}, {"s4", 4}, {"s8", 8}, {"s16", 16}, {"s32", 32}, {"s64", 64}, {"f16", 16}, {"bf16", 16}, {"tf32", 32},
  {"f32", 32}, {"f64", 64}, {"e4m3", 8}, {"e5m2", 8}, {"f16x2", 32}, {"bf16x2", 32}, {"e4m3x2", 16}, {"e5m2x2", 16},
};

struct Format { int exponent, fraction; };
Format format_of(Type type) {
  switch (type) {
    case F16: return {5, 10};
    case BF16: return {8, 7};
    case TF32: return {8, 10};
    case E4M3: return {4, 3};
    default: return {5, 2};
  }
}

double decoded(u32 bits, Type type) {
  const auto [exponent, fraction] = format_of(type);
  const int top = (1 << exponent) - 1, power = bits >> fraction & top, digits = bits & ((1 << fraction) - 1);
  double size = ldexp(power ? digits + (1 << fraction) : digits, std::max(power, 1) - top / 2 - fraction);
  if (power == top && (type != E4M3 || digits == 7)) size = digits ? NAN : INFINITY;
  return bits >> (exponent + fraction) & 1 ? -size : size;
}

const float *table_of(Type type) {
  static float *tables[NO_TYPE];
  if (!tables[type]) {
    tables[type] = new float[1 << bits_of(type)];
    for (u32 bits = 0; bits < 1u << bits_of(type); ++bits) tables[type][bits] = decoded(bits, type);
  }
  return tables[type];
}

}  // namespace

Type type_named(const string &name) {
  int type = 0;
  while (type < NO_TYPE && name != TYPES[type].name) ++type;
  return (Type)type;
}

int bits_of(Type type) { return TYPES[type].bits; }

Type element_of(Type type) {
  return type == F16X2 ? F16 : type == BF16X2 ? BF16 : type == E4M3X2 ? E4M3 : type == E5M2X2 ? E5M2 : type;
}

double float_value(u64 bits, Type type) {
  if (type == F64) return bits_as<double>(bits);
  if (type == F32 || type == TF32) return bits_as<float>((u32)bits);
  if (type == BF16) return bits_as<float>((u32)bits << 16);
#ifdef __F16C__
  if (type == F16) return _cvtsh_ss(bits);
#endif
  return table_of(type)[type == F16 ? (u16)bits : (u8)bits];
}

u64 float_bits(double value, Type type, Rounding rounding, bool finite) {
  if (type == F64) return bits_as<u64>(value);
  if (type == F32) return value != value ? 0x7fffffff : bits_as<u32>((float)value);
#ifdef __F16C__
  if (type == F16 && (float)value == value && !finite) {
    if (rounding == Rounding::Nearest) return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
    if (rounding == Rounding::Zero) return _cvtss_sh(value, _MM_FROUND_TO_ZERO);
  }
#endif
  const auto [exponent, fraction] = format_of(type);
  const int width = exponent + fraction, bias = (1 << (exponent - 1)) - 1, padding = type == TF32 ? 13 : 0;
  if (value != value) return ((1u << width) - 1) << padding;
  const u64 raw = bits_as<u64>(value), negative = raw >> 63;
  const u64 infinity = ((1u << exponent) - 1) << fraction, largest = type == E4M3 ? 0x7e : infinity - 1;
  const int power = (int)(raw >> 52 & 0x7ff) - 1023, kept = std::max(power, 1 - bias);
  const int dropped = std::min(52 - fraction + kept - power, 60);
  const u64 digits = (raw & ((1ull << 52) - 1)) | (u64)(power > -1023) << 52;
  const u64 rest = digits & ((1ull << dropped) - 1), half = 1ull << (dropped - 1);
  u64 code = ((u64)(kept + bias - 1) << fraction) + (digits >> dropped);
  const bool outward = rounding == (negative ? Rounding::Down : Rounding::Up);
  const bool nearest = rounding == Rounding::Nearest || rounding == Rounding::Away;
  code += nearest ? rest > half || (rest == half && (rounding == Rounding::Away || code & 1)) : outward && rest;
  if (code > largest) code = finite || !(nearest || outward || power == 1024) ? largest : largest + 1;
  return (negative << width | code) << padding;
}

void unpack(const u32 *words, int count, Type type, float *values) {
  const u8 *bytes = (const u8 *)words;
  const u16 *halves = (const u16 *)words;
  switch (type) {
    case TF32:
      for (int i = 0; i < count; ++i) values[i] = bits_as<float>(words[i] & 0xffffe000);
      return;
    case BF16:
      for (int i = 0; i < 2 * count; ++i) values[i] = bits_as<float>((u32)halves[i] << 16);
      return;
    case F16:
#ifdef __F16C__
      for (int i = 0; i < count; i += 4) _mm256_storeu_ps(values + 2 * i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(words + i))));
#else
      for (int i = 0; i < 2 * count; ++i) values[i] = table_of(F16)[halves[i]];
#endif
      return;
    case S8:
      for (int i = 0; i < 4 * count; ++i) values[i] = (i8)bytes[i];
      return;
    case U8:
      for (int i = 0; i < 4 * count; ++i) values[i] = bytes[i];
      return;
    case S4:
    case U4:
      for (int i = 0; i < 8 * count; ++i) {
        const int nibble = bytes[i / 2] >> i % 2 * 4 & 15;
        values[i] = type == S4 ? (nibble ^ 8) - 8 : nibble;
      }
      return;
    default:
      const float *table = table_of(type);
      for (int i = 0; i < 4 * count; ++i) values[i] = table[bytes[i]];
  }
}
