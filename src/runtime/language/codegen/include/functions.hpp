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
AB_LIBRARY_1(library_log1p, log1p)
AB_LIBRARY_1(library_tanh, tanh)
AB_LIBRARY_1(np_exp2, exp2)
AB_LIBRARY_1(np_expm1, expm1)
AB_LIBRARY_1(np_log2, log2)
AB_LIBRARY_1(np_log10, log10)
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
template <class T> AB_INLINE T np_log1p(T x) { return library_log1p(x); }
template <class T> AB_INLINE T np_tanh(T x) { return library_tanh(x); }

// The `wide_` functions are `math`'s of values that come from float32. See analysis/precision.py.
#if AB_ON_DEVICE
AB_INLINE f64 wide_exp(f64 x) { return library_exp(x); }
AB_INLINE f64 wide_log(f64 x) { return library_log(x); }
AB_INLINE f64 wide_log1p(f64 x) { return library_log1p(x); }
AB_INLINE f64 wide_tanh(f64 x) { return library_tanh(x); }
#else
// A call into the library would keep a loop scalar. These have no branch and no table, so they
// vectorise, and give the same bits when they do not.

// ln 2 in two parts, of which the first can be multiplied by any exponent exactly.
template <class T> constexpr T LN2_HIGH = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <class T> constexpr T LN2_LOW = sizeof(T) == 4 ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;

template <class T> AB_INLINE T two_to_the(i32 n) {
  return bits_as<T>(sizeof(T) == 4 ? Bits<T>(u32(n + 127) << 23) : Bits<T>(u64(n + 1023) << 52));
}

constexpr f64 factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// 1/First! + r/(First + 1)! + ... up to the term with Last!.
template <int First, int Last, class T> AB_INLINE T exp_series(T r) {
  constexpr T coefficient = 1 / factorial(First);
  if constexpr (First == Last) return coefficient;
  else return multiply_add(r, exp_series<First + 1, Last>(r), coefficient);
}

// 2/First + 2z/(First + 2) + ... up to the term with Last.
template <int First, int Last, class T> AB_INLINE T log_series(T z) {
  if constexpr (First == Last) return T(2) / First;
  else return multiply_add(z, log_series<First + 2, Last>(z), T(2) / First);
}

// Writes e^x as 2^first * (1 + second).
template <class T> AB_INLINE Pair<i32, T> split_exp(T x) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr T ROUNDER = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;
  T shifted = multiply_add(x, T(0x1.71547652b82fep0), ROUNDER), n = shifted - ROUNDER;
  T r = multiply_add(n, -LN2_LOW<T>, multiply_add(n, -LN2_HIGH<T>, x));
  T series = exp_series<2, sizeof(T) == 4 ? 7 : 13>(r);
  return {i16(bits_as<Bits<T>>(shifted)), multiply_add(r * r, series, r)};
}

template <class T> AB_INLINE T inline_exp(T x, T low, T high) {
  Pair<i32, T> parts = split_exp(greater(lesser(x, high), low));
  i32 half = parts.first >> 1;  // two factors reach the subnormals and infinity
  return (1 + parts.second) * two_to_the<T>(half) * two_to_the<T>(parts.first - half);
}

template <class T> AB_INLINE T inline_tanh(T x, T saturated) {
  Pair<i32, T> parts = split_exp(2 * lesser(np_fabs(x), saturated));
  T scale = two_to_the<T>(parts.first), excess = multiply_add(scale, parts.second, scale - 1);
  return np_copysign(excess / (excess + 2), x);
}

template <class T> AB_INLINE T inline_log(T x) {
  constexpr int FRACTION = sizeof(T) == 4 ? 23 : 52;  // bits
  constexpr Bits<T> ONE = Bits<T>(1) << FRACTION;
  constexpr Bits<T> ROOT_HALF = sizeof(T) == 4 ? 0x3f3504f3 : 0x3fe6a09e667f3bcd;
  bool subnormal = x < bits_as<T>(ONE);
  Bits<T> bits = bits_as<Bits<T>>(x * (subnormal ? T(ONE) : T(1))) - ROOT_HALF;
  i32 top = bits >> (8 * sizeof(T) - 32);
  T n = T(top >> FRACTION % 32) - (subnormal ? T(FRACTION) : T(0));
  // log(1 + f) = 2 atanh(s), and 2s = f - fs keeps the leading term exact.
  T f = bits_as<T>(bits % ONE + ROOT_HALF) - 1, s = f / (2 + f), z = s * s;
  T series = log_series<3, sizeof(T) == 4 ? 9 : 21>(z);
  T rest = multiply_add(s, multiply_add(z, series, -f), n * LN2_LOW<T>) + f;
  T special = x == 0 ? lowest<T>() : x < 0 ? T(bits_as<f32>(0x7fc00000u)) : x;
  return (x > 0) & (x < highest<T>()) ? multiply_add(n, LN2_HIGH<T>, rest) : special;
}

template <class T> AB_INLINE T inline_log1p(T x) {
  T sum = 1 + x, kept = sum - 1;
  T corrected = inline_log(sum) + (x - kept) / sum;  // adds back what rounding the sum lost
  return kept == 0 ? x : x == -1 ? lowest<T>() : x == highest<T>() ? x : corrected;
}

AB_INLINE f32 np_exp(f32 x) { return inline_exp<f32>(x, -104, 89); }
AB_INLINE f32 np_log(f32 x) { return inline_log<f32>(x); }
AB_INLINE f32 np_log1p(f32 x) { return inline_log1p<f32>(x); }
AB_INLINE f32 np_tanh(f32 x) { return inline_tanh<f32>(x, 10); }
AB_INLINE f64 wide_exp(f64 x) { return inline_exp<f64>(x, -746, 710); }
AB_INLINE f64 wide_log(f64 x) { return inline_log<f64>(x); }
AB_INLINE f64 wide_log1p(f64 x) { return inline_log1p<f64>(x); }
AB_INLINE f64 wide_tanh(f64 x) { return inline_tanh<f64>(x, 20); }
#endif

}  // namespace anabranch
