// libslantile_blas: five BLAS routines, for programs that preload it. They have no way to report a
// failure, so with legal arguments they always give a result: by a plain loop, if need be.
#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>

#include "base/math.hpp"
#include "capi/blas_small.hpp"
#include "cpu/gemm/kernels.hpp"
#include "format/floats.hpp"
#include "runtime/float_mode.hpp"
#include "slantile/dot.hpp"
#include "slantile/matmul.hpp"
#include "slantile/pack.hpp"

// The program's or its BLAS's own, where it has them. Were they defined here, they would replace
// those for every other routine too.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void xerbla_(const char* routine, const int* position, size_t routine_length);
[[gnu::weak]] void cblas_xerbla(int position, const char* routine, const char* format, ...);
[[gnu::weak]] extern int RowMajorStrg;
[[gnu::weak]] void mkl_serv_get_version(void* version);
}
#pragma GCC visibility pop

namespace slantile::blas {
namespace {

constexpr int kRowMajor = 101;
constexpr int kColMajor = 102;

enum class Form : uint8_t { plain, transposed, illegal };

Form form_of(const char* letter) {
  const int upper = std::toupper(static_cast<unsigned char>(*letter));
  if (upper == 'N') return Form::plain;
  return upper == 'T' || upper == 'C' ? Form::transposed : Form::illegal;
}

Form form_of(int transpose) {
  if (transpose == 111 || transpose == 114) return Form::plain;  // 114: OpenBLAS's ConjNoTrans
  return transpose == 112 || transpose == 113 ? Form::transposed : Form::illegal;
}

void warn_once(const std::exception& error) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  std::fprintf(stderr, "libslantile_blas: %s. Using a slow loop instead.\n", error.what());
}

void report(const char* routine, int position) {
  if (xerbla_ != nullptr) return xerbla_(routine, &position, std::strlen(routine));
  std::fprintf(stderr, "libslantile_blas: parameter %d of %s has an illegal value\n", position,
               routine);
}

/// In the FMA kernels' order of summation, and so with their bits. It allocates nothing.
void multiply_plainly(const ConstMatrix& a, const ConstMatrix& b, const Matrix& c, float alpha,
                      float beta) {
  const cpu::DefaultFloatMode mode;
  with_format(a.dtype, [&](auto format) {
    for (int64_t row = 0; row < c.rows; ++row) {
      for (int64_t col = 0; col < c.cols; ++col) {
        // Being volatile, the total is complete before the mode changes back.
        volatile float total = 0;
        std::optional<cpu::FlushDenormals> flushing;
        if (a.dtype == DType::bf16) flushing.emplace();
        for (int64_t first = 0; first < a.cols; first += cpu::kSumBlock) {
          float sum = 0;
          for (int64_t k = first; k < smaller(first + cpu::kSumBlock, a.cols); ++k) {
            sum = std::fma(read(format, a.at(row, k)), read(format, b.at(k, col)), sum);
          }
          total = first == 0 ? sum : total + sum;
        }
        flushing.reset();
        float result = std::fma(alpha, total, 0.0F);
        if (!is_zero(beta)) result = std::fma(beta, read(F32{}, c.at(row, col)), result);
        write(F32{}, c.at(row, col), result);
      }
    }
  });
}

[[gnu::noinline]] void multiply(ConstMatrix a, ConstMatrix b, Matrix c, float alpha,
                                float beta) noexcept {
  const MatmulOptions options{.alpha = alpha, .beta = beta};
  try {
    try {
      matmul(a, b, c, options);
    } catch (const std::exception&) {
      // BLAS forbids a C that overlaps A or B, but other libraries let some programs get by.
      matmul(pack(a), pack(b), c, options);
    }
  } catch (const std::exception& error) {
    warn_once(error);
    multiply_plainly(a, b, c, alpha, beta);
  }
}

struct Factor {
  Form form;
  const void* data;
  int ld;

