// Functions of floats that come from the platform's library, or that stand in for it.
#define AB_LIBRARY_1(name, c_name)                     \
  AB_LIBM(float c_name##f(float))                      \
  AB_LIBM(double c_name(double))                       \
  namespace anabranch {                                \
  AB_INLINE f32 name(f32 x) { return ::c_name##f(x); } \
  AB_INLINE f64 name(f64 x) { return ::c_name(x); }    \
  }
#define AB_LIBRARY_2(name, c_name)                               \
  AB_LIBM(float c_name##f(float, float))                         \
  AB_LIBM(double c_name(double, double))                         \
  namespace anabranch {                                          \
  AB_INLINE f32 name(f32 x, f32 y) { return ::c_name##f(x, y); } \
  AB_INLINE f64 name(f64 x, f64 y) { return ::c_name(x, y); }    \
  }

AB_LIBRARY_1(library_exp, exp)
AB_LIBRARY_1(library_log, log)
AB_LIBRARY_1(library_tanh, tanh)
AB_LIBRARY_1(np_exp2, exp2)
AB_LIBRARY_1(np_expm1, expm1)
AB_LIBRARY_1(np_log2, log2)
AB_LIBRARY_1(np_log10, log10)
AB_LIBRARY_1(np_log1p, log1p)
AB_LIBRARY_1(np_cbrt, cbrt)
AB_LIBRARY_1(np_sin, sin)
AB_LIBRARY_1(np_cos, cos)
AB_LIBRARY_1(np_tan, tan)
AB_LIBRARY_1(np_arcsin, asin)
AB_LIBRARY_1(np_arccos, acos)
AB_LIBRARY_1(np_arctan, atan)
AB_LIBRARY_1(np_sinh, sinh)
AB_LIBRARY_1(np_cosh, cosh)
AB_LIBRARY_1(np_arcsinh, asinh)
AB_LIBRARY_1(np_arccosh, acosh)
AB_LIBRARY_1(np_arctanh, atanh)
AB_LIBRARY_1(math_erf, erf)
AB_LIBRARY_1(math_erfc, erfc)
AB_LIBRARY_1(math_gamma, tgamma)
AB_LIBRARY_1(math_lgamma, lgamma)
AB_LIBRARY_2(np_arctan2, atan2)
AB_LIBRARY_2(np_hypot, hypot)
AB_LIBRARY_2(np_power, pow)
AB_LIBRARY_2(np_fmod, fmod)

namespace anabranch {

// The quotient is worked out from the exact remainder, as Python does: floor(a / b) can be one off.
template <class T> AB_INLINE Pair<T, T> float_divmod(T a, T b) {
  T rest = np_fmod(a, b);
  if (b == 0) return {a / b, rest};
  T quotient = (a - rest) / b;
  if (rest == 0) {
    rest = np_copysign(T(0), b);
  } else if ((b < 0) != (rest < 0)) {
    rest += b;
    quotient -= 1;
  }
  if (quotient == 0) return {np_copysign(T(0), a / b), rest};
  T whole = np_floor(quotient);
  return {quotient - whole > T(0.5) ? whole + 1 : whole, rest};
}

AB_INLINE f32 np_floor_divide(f32 a, f32 b) { return float_divmod(a, b).first; }
AB_INLINE f64 np_floor_divide(f64 a, f64 b) { return float_divmod(a, b).first; }
AB_INLINE f32 np_remainder(f32 a, f32 b) { return float_divmod(a, b).second; }
AB_INLINE f64 np_remainder(f64 a, f64 b) { return float_divmod(a, b).second; }

template <class T> AB_INLINE T np_exp(T x) { return library_exp(x); }
template <class T> AB_INLINE T np_log(T x) { return library_log(x); }
template <class T> AB_INLINE T np_tanh(T x) { return library_tanh(x); }

#if !AB_ON_DEVICE
// A call into the library would keep a loop scalar. These have no branch and no table, so they
// vectorise, and give the same bits when they do not.

constexpr f32 LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;

AB_INLINE f32 two_to_the(i32 n) { return bits_as<f32>(u32(n + 127) << 23); }

// Writes e^x as 2^first * (1 + second).
AB_INLINE Pair<i32, f32> split_exp(f32 x) {
  constexpr f32 ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  f32 shifted = multiply_add(x, 0x1.715476p0f, ROUNDER), n = shifted - ROUNDER;
  f32 r = multiply_add(n, -LN2_LOW, multiply_add(n, -LN2_HIGH, x));
  f32 series = multiply_add(r, 1.f / 5040, 1.f / 720);
  series = multiply_add(r, series, 1.f / 120);
  series = multiply_add(r, series, 1.f / 24);
  series = multiply_add(r, series, 1.f / 6);
  series = multiply_add(r, series, 0.5f);
  return {i16(bits_as<u32>(shifted)), multiply_add(r * r, series, r)};
}

AB_INLINE f32 np_exp(f32 x) {
  Pair<i32, f32> parts = split_exp(greater(lesser(x, 89.f), -104.f));
  i32 half = parts.first >> 1;  // two factors reach the subnormals and infinity
  return (1 + parts.second) * two_to_the(half) * two_to_the(parts.first - half);
}

AB_INLINE f32 np_tanh(f32 x) {
  Pair<i32, f32> parts = split_exp(2 * lesser(np_fabs(x), 10.f));
  f32 scale = two_to_the(parts.first), excess = multiply_add(scale, parts.second, scale - 1);
  return np_copysign(excess / (excess + 2), x);
}

AB_INLINE f32 np_log(f32 x) {
  constexpr u32 ROOT_HALF = 0x3f3504f3;
  bool tiny = x < 0x1p-126f;
  u32 bits = bits_as<u32>(x * (tiny ? 0x1p23f : 1.f)) - ROOT_HALF;
  f32 n = f32(i32(bits) >> 23) - (tiny ? 23.f : 0.f);
  // log(1 + f) = 2 atanh(s), and 2s = f - fs keeps the leading term exact.
  f32 f = bits_as<f32>((bits & 0x7fffff) + ROOT_HALF) - 1, s = f / (2 + f), z = s * s;
  f32 series = multiply_add(z, multiply_add(z, multiply_add(z, 2.f / 9, 2.f / 7), 0.4f), 2.f / 3);
  f32 rest = multiply_add(s, multiply_add(z, series, -f), n * LN2_LOW) + f;
  f32 special = x == 0 ? lowest<f32>() : x < 0 ? bits_as<f32>(0x7fc00000u) : x;
  return (x > 0) & (x < highest<f32>()) ? multiply_add(n, LN2_HIGH, rest) : special;
}
#endif

}  // namespace anabranch
