// What all of the emulator shares: numbers, failures and the machine's settings.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using std::string;
using std::vector;

// The driver's own numbers.
enum Status {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100,
  INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, INVALID_PTX = 218,
  UNSUPPORTED_PTX_VERSION = 222, FILE_NOT_FOUND = 301, INVALID_HANDLE = 400, ILLEGAL_STATE = 401, NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700, LAUNCH_TIMEOUT = 702, CONTEXT_IS_DESTROYED = 709, ILLEGAL_INSTRUCTION = 715,
  MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719, COOPERATIVE_LAUNCH_TOO_LARGE = 720, NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905,
  CAPTURE_IMPLICIT = 906, CAPTURED_EVENT = 907, GRAPH_UPDATE_FAILURE = 910, INVALID_CLUSTER_SIZE = 912,
};

struct Failure {
  Status status;
  string message;
};

[[gnu::format(printf, 1, 2)]] string format(const char *pattern, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void fail(Status status, const char *pattern, ...);

// A field of machine.py's Machine, from the variable EMULATED_<NAME>.
const char *setting_text(const char *name);
i64 setting(const char *name);

template <class To, class From> inline To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
inline u64 round_up(u64 x, u64 step) { return (x + step - 1) / step * step; }

// Bytes that nothing has written hold this, which is NaN in every float type.
constexpr u8 POISON = 0xff;
