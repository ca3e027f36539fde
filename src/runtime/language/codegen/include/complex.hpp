// Complex numbers. Only the programs that have one include this.
namespace anabranch {

// A pair, so that reductions fold and shuffle it as they do any state of two values.
template <class T> using Complex = Pair<T, T>;
using c64 = Complex<f32>;
using c128 = Complex<f64>;

template <class T, class From> AB_INLINE Complex<T> to_complex(From x) { return {T(x), T(0)}; }
template <class T, class From> AB_INLINE Complex<T> to_complex(Complex<From> z) {
  return {T(z.first), T(z.second)};
}

template <class T> AB_INLINE bool operator==(Complex<T> a, Complex<T> b) {
  return (a.first == b.first) & (a.second == b.second);
}
template <class T> AB_INLINE bool operator!=(Complex<T> a, Complex<T> b) { return !(a == b); }
template <class T> AB_INLINE bool is_nonzero(Complex<T> z) { return z != Complex<T>{}; }

template <class T> AB_INLINE bool np_isnan(Complex<T> z) { return z != z; }
template <class T> AB_INLINE bool np_isinf(Complex<T> z) {
  return np_isinf(z.first) | np_isinf(z.second);
}
template <class T> AB_INLINE bool np_isfinite(Complex<T> z) {
  return np_isfinite(z.first) & np_isfinite(z.second);
}

template <class T> AB_INLINE Complex<T> np_negative(Complex<T> z) { return {-z.first, -z.second}; }
template <class T> AB_INLINE Complex<T> np_conjugate(Complex<T> z) { return {z.first, -z.second}; }

template <class T> AB_INLINE Complex<T> np_add(Complex<T> a, Complex<T> b) {
  return {a.first + b.first, a.second + b.second};
}

template <class T> AB_INLINE Complex<T> np_subtract(Complex<T> a, Complex<T> b) {
  return {a.first - b.first, a.second - b.second};
}

template <class T> AB_INLINE Complex<T> np_multiply(Complex<T> a, Complex<T> b) {
  return {np_multiply(a.first, b.first) - np_multiply(a.second, b.second),
          np_multiply(a.first, b.second) + np_multiply(a.second, b.first)};
}

// Smith's division, which does not square the divisor: a / b is `first` over the real `second`.
template <class T> AB_INLINE Pair<Complex<T>, T> over_real(Complex<T> a, Complex<T> b) {
  if (!is_nonzero(b)) return {a, T(0)};
  if (np_fabs(b.first) >= np_fabs(b.second)) {
    const T ratio = b.second / b.first;
    return {{a.first + np_multiply(a.second, ratio), a.second - np_multiply(a.first, ratio)},
            b.first + b.second * ratio};
  }
  const T ratio = b.first / b.second;
  return {{np_multiply(a.first, ratio) + a.second, np_multiply(a.second, ratio) - a.first},
          b.first * ratio + b.second};
}

template <class T> AB_INLINE Complex<T> np_divide(Complex<T> a, Complex<T> b) {
  const auto parts = over_real(a, b);
  const T scale = 1 / parts.second;
  return {parts.first.first * scale, parts.first.second * scale};
}

AB_INLINE c128 python_divide(c128 a, c128 b) {
  const auto parts = over_real(a, b);
  return {parts.first.first / parts.second, parts.first.second / parts.second};
}

template <class T> AB_INLINE T np_magnitude(Complex<T> z) { return np_hypot(z.first, z.second); }

template <class T> AB_INLINE Complex<T> np_exp(Complex<T> z) {
  if (z.second == 0) return {np_exp(z.first), z.second};
  if (z.first == lowest<T>()) return {};
  // In two factors, a size just beyond the type's range can still have parts within it.
  const bool huge = z.first > T(sizeof(T) == 4 ? 88 : 709);
  const T size = np_exp(huge ? z.first / 2 : z.first), again = huge ? size : T(1);
  return {size * np_cos(z.second) * again, size * np_sin(z.second) * again};
}

template <class T> AB_INLINE Complex<T> np_log(Complex<T> z) {
  const T x = np_fabs(z.first), y = np_fabs(z.second), most = greater(x, y), least = lesser(x, y);
  const T size = most > T(0.5) && most < 2 ? np_log1p((most - 1) * (most + 1) + least * least) / 2
                 : most >= 2 ? np_log(np_hypot(x / 2, y / 2)) + T(0.6931471805599453)
                             : np_log(np_hypot(x, y));
  return {size, np_arctan2(z.second, z.first)};
}

template <class T> AB_INLINE Complex<T> np_sqrt(Complex<T> z) {
  if (np_isinf(z.second)) return {highest<T>(), z.second};
  if (!is_nonzero(z)) return {T(0), z.second};
  // Scaled by an even power of two, so that the sum neither overflows nor loses digits.
  const T root = np_fabs(z.first) + np_fabs(z.second) < 1 ? T(0x1p30) : T(0.5);
  const T x = np_fabs(z.first) * root * root, y = np_fabs(z.second) * root * root;
  const T larger = np_sqrt((x + np_hypot(x, y)) / 2) / root;
  const T smaller = np_fabs(z.second) / (2 * larger);
  if (z.first >= 0) return {larger, np_copysign(smaller, z.second)};
  return {smaller, np_copysign(larger, z.second)};
}

// As in Python and NumPy, a small whole power is a product.
template <class T> AB_INLINE Complex<T> np_power(Complex<T> base, Complex<T> exponent) {
  const T n = exponent.first;
  if (exponent.second != 0 || n != np_trunc(n) || np_fabs(n) > 100) {
    if (!is_nonzero(base) && n > 0) return {};
    return np_exp(np_multiply(exponent, np_log(base)));
  }
  Complex<T> result = {1, 0};
  for (u32 rest = u32(np_fabs(n)); rest; rest >>= 1, base = np_multiply(base, base))
    if (rest & 1) result = np_multiply(result, base);
  return n < 0 ? np_divide(Complex<T>{1, 0}, result) : result;
}

// One part at a time. The sum comes out right, but the old value may not be one that it ever had.
template <bool Local, class T> AB_INLINE Complex<T> atomic_add(Complex<T>* place, Complex<T> z) {
  return {atomic_add<Local>(&place->first, z.first), atomic_add<Local>(&place->second, z.second)};
}

}  // namespace anabranch
