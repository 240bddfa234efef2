// Arithmetic on floats. The approximate instructions are as exact as the host's library.
#include <cmath>
#include <limits>

#include "../decoder.h"

namespace {

template <class T> T flushed(T x, T smallest) { return std::abs(x) < smallest ? std::copysign((T)0, x) : x; }
template <class T> T least(T a, T b) { return a != a ? b : b != b ? a : a < b || (a == b && std::signbit(a)) ? a : b; }
template <class T> T most(T a, T b) { return -least(-a, -b); }

// Calls `make` with the opcode's function of one, two or three values of type T.
template <class T, class Make> Action with_function(Decoder &d, Make make) {
  const string &name = d.name;
  if (name == "add") return make([](T a, T b) { return a + b; });
  if (name == "sub") return make([](T a, T b) { return a - b; });
  if (name == "mul") return make([](T a, T b) { return a * b; });
  if (name == "div") return make([](T a, T b) { return a / b; });
  if (name == "fma" || name == "mad") return make([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "min" || name == "max") {
    const bool spreads = d.has("NaN");
    const T sign = name == "min" ? 1 : -1;
    if (d.count() == 4) return make([=](T a, T b, T c) { return spreads && (a != a || b != b || c != c) ? NAN : sign * least(least(sign * a, sign * b), sign * c); });
    return make([=](T a, T b) { return spreads && (a != a || b != b) ? NAN : sign * least(sign * a, sign * b); });
  }
  if (name == "abs") return make([](T a) { return std::abs(a); });
  if (name == "neg") return make([](T a) { return -a; });
  if (name == "rcp") return make([](T a) { return 1 / a; });
  if (name == "sqrt") return make([](T a) { return std::sqrt(a); });
  if (name == "rsqrt") return make([](T a) { return 1 / std::sqrt(a); });
  T (*function)(T) = nullptr;
  if (name == "ex2") function = std::exp2;
  if (name == "lg2") function = std::log2;
  if (name == "sin") function = std::sin;
  if (name == "cos") function = std::cos;
  if (name == "tanh") function = std::tanh;
  return function ? make([=](T a) { return function(a); }) : Action();
}

template <class T> Action native(Decoder &d) {
  const T smallest = d.has("ftz") ? std::numeric_limits<T>::min() : 0;
  const bool saturates = d.has("sat");
  const Action action = with_function<T>(d, [&](auto f) {
    const auto whole = [=](auto... inputs) {
      const T result = flushed<T>(f(flushed(inputs, smallest)...), smallest);
      if constexpr (sizeof(T) == 4) return result != result ? bits_as<float>(0x7fffffff) : result;
      else return result;
    };
    if constexpr (std::is_invocable_v<decltype(f), T>) return lanewise<T, T>(d, whole);
    else if constexpr (std::is_invocable_v<decltype(f), T, T>) return lanewise<T, T, T>(d, whole);
    else return lanewise<T, T, T, T>(d, whole);
  });
  if (!action) return {};
  const Action rounded = with_rounding(d.rounding(), action);
  if (!saturates) return rounded;
  return [rounded, result = d.out(0, type_of<T>())](Warp &w, u32 mask) {
    rounded(w, mask);
    FOR_LANES(lane, mask) w.lanes<T>(result)[lane] = least<T>(most<T>(w.lanes<T>(result)[lane], 0), 1);
  };
}

// Half and bfloat16, alone or in pairs, are computed as doubles and rounded once.
Action narrow(Decoder &d) {
  const Type type = element_of(d.type());
  const int width = bits_of(d.type());
  const double smallest = !d.has("ftz") ? 0 : type == F16 ? 0x1p-14 : 0x1p-126;
  const bool saturates = d.has("sat"), rectifies = d.has("relu");
  const Rounding rounding = d.rounding();
  std::function<double(const double *)> function;
  with_function<double>(d, [&](auto f) {
    function = [f](const double *x) {
      if constexpr (std::is_invocable_v<decltype(f), double>) return f(x[0]);
      else if constexpr (std::is_invocable_v<decltype(f), double, double>) return f(x[0], x[1]);
      else return f(x[0], x[1], x[2]);
    };
    return Action();
  });
  if (!function || d.count() > 4 || d.types.size() > 1) return {};
  vector<Reg> inputs;
  for (size_t at = 1; at < d.count(); ++at) inputs.push_back(d.in(at, B32));
  return [=, result = d.out(0, B32)](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      u32 packed = 0;
      for (int shift = 0; shift < width; shift += 16) {
        double x[3];
        for (size_t at = 0; at < inputs.size(); ++at) x[at] = flushed(float_value(w.get(inputs[at], lane) >> shift, type), smallest);
        double y = flushed(function(x), smallest);
        if (saturates) y = least(most(y, 0.), 1.);
        packed |= float_bits(rectifies && y < 0 ? 0 : y, type, rounding) << shift;
      }
      w.set(result, lane, packed);
    }
  };
}

// Gives a function that says whether the comparison holds.
template <class T> auto comparison(Decoder &d) {
  // Which of less, equal, greater and unordered make it true.
  static constexpr u32 OUTCOMES[] = {2, 5, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
  const int test = d.which({"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  if (test < 0) d.unsupported();
  const T smallest = !d.has("ftz") ? 0 : element_of(d.types.back()) == F16 ? 0x1p-14 : 0x1p-126;
  return [outcomes = OUTCOMES[test], smallest](T a, T b) {
    a = flushed(a, smallest), b = flushed(b, smallest);
    return outcomes >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
  };
}

// `setp` of narrow types, and `set`.
Action any_comparison(Decoder &d) {
  const Type from = d.types.back(), type = element_of(from), to = d.name == "set" ? d.type() : PRED;
  const auto compare = comparison<double>(d);
  const Reg a = d.in(1, from), b = d.in(2, from);
  const vector<Reg> results = d.targets(d.operand(0), to);
  const u32 truth = is_float(to) ? float_bits(1, element_of(to)) : is_pair(from) ? 0xffff : ~0u;
  return [=](Warp &w, u32 mask) {
    FOR_LANES(lane, mask) {
      const u64 x = w.get(a, lane), y = w.get(b, lane);
      const bool low = compare(float_value(x, type), float_value(y, type));
      const bool high = is_pair(from) && compare(float_value(x >> 16, type), float_value(y >> 16, type));
      w.set(results[0], lane, to == PRED ? low : low * truth | high * truth << 16);
      if (results.size() > 1) w.set(results[1], lane, is_pair(from) ? high : !low);
    }
  };
}

template <class T> Action on_native(Decoder &d) {
  if (d.name == "setp" && d.operand(0).kind != Operand::Pair) return lanewise<u32, T, T>(d, comparison<T>(d));
  if (d.name == "copysign") return lanewise<T, T, T>(d, [](T sign, T size) { return std::copysign(size, sign); });
  if (d.name == "testp")
    return lanewise<u32, T>(d, [test = d.which({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})](T a) {
      const bool is_subnormal = std::fpclassify(a) == FP_SUBNORMAL;
      const bool answers[] = {std::isfinite(a), std::isinf(a), a == a, a != a, std::isfinite(a) && !is_subnormal, is_subnormal};
      return answers[test];
    });
  return d.name == "setp" ? any_comparison(d) : native<T>(d);
}

}  // namespace

Action decode_floats(Decoder &d) {
  if (d.types.empty() || !is_float(d.types.back())) return {};
  d.has("approx"), d.has("full");
  if (d.name == "set") return any_comparison(d);
  if (d.types.size() > 1) return {};
  if (d.type() == F32) return on_native<float>(d);
  if (d.type() == F64) return on_native<double>(d);
  return d.name == "setp" ? any_comparison(d) : narrow(d);
}
