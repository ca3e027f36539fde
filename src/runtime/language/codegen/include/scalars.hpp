// Scalars as NumPy has them. No operation here traps or is undefined, whatever its operands.
namespace anabranch {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
// Storage types. In registers a b8 is a bool, and an f16 or a bf16 is a float that is rounded
// after each operation.
enum class b8 : u8 {};
enum class f16 : u16 {};
enum class bf16 : u16 {};

template <class A, class B> struct Pair {
  A first;
  B second;
};

template <bool First, class A, class B> struct Either {
  using Type = A;
};
template <class A, class B> struct Either<false, A, B> {
  using Type = B;
};
template <class T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <class T> constexpr bool is_signed = T(-1) < T(0);
// Unsigned and at least as wide as int, so that arithmetic in it wraps.
template <class T> using Wrapping = typename Either<(sizeof(T) > 4), u64, u32>::Type;

template <class To, class From> AB_INLINE To bits_as(From value) {
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

// The unsigned integer of the same size as T.
template <class T>
using Bits = typename Either<sizeof(T) == 1, u8,
                             typename Either<sizeof(T) == 2, u16, Wrapping<T>>::Type>::Type;

template <class T> AB_INLINE bool same_bits(T a, T b) {
  return bits_as<Bits<T>>(a) == bits_as<Bits<T>>(b);
}

template <class T> AB_INLINE T highest() {
  if constexpr (is_float<T>) return T(bits_as<f32>(0x7f800000u));
  else return T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> AB_INLINE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return T(~highest<T>());
}

template <class T> AB_INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> AB_INLINE T greater(T a, T b) { return b > a ? b : a; }

#define AB_EXACT_UNARY(name, c_name)                           \
  AB_INLINE f32 name(f32 x) { return AB_EXACT(c_name##f)(x); } \
  AB_INLINE f64 name(f64 x) { return AB_EXACT(c_name)(x); }
AB_EXACT_UNARY(np_sqrt, sqrt)
AB_EXACT_UNARY(np_fabs, fabs)
AB_EXACT_UNARY(np_floor, floor)
AB_EXACT_UNARY(np_ceil, ceil)
AB_EXACT_UNARY(np_trunc, trunc)
AB_EXACT_UNARY(np_rint, rint)
AB_INLINE f32 np_copysign(f32 x, f32 y) { return AB_EXACT(copysignf)(x, y); }
AB_INLINE f64 np_copysign(f64 x, f64 y) { return AB_EXACT(copysign)(x, y); }

#ifdef AB_HAS_FMA
AB_INLINE f32 multiply_add(f32 a, f32 b, f32 c) { return AB_EXACT(fmaf)(a, b, c); }
AB_INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return AB_EXACT(fma)(a, b, c); }
#else
template <class T> AB_INLINE T multiply_add(T a, T b, T c) { return a * b + c; }
#endif

// Conversions

#ifndef AB_HAS_HALF
AB_INLINE f32 from_half_bits(u16 bits) {
  u32 shifted = u32(bits & 0x7fff) << 13;
  u32 normal = shifted + ((shifted >= 31u << 23 ? 224u : 112u) << 23);
  u32 tiny = bits_as<u32>(bits_as<f32>(shifted + (113u << 23)) - 0x1p-14f);
  return bits_as<f32>((shifted < 1u << 23 ? tiny : normal) | u32(bits & 0x8000) << 16);
}

AB_INLINE u16 to_half_bits(f32 value) {
  u32 size = bits_as<u32>(value) & 0x7fffffff;
  u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding a half leaves exactly the bits of a subnormal, rounded by the hardware.
  u32 tiny = bits_as<u32>(bits_as<f32>(size) + 0.5f) - bits_as<u32>(0.5f);
  u32 huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  u32 result = size >= 143u << 23 ? huge : size < 113u << 23 ? tiny : normal;
  return u16(result | (bits_as<u32>(value) >> 16 & 0x8000));
}
#endif

AB_INLINE f32 round_to_half(f32 value) { return from_half_bits(to_half_bits(value)); }

// The step to float rounds to odd. Rounding to nearest twice would be wrong near a tie.
AB_INLINE f32 round_to_half(f64 value) {
  f32 near = f32(value);
  u32 bits = bits_as<u32>(near) - (np_fabs(f64(near)) > np_fabs(value));
  return round_to_half(bits_as<f32>(bits | (f64(near) != value)));
}

AB_INLINE f32 round_to_bfloat(f32 value) {
  const u32 bits = bits_as<u32>(value), nearest = bits + 0x7fff + (bits >> 16 & 1);
  return bits_as<f32>((value != value ? bits | 0x400000 : nearest) & 0xffff0000);
}

// The signed type through which a float is converted to `To`.
template <class To>
using Through = typename Either<(sizeof(To) + !is_signed<To> > 4), i64, i32>::Type;

// Truncates a value that has been checked to fit. NaN gives 0.
template <class To, class From> AB_INLINE To truncated(From value) {
  const From low = From(lowest<Through<To>>());
  return To(Through<To>(np_fabs(value) < -low ? value : value <= low ? low : From(0)));
}

// What `truncated` gives, as a float. Adding 0 turns -0 into 0.
template <class T> AB_INLINE T whole_part(T value) {
  return np_trunc(value == value ? value : T(0)) + 0;
}

// Truncates, saturating in 32 or 64 bits and wrapping from there. NaN gives 0.
template <class To, class From> AB_INLINE To to_integer(From value) {
  using Wide = Through<To>;
  From limit = -From(lowest<Wide>());
  if constexpr (sizeof(To) == 8 && !is_signed<To>) {
    if (value >= limit) return value < 2 * limit ? To(value) : highest<To>();
  }
  Wide inside = Wide(np_fabs(value) < limit ? value : From(0));
  return To(value >= limit ? highest<Wide>() : value <= -limit ? lowest<Wide>() : inside);
}

template <class T> AB_INLINE T decode(T stored) { return stored; }
AB_INLINE bool decode(b8 stored) { return u8(stored) != 0; }
AB_INLINE f32 decode(f16 stored) { return from_half_bits(u16(stored)); }
AB_INLINE f32 decode(bf16 stored) { return bits_as<f32>(u32(stored) << 16); }

template <class T> AB_INLINE void put(T* place, T value) { *place = value; }
AB_INLINE void put(b8* place, bool value) { *place = b8(value); }
AB_INLINE void put(f16* place, f32 value) { *place = f16(to_half_bits(value)); }
AB_INLINE void put(bf16* place, f32 value) { *place = bf16(bits_as<u32>(value) >> 16); }

// Operators, under the names of NumPy's functions

#define AB_WRAPPING(name, symbol)                        \
  template <class T> AB_INLINE T name(T a, T b) {        \
    if constexpr (is_float<T>) return a symbol b;        \
    else return T(Wrapping<T>(a) symbol Wrapping<T>(b)); \
  }
AB_WRAPPING(np_add, +)
AB_WRAPPING(np_subtract, -)
AB_WRAPPING(np_multiply, *)

template <class T> AB_INLINE T np_negative(T a) {
  if constexpr (is_float<T>) return -a;
  else return np_subtract(T(0), a);
}

template <class T> AB_INLINE T np_absolute(T a) {
  if constexpr (is_float<T>) return np_fabs(a);
  else return a < T(0) ? np_negative(a) : a;
}

template <class T> AB_INLINE T np_square(T a) { return np_multiply(a, a); }
template <class T> AB_INLINE T np_sign(T a) { return a != a ? a : T((a > T(0)) - (a < T(0))); }
template <class T> AB_INLINE T np_invert(T a) { return T(~a); }
AB_INLINE bool np_invert(bool a) { return !a; }
template <class T> AB_INLINE T np_bitwise_and(T a, T b) { return T(a & b); }
template <class T> AB_INLINE T np_bitwise_or(T a, T b) { return T(a | b); }
template <class T> AB_INLINE T np_bitwise_xor(T a, T b) { return T(a ^ b); }

template <class T> AB_INLINE T np_left_shift(T a, T count) {
  return Wrapping<T>(count) < 8 * sizeof(T) ? T(Wrapping<T>(a) << count) : T(0);
}

template <class T> AB_INLINE T np_right_shift(T a, T count) {
  return Wrapping<T>(count) < 8 * sizeof(T) ? T(a >> count) : T(a < T(0) ? -1 : 0);
}

template <class T> AB_INLINE T np_fmod(T a, T b) {
  return b == T(0) || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> AB_INLINE T np_remainder(T a, T b) {
  T rest = np_fmod(a, b);
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> AB_INLINE T np_floor_divide(T a, T b) {
  if (b == T(0)) return T(0);
  if (is_signed<T> && b == T(-1)) return np_negative(a);
  return T(a / b - (a % b != T(0) && (a < T(0)) != (b < T(0))));
}

template <class T> AB_INLINE T np_power(T base, T exponent) {
  if (exponent < T(0) && base != T(1) && base != T(-1)) return T(0);
  T result = 1;
  for (Wrapping<T> rest = exponent; rest; rest >>= 1, base = np_multiply(base, base))
    if (rest & 1) result = np_multiply(result, base);
  return result;
}

// `a` if it `wins` or is NaN. The host's form is longer because GCC cannot vectorise nested uses of
// the short one.
template <class T> AB_INLINE T first_if(T a, T b, bool wins) {
  if (AB_ON_DEVICE) return wins | (a != a) ? a : b;
  T winner = wins ? a : b;
  return a != a ? a : winner;
}

template <class T> AB_INLINE T np_minimum(T a, T b) { return first_if(a, b, a < b); }
template <class T> AB_INLINE T np_maximum(T a, T b) { return first_if(a, b, a > b); }
template <class T> AB_INLINE T np_fmin(T a, T b) { return (a < b) | (b != b) ? a : b; }
template <class T> AB_INLINE T np_fmax(T a, T b) { return (a > b) | (b != b) ? a : b; }
template <class T> AB_INLINE bool np_isnan(T a) { return a != a; }
template <class T> AB_INLINE bool np_isinf(T a) {
  return is_float<T> && np_absolute(a) == highest<T>();
}
template <class T> AB_INLINE bool np_isfinite(T a) {
  return !is_float<T> || np_absolute(a) < highest<T>();
}
template <class T> AB_INLINE bool np_signbit(T a) { return np_copysign(T(1), a) < T(0); }

// The sign of a - b, for two types that have no common one.
AB_INLINE i64 order(i64 a, u64 b) { return a < 0 || u64(a) < b ? -1 : u64(a) > b; }
AB_INLINE i64 order(u64 a, i64 b) { return -order(b, a); }

// Python's range, for any step and without overflow at either end.
AB_INLINE bool before(i64 at, i64 stop, i64 step) {
  return step > 0 ? at < stop : step && at > stop;
}

AB_INLINE i64 advance(i64 at, i64 stop, i64 step) {
  if (!AB_ON_DEVICE && step == 1) return at + 1;  // gives the compiler a trip count
  u64 left = step > 0 ? u64(stop) - u64(at) : u64(at) - u64(stop);
  return left > u64(np_absolute(step)) ? at + step : stop;
}

}  // namespace anabranch
