// The epilogue: scales the finished sums, adds the bias and the old output, and rounds once.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

template <class V, class Format, bool kReadsOut>
static void finish_as(const Epilogue epilogue) {
  using Vec = typename V::Vec;
  const Matrix& out = epilogue.out;
  const Vec alpha = V::broadcast(epilogue.alpha);
  const Vec beta = V::broadcast(epilogue.beta);
  const float* col_bias = epilogue.bias_per_row ? nullptr : epilogue.bias;
  const int64_t vector_cols = out.col_stride == Format::kSize ? out.cols - out.cols % V::kLanes : 0;

  for (int64_t row = 0; row < out.rows; ++row) {
    const float* sums = epilogue.sums + row * epilogue.sums_stride;
    std::byte* line = out.data + row * out.row_stride;
    const Vec row_bias = V::broadcast(epilogue.bias != col_bias ? epilogue.bias[row] : 0.0F);
    const auto scaled = [&](int64_t col) SLANTILE_INLINE_LAMBDA {
      const Vec bias = col_bias != nullptr ? V::load(col_bias + col) : row_bias;
      return V::fma(alpha, V::load(sums + col), bias);
    };
    for (int64_t col = 0; col < vector_cols; col += V::kLanes) {
      std::byte* at = line + col * Format::kSize;
      V::store(Format{}, at,
               kReadsOut ? V::fma(beta, V::load(Format{}, at), scaled(col)) : scaled(col));
    }
    for (int64_t col = vector_cols; col < out.cols; col += V::kLanes) {
      std::byte* at = line + col * out.col_stride;
      const int64_t count = smaller(V::kLanes, out.cols - col);
      Vec result = scaled(col);
      if (kReadsOut) result = V::fma(beta, gather<V>(Format{}, at, out.col_stride, count), result);
      scatter<V>(Format{}, at, out.col_stride, count, result);
    }
  }
}

template <class V>
static void finish(const Epilogue& epilogue) {
  with_format(epilogue.out.dtype, [&]<class Format>(Format /*format*/) {
    if (epilogue.beta == 0) {
      finish_as<V, Format, false>(epilogue);
    } else {
      finish_as<V, Format, true>(epilogue);
    }
  });
}

}  // namespace slantile::cpu
