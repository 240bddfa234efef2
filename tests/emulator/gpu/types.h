// PTX's types, and the float formats that the host lacks.
#pragma once
#include "basics.h"

enum Type {
  PRED, B8, B16, B32, B64, U4, U8, U16, U32, U64, S4, S8, S16, S32, S64,
  F16, BF16, TF32, F32, F64, E4M3, E5M2, F16X2, BF16X2, E4M3X2, E5M2X2, NO_TYPE,
};
Type type_named(const string &name);
int bits_of(Type type);
inline bool is_float(Type type) { return type >= F16; }
inline bool is_signed(Type type) { return type >= S4 && type <= S64; }
inline bool is_pair(Type type) { return type >= F16X2; }
// The type of each half of a pair, or else the type itself.
Type element_of(Type type);

enum class Rounding { Nearest, Zero, Down, Up, Away };

double float_value(u64 bits, Type type);
// With `finite`, what overflows becomes the largest number.
u64 float_bits(double value, Type type, Rounding rounding = Rounding::Nearest, bool finite = false);
// Every element of `count` words, where `count` is a multiple of four.
void unpack(const u32 *words, int count, Type type, float *values);
