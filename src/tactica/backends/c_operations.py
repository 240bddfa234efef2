"""Scalar operations and types in the C that both devices compile. `numerics` says what each means."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tactica.ir.dtypes import BOOL, F32, F64, DType

PRELUDE = r"""
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
typedef struct { float real, imag; } complex64; typedef struct { double real, imag; } complex128;
INLINE complex64 to_complex64(float real, float imag) { complex64 z = {real, imag}; return z; }
INLINE complex128 to_complex128(double real, double imag) { complex128 z = {real, imag}; return z; }
INLINE i64 floor_div(i64 a, i64 b) {
  return b == 0 ? 0 : b == -1 ? (i64)-(u64)a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE i64 int_pow(i64 a, i64 b) {
  if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
  u64 result = 1, base = a;
  for (; b; b >>= 1, base *= base) if (b & 1) result *= base;
  return result;
}
INLINE float from_bfloat16(u16 x) { return float_of_bits((u32)x << 16); }
// Whether x is finite, and no smaller than 65504, where float16 ends.
INLINE bool overflows_float16(float x) { return (bits_of_float(x) << 1) - 0x8effc000u < 0xff000000u - 0x8effc000u; }

#define SMALL_INTEGERS(bits) \
  INLINE i8 from_int##bits(u8 x) { return (i8)(x << (8 - bits)) >> (8 - bits); } \
  INLINE u8 from_uint##bits(u8 x) { return x & ((1 << bits) - 1); } \
  INLINE u8 to_int##bits(i8 x) { return x & ((1 << bits) - 1); } \
  INLINE u8 to_uint##bits(u8 x) { return x & ((1 << bits) - 1); }
SMALL_INTEGERS(2) SMALL_INTEGERS(4)

// `sign` is the sign bit, and `top` the code of the greatest finite value. Beyond it lies `over`, which is the code
// of infinity, of NaN or, in a type that has neither, `top` again. Where `nan` is the sign bit there is no -0.
INLINE float from_small_float(u32 x, u32 sign, int digits, int bias, u32 top, u32 over, u32 nan) {
  u32 code = x & (sign - 1), normal = (code << (23 - digits)) + ((u32)(127 - bias) << 23);
  u32 bits = code >> digits ? normal : bits_of_float((float)code * float_of_bits((u32)(128 - bias - digits) << 23));
  if (code > top || (nan == sign && x == sign)) bits = code == over && over != nan ? 0x7f800000u : 0x7fc00000u;
  return float_of_bits(bits | (x & sign ? 0x80000000u : 0));
}
INLINE u8 to_small_float(float x, u32 sign, int digits, int bias, u32 top, u32 over, u32 nan) {
  u32 bits = bits_of_float(x), magnitude = bits & 0x7fffffffu, dropped = 23 - digits;
  u32 half = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);  // Ties go to even.
  u32 code = (magnitude - ((u32)(127 - bias) << 23) + half) >> dropped;
  u32 unit = (u32)(151 - bias - digits) << 23;  // Adding this rounds to a multiple of the least subnormal.
  if (magnitude < (u32)(128 - bias) << 23) code = bits_of_float(float_of_bits(magnitude) + float_of_bits(unit)) - unit;
  if (magnitude > 0x7f800000u) return over == top ? (bits >> 31 ? 0 : sign) : nan | (bits >> 31 ? sign : 0);
  return (code > top ? over : code) | (bits >> 31 && (code || nan != sign) ? sign : 0);
}
#define SMALL_FLOAT(name, ...) \
  INLINE float from_##name(u8 x) { return from_small_float(x, __VA_ARGS__); } \
  INLINE u8 to_##name(float x) { return to_small_float(x, __VA_ARGS__); }
SMALL_FLOAT(float8_e4m3fn, 0x80, 3, 7, 0x7e, 0x7f, 0x7f)
SMALL_FLOAT(float8_e4m3fnuz, 0x80, 3, 8, 0x7f, 0x80, 0x80)
SMALL_FLOAT(float8_e5m2, 0x80, 2, 15, 0x7b, 0x7c, 0x7e)
SMALL_FLOAT(float8_e5m2fnuz, 0x80, 2, 16, 0x7f, 0x80, 0x80)
SMALL_FLOAT(float6_e2m3fn, 0x20, 3, 1, 0x1f, 0x1f, 0)
SMALL_FLOAT(float6_e3m2fn, 0x20, 2, 3, 0x1f, 0x1f, 0)
SMALL_FLOAT(float4_e2m1fn, 0x08, 1, 1, 0x07, 0x07, 0)

INLINE float from_float8_e8m0fnu(u8 x) { return float_of_bits((u32)x << 23 | (x == 0 || x == 255 ? 0x400000u : 0)); }
INLINE u8 to_float8_e8m0fnu(float x) {
  u32 bits = bits_of_float(x);
  return bits == 0 || bits >= 0x7f800000u ? 255 : bits < 0x600000u ? 0 : (bits + 0x400000u) >> 23;
}
"""
"""It follows the device's own, which defines INLINE, the bit casts, `exact_mul`, and the other 16-bit conversions."""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^"}
_RENAMED = {"round": "rint", "abs": "fabs", "rem": "fmod"}


def storage_type(dtype: DType) -> str:
    if dtype.is_complex:
        return dtype.name
    if dtype in (F32, F64):
        return "float" if dtype is F32 else "double"
    return f"{'i' if dtype.kind == 'int' and dtype.bits >= 8 else 'u'}{dtype.itemsize * 8}"


