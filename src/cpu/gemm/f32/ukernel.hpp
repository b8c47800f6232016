// The microkernel: a register tile of sums over one block of K. A panel of `b` stays in L1 while
// the rows of `a` stream past it from L2.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

/// Steps of K between bursts of prefetches.
inline constexpr int64_t kSteps = 4;

template <class V, int kRows>
SLANTILE_LOCAL void multiply_step(const float* a, const float* b,
                                  typename V::Vec (&sums)[kRows][V::kTileVectors]) {
  typename V::Vec row_of_b[V::kTileVectors];
  SLANTILE_UNROLL
  for (int64_t v = 0; v < V::kTileVectors; ++v) {
    if constexpr (V::kPrefetchPanel) prefetch(b + v * V::kLanes, 8 * kPanelCols<V> * 4);
    row_of_b[v] = V::load(b + v * V::kLanes);
  }
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    const typename V::Vec factor = V::broadcast(a[row * kPackedRow]);
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kTileVectors; ++v) {
      sums[row][v] = V::accumulate(sums[row][v], factor, row_of_b[v]);
    }
  }
}

/// kLanes steps from one load of each row of `a`. Only one vector of `b` is live at a time.
template <class V, int kRows>
SLANTILE_LOCAL void multiply_by_elements(const float* a, const float* b,
                                         typename V::Vec (&sums)[kRows][V::kTileVectors]) {
  typename V::Vec factors[kRows];
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) factors[row] = V::load(a + row * kPackedRow);
  for_constants<V::kLanes>([&](auto step) SLANTILE_INLINE_LAMBDA {
    constexpr int kStep = decltype(step)::value;
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kTileVectors; ++v) {
      const typename V::Vec of_b = V::load(b + kStep * kPanelCols<V> + v * V::kLanes);
      SLANTILE_UNROLL
      for (int64_t row = 0; row < kRows; ++row) {
        sums[row][v] = V::template accumulate_lane<kStep>(sums[row][v], factors[row], of_b);
      }
    }
  });
}

template <class V, int kRows>
static void multiply_tile(const float* a, const float* b, float* totals,
                          const BlockProduct& product, Lookahead& ahead, int64_t wanted_burst) {
  // Narrower vectors get through so few bytes in those steps that one line keeps up.
  const int64_t burst = V::kLanes >= 16 ? wanted_burst : 1;
  const int64_t stride = product.sums_stride;
  typename V::Vec sums[kRows][V::kTileVectors];
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kTileVectors; ++v) {
      if (v * V::kLanes * 4 % kCacheLine == 0) prefetch(totals + row * stride, v * V::kLanes * 4);
      sums[row][v] = V::zero();
    }
  }

  const float* const end = a + product.depth;
  while (ahead.count < burst && ahead.next != nullptr) ahead = *ahead.next;
  const int64_t lines = smaller(ahead.count / burst, product.depth / kSteps) * burst;
  const auto advance = [&]() SLANTILE_INLINE_LAMBDA {
    if constexpr (ByElement<V>) {
      static_assert(V::kLanes == kSteps);
      multiply_by_elements<V, kRows>(a, b, sums);
    } else {
      SLANTILE_UNROLL
      for (int64_t step = 0; step < kSteps; ++step) {
        multiply_step<V, kRows>(a + step, b + step * kPanelCols<V>, sums);
      }
    }
    a += kSteps;
    b += kSteps * kPanelCols<V>;
  };
  SLANTILE_NO_UNROLL
  for (int64_t line = 0; line < lines; line += burst) {
    SLANTILE_NO_UNROLL
    for (int64_t i = 0; i < burst; ++i) {
      prefetch(ahead.base + static_cast<uintptr_t>(ahead.offsets[line + i]));
    }
    advance();
  }
  ahead.offsets += lines;
  ahead.count -= lines;
  const float* const end_of_steps = end - product.depth % kSteps;
  SLANTILE_NO_UNROLL
  while (a != end_of_steps) advance();
  SLANTILE_NO_UNROLL
  for (; a != end; ++a, b += kPanelCols<V>) multiply_step<V, kRows>(a, b, sums);

  const bool first = product.first;
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kTileVectors; ++v) {
      add_block_sum<V>(totals + row * stride + v * V::kLanes, sums[row][v], first);
    }
  }
}

template <class V>
static void multiply(const BlockProduct& product) {
  Lookahead ahead = product.ahead;
  // A few rows have few steps in which to fetch the next block of `b`.
  const int64_t turns = ceil_div(product.rows, V::kTileRows) *
                        ceil_div(product.cols, kPanelCols<V>) * ceil_div(product.depth, kSteps);
  const int64_t burst = smaller(1 + (ahead.count - 1) / (turns + 1), 8);
  for (int64_t col = 0; col < product.cols; col += kPanelCols<V>) {
    const float* b = reinterpret_cast<const float*>(product.b) + col * kSumBlock;
    for (int64_t row = 0; row < product.rows;) {
      const float* a = reinterpret_cast<const float*>(product.a) + row * kPackedRow;
      float* totals = reinterpret_cast<float*>(product.sums) + row * product.sums_stride + col;
      const int64_t rows = next_tile_rows(product.rows - row, V::kTileRows);
      with_constant<V::kTileRows>(rows, [&](auto count) {
        multiply_tile<V, decltype(count)::value>(a, b, totals, product, ahead, burst);
      });
      row += rows;
    }
  }
}

}  // namespace slantile::cpu
