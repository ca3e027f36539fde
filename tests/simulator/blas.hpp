// The one product that both vendors' BLAS libraries offer, with the rules that it checks.
#pragma once

#include <complex>

#include "streams.hpp"

namespace sim {

// Both vendors use these numbers.
enum DataType { REAL_32, REAL_64, REAL_16, COMPLEX_32 = 4, COMPLEX_64, BRAIN_16 = 14 };
enum Precision { SINGLE, DOUBLE, TF32, UNKNOWN };

struct Blas : Object {
  Handle stream = 0;
  Word workspace = 0;
  size_t workspace_size = 0;
  bool narrow_sums = false;  // The parts of a sum may be added up in the result's type.
};

// Stored by columns. The indices are those after any transposition.
struct Matrices {
  Word address;
  int type, leading;
  long long stride;
  bool transposed = false;
  Word place(Word batch, Word row, Word column) const {
    return batch * stride + (transposed ? column + row * leading : row + column * leading);
  }
};

struct Gemm {
  int m, n, k, count;
  Matrices a, b, c;
  Precision precision;
};

inline size_t item_size(int type) {
  if (type == REAL_16 || type == BRAIN_16) return 2;
  return type == REAL_32 ? 4 : type == COMPLEX_64 ? 16 : 8;
}

// To the nearest number with that many significant bits, and ties to even.
inline float keep_bits(float value, int bits) {
  unsigned word, dropped = 24 - bits;
  memcpy(&word, &value, 4);
  word = (word + (1u << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped << dropped;
  if (value == value) memcpy(&value, &word, 4);
  return value;
}

using Number = std::complex<double>;

inline Number load(int type, Word address) {
  auto at = reinterpret_cast<const void*>(address);
  if (type == REAL_32) return *static_cast<const float*>(at);
  if (type == REAL_64) return *static_cast<const double*>(at);
  if (type == COMPLEX_32) return Number(*static_cast<const std::complex<float>*>(at));
  if (type == COMPLEX_64) return *static_cast<const Number*>(at);
  unsigned bits = *static_cast<const unsigned short*>(at);
  float value;
  if (type == REAL_16) asm("vmovd %1, %0; vcvtph2ps %0, %0" : "=x"(value) : "r"(bits));
  else memcpy(&value, &(bits <<= 16), 4);
  return value;
}

inline void store(int type, Word address, Number number) {
  auto at = reinterpret_cast<void*>(address);
  float value = number.real();
  unsigned bits;
  if (type == REAL_32) *static_cast<float*>(at) = value;
  if (type == REAL_64) *static_cast<double*>(at) = number.real();
  if (type == COMPLEX_32) *static_cast<std::complex<float>*>(at) = std::complex<float>(number);
  if (type == COMPLEX_64) *static_cast<Number*>(at) = number;
  if (item_size(type) != 2) return;
  if (type == REAL_16) asm("vcvtps2ph $0, %1, %1; vmovd %1, %0" : "=r"(bits), "+x"(value));
  else value = keep_bits(value, 8), memcpy(&bits, &value, 4), bits >>= 16;
  *static_cast<unsigned short*>(at) = bits;
}

// It loses all the precision that its arguments allow it to.
inline void multiply(const Gemm& gemm, bool narrow_sums) {
  int type = gemm.c.type;
  size_t size = item_size(type);
  auto factor = [&](const Matrices& x, Word batch, Word row, Word column) {
    Number value = load(type, x.address + size * x.place(batch, row, column));
    if (gemm.precision != TF32) return value;
    return Number(keep_bits(value.real(), 11), keep_bits(value.imag(), 11));
  };
  for (int batch = 0; batch < gemm.count; ++batch)
    for (int column = 0; column < gemm.n; ++column)
      for (int row = 0; row < gemm.m; ++row) {
        Word result = gemm.c.address + size * gemm.c.place(batch, row, column);
        Number sum;
        for (int term = 0; term < gemm.k; ++term) {
          sum += factor(gemm.a, batch, row, term) * factor(gemm.b, batch, term, column);
          if (narrow_sums && size == 2) store(type, result, sum), sum = load(type, result);
        }
        store(type, result, sum);
      }
}

// The memory from a stack's first element to its last.
inline Range extent(const Matrices& x, int count, int rows, int columns) {
  require(x.leading >= std::max(1, x.transposed ? columns : rows) && x.stride >= 0);
  require(x.address % item_size(x.type) == 0);
  return {x.address, item_size(x.type) * (x.place(count - 1, rows - 1, columns - 1) + 1)};
}

inline Handle create_blas(bool narrow_sums) {
  forbid_during([](Capture& capture) { return is_mine(capture); });
  monopolise(current(), false, 50 * MICROSECOND, "to start a BLAS");
  auto blas = create<Blas>();
  blas->narrow_sums = narrow_sums;
  return blas->handle;
}

inline void destroy_blas(Handle handle) {
  unsafe_in_capture();
  monopolise(*own<Blas>(handle)->gpu, true, 0, "until the device is idle");
  destroy<Blas>(handle);
}

inline void set_workspace(Handle handle, Word address, size_t size) {
  auto blas = own<Blas>(handle);
  require(address % ALIGNMENT == 0);
  blas->workspace = address, blas->workspace_size = size;
}

// `one` and `zero` point to the factors of `c = one * (a @ b) + zero * c`.
inline void submit_gemm(Handle handle, Gemm gemm, Word one, Word zero) {
  Gpu& gpu = current();
  auto blas = own<Blas>(handle);
  blocks("while the BLAS loads a kernel");
  int type = gemm.c.type;
  bool is_double = type == REAL_64 || type == COMPLEX_64, is_narrow = item_size(type) == 2;
  require(gemm.a.type == type && gemm.b.type == type, NOT_SUPPORTED);
  require(gemm.precision == (is_double ? DOUBLE : SINGLE) ||
          (gemm.precision == TF32 && !is_double && !is_narrow), NOT_SUPPORTED);
  int factors = is_narrow ? REAL_32 : type;
  require(load(factors, one) == 1.0 && load(factors, zero) == 0.0, NOT_SUPPORTED);
  require(gemm.m > 0 && gemm.n > 0 && gemm.k > 0 && gemm.count > 0);
  if (!blas->stream) violate("a product on the default stream");
  if (!blas->workspace) violate("a product without a workspace may allocate, even in a capture");
  require(blas->workspace);

  // Junk at both ends of the workspace harms whatever else is using it.
  Range room = {blas->workspace, blas->workspace_size};
  auto call = std::make_shared<LibraryCall>();
  call->ranges = {extent(gemm.a, gemm.count, gemm.m, gemm.k), extent(gemm.b, gemm.count, gemm.k, gemm.n),
                  extent(gemm.c, gemm.count, gemm.m, gemm.n), room};
  call->run = [gemm, room, narrow_sums = blas->narrow_sums] {
    size_t ends = std::min<size_t>(room.size, 64 << 10);
    for (Word start : {room.address, room.address + room.size - ends})
      memset(reinterpret_cast<void*>(start), junk, ends);
    multiply(gemm, narrow_sums);
  };
  for (auto [address, size] : call->ranges) {
    check_pointer_argument(gpu, address);
    require(check_range(gpu, address, size) && holding(address));
  }
  Work work{KERNEL};
  work.library = call;
  submit(blas->stream, work);
}

}  // namespace sim