  [[nodiscard]] bool fits(int rows, int cols) const {
    return ld >= std::max(1, form == Form::plain ? rows : cols);
  }
  [[nodiscard]] ConstMatrix view(DType dtype, int rows, int cols) const {
    return form == Form::plain ? ConstMatrix::col_major(data, dtype, rows, cols, ld)
                               : ConstMatrix::row_major(data, dtype, rows, cols, ld);
  }
};

/// Column-major. Returns 0, or the position in sgemm_ of the first illegal argument.
int gemm(DType dtype, int m, int n, int k, float alpha, Factor a, Factor b, float beta, float* c,
         int ldc) {
  if (a.form == Form::illegal) return 1;
  if (b.form == Form::illegal) return 2;
  if (m < 0) return 3;
  if (n < 0) return 4;
  if (k < 0) return 5;
  if (!a.fits(m, k)) return 8;
  if (!b.fits(k, n)) return 10;
  if (ldc < std::max(1, m)) return 13;
  if (is_zero(alpha)) k = 0;  // A and B may then be null
  if (m == 0 || n == 0 || (k == 0 && beta == 1)) return 0;
  // As the transposed product, whose output is row-major.
  const ConstMatrix left = b.view(dtype, k, n).transposed();
  const ConstMatrix right = a.view(dtype, m, k).transposed();
  const Matrix out = Matrix::row_major(c, DType::f32, n, m, ldc);
  if (!multiply_tiny(left, right, out, alpha, beta) &&
      !multiply_small(left, right, out, alpha, beta))
    multiply(left, right, out, k == 0 ? 0 : alpha, beta);
  return 0;
}

void cblas_gemm(const char* routine, DType dtype, int layout, int m, int n, int k, float alpha,
                Factor a, Factor b, float beta, float* c, int ldc) {
  // Where each argument of the swapped, column-major call stands in a row-major one.
  constexpr std::array kRowMajorPosition{0, 3, 2, 5, 4, 6, 0, 0, 11, 0, 9, 0, 0, 14};
  int position = 1;
  if (layout == kColMajor) {
    const int illegal = gemm(dtype, m, n, k, alpha, a, b, beta, c, ldc);
    position = illegal == 0 ? 0 : illegal + 1;
  } else if (layout == kRowMajor) {
    position =
        kRowMajorPosition[static_cast<size_t>(gemm(dtype, n, m, k, alpha, b, a, beta, c, ldc))];
  }
  if (position == 0) return;
  // MKL's cblas_xerbla takes other arguments, and only passes them on to xerbla.
  if (cblas_xerbla == nullptr || mkl_serv_get_version != nullptr) return report(routine, position);
  // While this is set, the reference's handler would swap the positions once more.
  if (&RowMajorStrg != nullptr) RowMajorStrg = 0;
  cblas_xerbla(position, routine, "");
}

float sdot(int64_t n, const float* x, int64_t incx, const float* y, int64_t incy) noexcept {
  if (const std::optional<float> sum = short_dot(n, x, incx, y, incy)) return *sum;
  try {
    return dot(n, x, incx, y, incy);
  } catch (const std::exception& error) {
    warn_once(error);
  }
  const auto at = [&](int64_t i, int64_t increment) {
    return (increment < 0 ? i + 1 - n : i) * increment;
  };
  double sum = 0;
  for (int64_t i = 0; i < n; ++i) sum += static_cast<double>(x[at(i, incx)]) * y[at(i, incy)];
  return static_cast<float>(sum);
}

}  // namespace
}  // namespace slantile::blas

using namespace slantile;
using namespace slantile::blas;

#pragma GCC visibility push(default)
extern "C" {

float cblas_sdot(int n, const float* x, int incx, const float* y, int incy) {
  return sdot(n, x, incx, y, incy);
}

float sdot_(const int* n, const float* x, const int* incx, const float* y, const int* incy) {
  return sdot(*n, x, *incx, y, *incy);
}

[[gnu::flatten]] void cblas_sgemm(int layout, int trans_a, int trans_b, int m, int n, int k,
                                  float alpha, const float* a, int lda, const float* b, int ldb,
                                  float beta, float* c, int ldc) {
  cblas_gemm("cblas_sgemm", DType::f32, layout, m, n, k, alpha, {form_of(trans_a), a, lda},
             {form_of(trans_b), b, ldb}, beta, c, ldc);
}

void cblas_sbgemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha,
                  const uint16_t* a, int lda, const uint16_t* b, int ldb, float beta, float* c,
                  int ldc) {
  cblas_gemm("cblas_sbgemm", DType::bf16, layout, m, n, k, alpha, {form_of(trans_a), a, lda},
             {form_of(trans_b), b, ldb}, beta, c, ldc);
}

// The lengths that Fortran appends for the two strings are not read, since C callers omit them.
[[gnu::flatten]] void sgemm_(const char* trans_a, const char* trans_b, const int* m, const int* n,
                             const int* k, const float* alpha, const float* a, const int* lda,
                             const float* b, const int* ldb, const float* beta, float* c,
                             const int* ldc) {
  const int position = gemm(DType::f32, *m, *n, *k, *alpha, {form_of(trans_a), a, *lda},
                            {form_of(trans_b), b, *ldb}, *beta, c, *ldc);
  if (position != 0) report("SGEMM ", position);
}
}
#pragma GCC visibility pop
