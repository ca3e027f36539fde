// The host's own functions of floats. A call into the library would keep a loop scalar. These have no
// branch and no table, so they vectorise, and give the same bits when they do not.
namespace anabranch {

// One choice and not two: GCC would nest those, and then not vectorise a loop in which x is a scalar.
template <class T> AB_INLINE T clamp_size(T x, T limit) {
  return np_fabs(x) > limit ? np_copysign(limit, x) : x;
}

constexpr u32 NOT_A_NUMBER = 0x7fc00000;
constexpr f64 PI = 0x1.921fb54442d18p1, LN2 = 0x1.62e42fefa39efp-1, LN10 = 0x1.26bb1bbb55516p1;

// ln 2 in two parts, of which the first can be multiplied by any exponent exactly.
template <class T> constexpr T LN2_HIGH = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <class T> constexpr T LN2_LOW = sizeof(T) == 4 ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;

// Adding this leaves the nearest integer in the low bits.
template <class T> constexpr T ROUNDER = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;

template <class T> AB_INLINE T two_to_the(i32 n) {
  return bits_as<T>(sizeof(T) == 4 ? Bits<T>(u32(n + 127) << 23) : Bits<T>(u64(n + 1023) << 52));
}

constexpr f64 factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// 1/First! + r/(First + Step)! + ... up to the term with Last!.
template <int First, int Last, int Step = 1, class T> AB_INLINE T exp_series(T r) {
  constexpr T coefficient = 1 / factorial(First);
  if constexpr (First == Last) return coefficient;
  else return multiply_add(r, exp_series<First + Step, Last, Step>(r), coefficient);
}

// 2/First + 2z/(First + 2) + ... up to the term with Last.
template <int First, int Last, class T> AB_INLINE T log_series(T z) {
  if constexpr (First == Last) return T(2) / First;
  else return multiply_add(z, log_series<First + 2, Last>(z), T(2) / First);
}

// Writes e^x as 2^first * (1 + second). A `Rough` float64 has about 32 good bits.
template <bool Rough = false, class T> AB_INLINE Pair<i32, T> split_exp(T x) {
  T shifted = multiply_add(x, T(1 / LN2), ROUNDER<T>), n = shifted - ROUNDER<T>;
  T r = multiply_add(n, -LN2_LOW<T>, multiply_add(n, -LN2_HIGH<T>, x));
  T series = exp_series<2, sizeof(T) == 4 ? 7 : Rough ? 8 : 13>(r);
  return {i16(bits_as<Bits<T>>(shifted)), multiply_add(r * r, series, r)};
}

template <class T> AB_INLINE T inline_exp(T x, T limit) {
  Pair<i32, T> parts = split_exp(clamp_size(x, limit));
  i32 half = parts.first >> 1;  // two factors reach the subnormals and infinity
  return (1 + parts.second) * two_to_the<T>(half) * two_to_the<T>(parts.first - half);
}

// For an x whose exponential is a normal number.
template <bool Rough = false, class T> AB_INLINE T inline_expm1(T x) {
  Pair<i32, T> parts = split_exp<Rough>(x);
  T scale = two_to_the<T>(parts.first);
  return multiply_add(scale, parts.second, scale - 1);
}

template <class T> AB_INLINE T inline_tanh(T x, T saturated) {
  T excess = inline_expm1(2 * lesser(np_fabs(x), saturated));
  return np_copysign(excess / (excess + 2), x);
}

// Writes x as 2^first * (1 + second). If its logarithm is not finite, `first` is that logarithm.
template <class T> AB_INLINE Pair<T, T> split_log(T x) {
  constexpr int FRACTION = sizeof(T) == 4 ? 23 : 52;  // bits
  constexpr Bits<T> ONE = Bits<T>(1) << FRACTION;
  constexpr Bits<T> ROOT_HALF = sizeof(T) == 4 ? 0x3f3504f3 : 0x3fe6a09e667f3bcd;
  bool subnormal = x < bits_as<T>(ONE);
  Bits<T> bits = bits_as<Bits<T>>(x * (subnormal ? T(ONE) : T(1))) - ROOT_HALF;
  i32 top = bits >> (8 * sizeof(T) - 32);
  T n = T(top >> FRACTION % 32) - (subnormal ? T(FRACTION) : T(0));
  // These are added, and not nested, for the reason given at `clamp_size`.
  n += (x < highest<T>() ? 0 : x) + (x == 0 ? lowest<T>() : 0);
  n += x < 0 ? T(bits_as<f32>(NOT_A_NUMBER)) : 0;
  return {n, bits_as<T>(bits % ONE + ROOT_HALF) - 1};
}

// log(1 + f) + small, for an f from `split_log`. It is 2 atanh(s), and 2s = f - fs keeps the leading
// term exact.
template <bool Rough = false, class T> AB_INLINE T log_near_one(T f, T small = 0) {
  T s = f / (2 + f), z = s * s, series = log_series<3, sizeof(T) == 4 ? 9 : Rough ? 11 : 21>(z);
  return multiply_add(s, multiply_add(z, series, -f), small) + f;
}

template <class T> AB_INLINE T inline_log(T x) {
  Pair<T, T> parts = split_log(x);
  return multiply_add(parts.first, LN2_HIGH<T>, log_near_one(parts.second, parts.first * LN2_LOW<T>));
}

template <class T> AB_INLINE T inline_log1p(T x) {
  T sum = 1 + x, lost = (x - (sum - 1)) / sum;  // by rounding the sum
  return np_copysign(inline_log(sum) + (lost == lost ? lost : 0), x);
}

AB_INLINE f32 np_exp(f32 x) { return inline_exp<f32>(x, 104); }
AB_INLINE f32 np_log(f32 x) { return inline_log<f32>(x); }
AB_INLINE f32 np_log1p(f32 x) { return inline_log1p<f32>(x); }
AB_INLINE f32 np_tanh(f32 x) { return inline_tanh<f32>(x, 10); }
AB_INLINE f64 wide_exp(f64 x) { return inline_exp<f64>(x, 746); }
AB_INLINE f64 wide_log(f64 x) { return inline_log<f64>(x); }
AB_INLINE f64 wide_log1p(f64 x) { return inline_log1p<f64>(x); }
AB_INLINE f64 wide_tanh(f64 x) { return inline_tanh<f64>(x, 20); }

AB_INLINE f32 np_log2(f32 x) {
  Pair<f32, f32> parts = split_log(x);
  return multiply_add(log_near_one(parts.second), f32(1 / LN2), parts.first);
}

// The rest are for float32, and work in float64. Its spare digits and range let the textbook formulas
// stand, and a result that float32 can hold exactly comes out exact.

constexpr f64 BEYOND_FLOAT32 = 128;  // as a power of e, either way
constexpr f32 TINY = 0x1p-13;        // below it, x^3 is lost beside x

template <class T> AB_INLINE f64 rough_log(T x) {
  Pair<T, T> parts = split_log(x);
  return log_near_one<true, f64>(parts.second, parts.first * LN2);
}

AB_INLINE f64 rough_exp(f64 x) {
  Pair<i32, f64> parts = split_exp<true>(clamp_size(x, BEYOND_FLOAT32));
  return (1 + parts.second) * two_to_the<f64>(parts.first);
}

AB_INLINE f64 rough_expm1(f64 x) { return inline_expm1<true>(clamp_size(x, BEYOND_FLOAT32)); }

AB_INLINE f32 np_exp2(f32 x) { return rough_exp(x * LN2); }
AB_INLINE f32 np_expm1(f32 x) { return np_copysign(f32(rough_expm1(x)), x); }
AB_INLINE f32 np_log10(f32 x) { return rough_log(x) * (1 / LN10); }

AB_INLINE f32 np_cbrt(f32 x) {
  return np_copysign(f32(rough_exp(rough_log(np_fabs(x)) * (1.0 / 3))), x);
}

// The special cases are masks of bits. GCC would turn so many choices into branches, and not vectorise.
AB_INLINE f32 np_power(f32 x, f32 y) {
  auto mask = [](bool holds) AB_LAMBDA { return -u32(holds); };
  const u32 whole = mask(np_rint(y) == y), odd = whole & mask(np_rint(y / 2) != y / 2);
  const u32 one = mask(y == 0) | mask(x == 1) | (mask(x == -1) & whole);
  const u32 not_real = mask(x < 0) & mask(x > lowest<f32>()) & ~whole;
  const u32 general = bits_as<u32>(f32(rough_exp(y * rough_log(np_fabs(x)))));
  const u32 size = (general & ~one) | (bits_as<u32>(1.0f) & one);
  return bits_as<f32>(size | (bits_as<u32>(x) & odd & 1u << 31) | (not_real & NOT_A_NUMBER));
}

AB_INLINE f32 np_sinh(f32 x) {
  const f64 excess = rough_expm1(np_fabs(x));
  return np_copysign(f32((excess + excess / (excess + 1)) / 2), x);
}

AB_INLINE f32 np_cosh(f32 x) {
  const f64 power = rough_exp(x);
  return (power + 1 / power) / 2;
}

AB_INLINE f32 np_arcsinh(f32 x) {
  const f64 size = np_fabs(x);
  const f32 result = rough_log(size + np_sqrt(multiply_add(size, size, 1.0)));
  return np_fabs(x) < TINY ? x : np_copysign(result, x);
}

AB_INLINE f32 np_arccosh(f32 x) {
  const f64 wide = greater(x, 0.0f);  // a large negative x would cancel its root, and not give NaN
  return rough_log(wide + np_sqrt(multiply_add(wide, wide, -1.0)));
}

AB_INLINE f32 np_arctanh(f32 x) {
  const f32 result = rough_log((1.0 + x) / (1.0 - x)) / 2;
  return np_fabs(x) < TINY ? x : result;
}

// The sine of `size` + `phase` * pi, where `size` is not negative and `phase` is 0 or 0.5.
AB_INLINE f64 sine(f32 size, f64 phase) {
  // 1 / pi is taken in three parts, of which the first two multiply a float32 exactly. For a large
  // size its leading bits are left out, since they would add only whole turns.
  const f64 x = size;
  auto part = [&](f64 a, f64 b, f64 c, f64 d) AB_LAMBDA {
    const f64 small = x < 0x1p50 ? a : b, large = x < 0x1p102 ? c : d;
    return x * (x < 0x1p76 ? small : large);
  };
  f64 first = part(0x1.45f306dp-2, 0x1.b939105p-27, 0x1.529fc27p-53, 0x1.d5f47d4p-79);
  const f64 second = part(0x1.9391054p-31, 0x1.29fc275p-57, 0x1.5f47d4dp-83, 0x1.a6ee06dp-108);
  const f64 third = part(0x1.4fe13abe8fa9ap-60, 0x1.f47d4d377036ep-87, 0x1.bb81b6c52b328p-114,
                         0x1.6295993c43904p-137);
  first -= (first + 2 * ROUNDER<f64>) - 2 * ROUNDER<f64>;  // drops whole turns
  const f64 shifted = first + second + phase + ROUNDER<f64>, half_turns = shifted - ROUNDER<f64>;
  const f64 angle = (first - (half_turns - phase) + second + third) * PI;
  const f64 value = angle * exp_series<1, 13, 2>(-angle * angle);
  return bits_as<f64>(bits_as<u64>(value) ^ bits_as<u64>(shifted) << 63);  // odd half turns negate
}

AB_INLINE f32 np_sin(f32 x) { return f32(sine(np_fabs(x), 0)) * np_copysign(1.0f, x); }
AB_INLINE f32 np_cos(f32 x) { return sine(np_fabs(x), 0.5); }

AB_INLINE f32 np_tan(f32 x) {
  return f32(sine(np_fabs(x), 0) / sine(np_fabs(x), 0.5)) * np_copysign(1.0f, x);
}

// As atan2. The angle is measured from the nearest axis or diagonal, so that a short series serves.
AB_INLINE f32 angle_of(f64 y, f64 x) {
  const f64 across = np_fabs(x), up = np_fabs(y);
  const f64 low = up > across ? across : up, high = up > across ? up : across;
  const bool diagonal = low > high * 0x1.a827999fcef32p-2;  // tan(pi / 8)
  const f64 t = (diagonal ? low - high : low) / (diagonal ? low + high : high);
  const f64 found = multiply_add(t / 2, log_series<1, 19>(-t * t), diagonal ? PI / 4 : 0);
  const f64 equal = high == 0 ? 0 : PI / 4, in_octant = low == high ? equal : found;
  const f64 in_quadrant = up > across ? PI / 2 - in_octant : in_octant;
  return np_copysign(np_signbit(x) ? PI - in_quadrant : in_quadrant, y);
}

// Of a right triangle whose longest side is 1.
AB_INLINE f64 other_side(f64 x) { return np_sqrt(multiply_add(-x, x, 1.0)); }
AB_INLINE f32 np_arctan2(f32 y, f32 x) { return angle_of(y, x); }
AB_INLINE f32 np_arctan(f32 x) { return angle_of(x, 1); }
AB_INLINE f32 np_arcsin(f32 x) { return angle_of(x, other_side(x)); }
AB_INLINE f32 np_arccos(f32 x) { return angle_of(other_side(x), x); }

}  // namespace anabranch
