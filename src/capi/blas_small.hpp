// A BLAS is called on tiny operands in inner loops, where the checks and the planning of `matmul`
// and `dot` would take many times as long as the arithmetic. These call the same kernels at once.
#pragma once

#include <array>
#include <bit>
#include <exception>
#include <optional>

#include "cpu/dispatch.hpp"
#include "cpu/dot/kernel.hpp"
#include "cpu/gemm/direct/kernels.hpp"
#include "format/floats.hpp"
#include "runtime/float_mode.hpp"

namespace slantile::blas {

/// Null if SLANTILE_ISA is bad, which the full operators report.
inline const cpu::KernelTable* small_kernels() {
  static const cpu::KernelTable* const kernels = []() -> const cpu::KernelTable* {
    try {
      return cpu::active_isa().kernels;
    } catch (const std::exception&) {
      return nullptr;
    }
  }();
  return kernels;
}

/// Whether this thread rounds to nearest and keeps denormals. Reading x86's control register would
/// take longer than a short dot product.
inline bool rounds_by_default() {
  static const volatile float kDenormal = 0x1p-149F;
  static const volatile float kMostOfAnUlp = 0x1.8p-24F;
  const float denormal = kDenormal;
  const float most = kMostOfAnUlp;
  return std::bit_cast<uint32_t>(denormal + denormal) != 0 && 1 + most > 1 && -1 - most < -1;
}

/// Returns nothing if the full operator is needed.
inline std::optional<float> short_dot(int64_t n, const float* x, int64_t incx, const float* y,
                                      int64_t incy) {
  constexpr int64_t kLongest = 8192;  // less than one of the spans that `dot` sums apart
  const cpu::KernelTable* kernels = small_kernels();
  if (n < 1 || n > kLongest || incx < 1 || incy < 1 || kernels == nullptr || !rounds_by_default())
    return {};
  if (n <= cpu::kDotTotals) {
    // Each product has a total to itself, so `dot` adds them in order.
    double sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += static_cast<double>(x[i * incx] * y[i * incy]);
    return static_cast<float>(sum);
  }
  const auto vector = [n](const float* data, int64_t increment) {
    return ConstVector{reinterpret_cast<const std::byte*>(data), DType::f32, n,
                       increment * F32::kSize};
  };
  return static_cast<float>(kernels->dot(vector(x, incx), vector(y, incy)));
}

inline bool are_apart(const ConstMatrix& x, const ConstMatrix& y) {
  return x.at(x.rows - 1, x.cols - 1) < y.data || y.at(y.rows - 1, y.cols - 1) < x.data;
}

/// Like `multiply_small`, for a product that is only one vector wide.
inline bool multiply_tiny(const ConstMatrix& a, const ConstMatrix& b, const Matrix& c, float alpha,
                          float beta) {
  constexpr int64_t kMostRows = 32;
  const cpu::KernelTable* kernels = small_kernels();
  if (kernels == nullptr || a.dtype != DType::f32 || a.cols < 1 || a.cols > cpu::kSumBlock ||
      c.rows > kMostRows || c.cols > kernels->direct->lanes || b.col_stride != F32::kSize ||
      !are_apart(a, c) || !are_apart(b, c)) {
    return false;
  }
  const cpu::DefaultFloatMode mode;
  kernels->direct->tiny({reinterpret_cast<const float*>(a.data), a.row_stride / F32::kSize,
                         a.col_stride / F32::kSize, reinterpret_cast<const float*>(b.data),
                         b.row_stride / F32::kSize, reinterpret_cast<float*>(c.data),
                         c.row_stride / F32::kSize, c.rows, a.cols, c.cols, alpha, beta});
  return true;
}

/// For a `c` with contiguous rows. Returns false, with nothing written, if the product is not
/// small. Inlined after so many checks, g++ would take it for cold code and make it short and slow.
[[gnu::noinline]] inline bool multiply_small(const ConstMatrix& a, const ConstMatrix& b,
                                             const Matrix& c, float alpha, float beta) {
  constexpr int64_t kMostValues = 2048;        // in each array on the stack
  constexpr int64_t kMostMultiplies = 300000;  // about two microseconds
  const cpu::KernelTable* kernels = small_kernels();
  const int64_t k = a.cols;
  if (kernels == nullptr || a.dtype != DType::f32 || k < 1 || k > cpu::kSumBlock ||
      smaller(c.rows * c.cols, kMostMultiplies) * k >= kMostMultiplies) {
    return false;
  }
  const bool copies_b = b.col_stride != F32::kSize;
  const bool in_place = alpha == 1 && is_zero(beta) && are_apart(a, c) && are_apart(b, c);
  if ((copies_b && k * c.cols > kMostValues) || (!in_place && c.rows * c.cols > kMostValues)) {
    return false;
  }

  const cpu::DefaultFloatMode mode;
  alignas(kCacheLine) std::array<float, kMostValues> rows_of_b;
  alignas(kCacheLine) std::array<float, kMostValues + kBlockWidth> sums;  // read as whole vectors
  cpu::Series right{b.data, DType::f32, b.row_stride, b.col_stride, 0};
  if (copies_b) {
    kernels->direct->copy(right, {rows_of_b.data(), c.cols, 0}, 1, k, c.cols);
    right = {reinterpret_cast<const std::byte*>(rows_of_b.data()), DType::f32, c.cols * F32::kSize,
             F32::kSize, 0};
  }
  // Adding -0 changes nothing. Where there is no epilogue, +0 stands for its missing bias.
  kernels->direct->by_rows({.a = {a.data, DType::f32, a.row_stride, a.col_stride, 0},
                            .b = right,
                            .sums = in_place ? cpu::FloatSeries{reinterpret_cast<float*>(c.data),
                                                                c.row_stride / F32::kSize, 0}
                                             : cpu::FloatSeries{sums.data(), c.cols, 0},
                            .count = 1,
                            .rows = c.rows,
                            .depth = k,
                            .cols = c.cols,
                            .first = true,
                            .start = in_place ? 0.0F : -0.0F,
                            .scratch = nullptr});
  if (in_place) return true;
  kernels->epilogue({.acc = reinterpret_cast<const std::byte*>(sums.data()),
                     .acc_stride = c.cols,
                     .out = c,
                     .alpha = alpha,
                     .addend = is_zero(beta) ? ConstMatrix{} : ConstMatrix(c),
                     .beta = beta});
  return true;
}

}  // namespace slantile::blas
