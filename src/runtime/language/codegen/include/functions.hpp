// Functions of floats that come from the platform's library.
#define AB_CALL_1(T, name, c_name)              \
  AB_LIBM(T c_name(T))                          \
  namespace anabranch {                         \
  AB_INLINE T name(T x) { return ::c_name(x); } \
  }
#define AB_CALL_2(T, name, c_name)                      \
  AB_LIBM(T c_name(T, T))                               \
  namespace anabranch {                                 \
  AB_INLINE T name(T x, T y) { return ::c_name(x, y); } \
  }
#define AB_LIBRARY(arity, name, c_name) \
  AB_CALL_##arity(float, name, c_name##f) AB_CALL_##arity(double, name, c_name)

// For float32, the host has its own form of each VECTORISED function, in functions_host.hpp.
#if AB_ON_DEVICE
#define AB_VECTORISED AB_LIBRARY
#else
#define AB_VECTORISED(arity, name, c_name) AB_CALL_##arity(double, name, c_name)
#endif

AB_VECTORISED(1, np_exp, exp)
AB_VECTORISED(1, np_exp2, exp2)
AB_VECTORISED(1, np_expm1, expm1)
AB_VECTORISED(1, np_log, log)
AB_VECTORISED(1, np_log2, log2)
AB_VECTORISED(1, np_log10, log10)
AB_VECTORISED(1, np_log1p, log1p)
AB_VECTORISED(1, np_cbrt, cbrt)
AB_VECTORISED(1, np_sin, sin)
AB_VECTORISED(1, np_cos, cos)
AB_VECTORISED(1, np_tan, tan)
AB_VECTORISED(1, np_arcsin, asin)
AB_VECTORISED(1, np_arccos, acos)
AB_VECTORISED(1, np_arctan, atan)
AB_VECTORISED(1, np_sinh, sinh)
AB_VECTORISED(1, np_cosh, cosh)
AB_VECTORISED(1, np_tanh, tanh)
AB_VECTORISED(1, np_arcsinh, asinh)
AB_VECTORISED(1, np_arccosh, acosh)
AB_VECTORISED(1, np_arctanh, atanh)
AB_VECTORISED(2, np_arctan2, atan2)
AB_VECTORISED(2, np_power, pow)
AB_LIBRARY(1, math_erf, erf)
AB_LIBRARY(1, math_erfc, erfc)
AB_LIBRARY(1, math_gamma, tgamma)
AB_LIBRARY(1, math_lgamma, lgamma)
AB_LIBRARY(2, np_hypot, hypot)
AB_LIBRARY(2, np_fmod, fmod)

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

// The `wide_` functions are `math`'s of values that come from float32. See analysis/precision.py.
#if AB_ON_DEVICE
AB_INLINE f64 wide_exp(f64 x) { return np_exp(x); }
AB_INLINE f64 wide_log(f64 x) { return np_log(x); }
AB_INLINE f64 wide_log1p(f64 x) { return np_log1p(x); }
AB_INLINE f64 wide_tanh(f64 x) { return np_tanh(x); }
#endif

}  // namespace anabranch
