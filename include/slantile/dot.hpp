#pragma once

#include <cstdint>

#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

/// The sum of x[i] * y[i], within 1e-6 of the sum of their magnitudes at any length. Each vector
/// is bf16, f16 or f32.
float dot(const ConstVector& x, const ConstVector& y);

/// BLAS's form: n <= 0 gives 0, a negative increment starts at the far end, and increment 0
/// repeats one element.
float dot(int64_t n, const void* x, int64_t incx, const void* y, int64_t incy, DType dtype);

inline float dot(int64_t n, const float* x, int64_t incx, const float* y, int64_t incy) {
  return dot(n, x, incx, y, incy, DType::f32);
}

}  // namespace slantile
#pragma GCC visibility pop
