// The direct kernel for one product so small that choosing tiles would take longer than it does.
#pragma once

#include "cpu/gemm/direct/lanes.hpp"

namespace slantile::cpu {

template <class V>
SLANTILE_LOCAL void multiply_tiny(const TinyArgs& args, int64_t cols) {
  using Vec = typename V::Vec;
  constexpr int64_t kRows = 4;
  for (int64_t top = 0; top < args.rows; top += kRows) {
    // Rows past the end repeat the last.
    int64_t rows[kRows];
    const float* a[kRows];
    Vec acc[kRows];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kRows; ++i) {
      rows[i] = smaller(top + i, args.rows - 1);
      a[i] = args.a + rows[i] * args.a_row_stride;
      acc[i] = V::zero();
    }
    SLANTILE_NO_UNROLL
    for (int64_t k = 0; k < args.depth; ++k) {
      const Vec row_of_b = load_lanes<V>(args.b + k * args.b_stride, cols);
      SLANTILE_UNROLL
      for (int64_t i = 0; i < kRows; ++i)
        acc[i] = V::fma(V::broadcast(a[i][k * args.a_col_stride]), row_of_b, acc[i]);
    }
    float* c[kRows];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kRows; ++i) {
      c[i] = args.c + rows[i] * args.c_stride;
      acc[i] = V::fma(V::broadcast(args.alpha), acc[i], V::zero());
      if (!is_zero(args.beta))
        acc[i] = V::fma(V::broadcast(args.beta), load_lanes<V>(c[i], cols), acc[i]);
    }
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kRows; ++i) store_lanes_to<V>(c[i], acc[i], cols);
  }
}

/// A whole vector gets a copy without masks, which is much faster from memory on AMD's processors.
template <class V>
static void multiply_tiny(const TinyArgs& args) {
  args.cols == V::kLanes ? multiply_tiny<V>(args, V::kLanes) : multiply_tiny<V>(args, args.cols);
}

}  // namespace slantile::cpu