def value_type(dtype: DType) -> str:
    return "bool" if dtype is BOOL else storage_type(dtype.compute)


def decoded(dtype: DType, stored: str) -> str:
    """A stored element as a value."""
    if dtype is BOOL:
        return f"({stored} != 0)"
    return stored if dtype.compute is dtype else f"from_{dtype.name}({stored})"


def encoded(dtype: DType, value: str) -> str:
    return value if dtype.compute is dtype else f"to_{dtype.name}({value})"


def zero(dtype: DType) -> str:
    return f"to_{dtype.name}(0, 0)" if dtype.is_complex else "0"


def literal(number: float, dtype: DType) -> str:
    if not dtype.is_float:
        small = -(2**31) < number < 2**31
        return f"(({value_type(dtype)}){number if small else f'{int(number) % 2**64}ULL'})"
    if math.isfinite(number):
        return f"({number!r}{'' if dtype is F64 else 'f'})"
    bits = 0x7FC00000 if math.isnan(number) else 0x7F800000 if number > 0 else 0xFF800000
    return f"(({value_type(dtype)})float_of_bits({bits:#x}u))"


def cast(value: str, source: DType, target: DType) -> str:
    if target is BOOL:
        return f"{value} != 0"
    if source.is_float and target.is_integer and target.name not in ("int64", "uint64"):
        value = f"({'i64' if target.name == 'uint32' else 'i32'}){value}"  # Narrow integers wrap, as NumPy's do.
    value = f"({value_type(target)}){value}"
    return value if target.compute is target else decoded(target, encoded(target, value))


def bitcast(value: str, source: DType, target: DType) -> str:
    if source.is_float:
        return f"({value_type(target)})bits_of_{value_type(source)}({value})"
    return f"{value_type(target)}_of_bits({value})" if target.is_float else f"({value_type(target)}){value}"


def _on_floats(op: str, dtype: DType, args: Sequence[str]) -> str:
    a, suffix = args[0], "" if dtype is F64 else "f"
    if op in _INFIX or op == "div":
        return f"{a} {_INFIX.get(op, '/')} {args[1]}"
    if op == "neg":
        return f"-{a}"
    if op == "sigmoid":
        return f"1 / (1 + exp{suffix}(-{a}))"
    if op in ("max", "min"):
        return f"{a} {'>' if op == 'max' else '<'} {args[1]} || {a} != {a} ? {a} : {args[1]}"
    return f"{_RENAMED.get(op, op)}{suffix}({', '.join(args)})"


def _on_integers(op: str, dtype: DType, args: Sequence[str]) -> str:
    a, b, signed, bits = args[0], args[-1], dtype.kind == "int", dtype.compute.bits
    unsigned = "(u64)" if bits == 64 else "(u32)"  # Overflow wraps only in unsigned arithmetic.
    match op:
        case "add" | "sub" | "mul" | "exact_mul":
            return f"{unsigned}{a} {_INFIX.get(op, '*')} {unsigned}{b}"
        case "div":
            return f"{b} == 0 ? 0 : " + (f"{b} == -1 ? -{unsigned}{a} : " if signed else "") + f"{a} / {b}"
        case "rem":
            return f"{b} == 0{f' || {b} == -1' if signed else ''} ? 0 : {a} % {b}"
        case "pow":
            return f"int_pow({a}, {b})"
        case "neg":
            return f"-{unsigned}{a}"
        case "abs":
            return f"{a} < 0 ? -{unsigned}{a} : {a}" if signed else a
        case "not":
            return f"!{a}" if dtype is BOOL else f"~{a}"
        case "max" | "min":
            return f"{a} {'>' if op == 'max' else '<'} {b} ? {a} : {b}"
        case "shl":
            return f"(u64){b} < {bits} ? {unsigned}{a} << {b} : 0"
        case "shr":
            return f"(u64){b} < {bits} ? {a} >> {b} : {f'-({a} < 0)' if signed else 0}"
        case "floor" | "ceil" | "round":
            return a
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    return cast(f"({_on_floats(op, F64, [f'(double){a}'])})", F64, dtype)


def _on_complex(op: str, dtype: DType, args: Sequence[str]) -> str:
    """The parts, and the ways in which a scatter combines. As in NumPy, the real part orders first, and NaN wins."""
    if op in ("real", "imag"):
        return f"{args[0]}.{op}"
    (a, b), (c, d) = ((f"{z}.real", f"{z}.imag") for z in args)
    if op == "add":
        return f"to_{dtype.name}({a} + {c}, {b} + {d})"
    if op == "mul":
        return f"to_{dtype.name}({a} * {c} - {b} * {d}, {a} * {d} + {b} * {c})"
    beats = {"max": ">", "min": "<"}[op]
    stays = f"{a} != {a} || {b} != {b} || ({a} == {c} ? {b} {beats}= {d} : {a} {beats} {c} && {d} == {d})"
    return f"{stays} ? {args[0]} : {args[1]}"


def operation(op: str, dtype: DType, args: Sequence[str]) -> str:
    """`dtype` is that of the arguments, which are names or bracketed."""
    if op == "select":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op == "complex":
        return f"to_complex{2 * dtype.bits}({', '.join(args)})"
    if dtype.is_complex:
        return _on_complex(op, dtype, args)
    return (_on_floats if dtype.is_float else _on_integers)(op, dtype.compute, args)
