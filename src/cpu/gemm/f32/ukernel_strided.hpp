// The two small products of FlatQuant's transform. Their depth is at most 256, so a register tile
// holds a finished result.
#pragma once

#include "cpu/simd/integers.hpp"

namespace slantile::cpu {

/// A NaN made from bf16 operands has no bits in its low half, so it needs no care.
template <class V>
SLANTILE_LOCAL typename V::Vec rounded_to(Bf16 /*format*/, typename V::Vec values) {
  const auto bits = cast<typename V::Ints>(values);
  return cast<typename V::Vec>((bits + 0x7fff + (bits >> 16 & 1)) & -0x10000);
}

template <class V>
SLANTILE_LOCAL typename V::Vec rounded_to(F16 format, typename V::Vec values) {
  std::byte halves[V::kLanes * F16::kSize];
  V::store(format, halves, values);
  return V::load(format, halves);
}

/// With `rows` one less than kRows, the last row is computed twice. Any branch after the loop makes
/// g++ keep two copies of the sums, and spill them.
template <class V, int kRows, int kVectors>
[[gnu::noinline]] static void factor_tile(const FactorProduct& product, const float* a,
                                          const float* b, int64_t rows, float* out,
                                          int64_t out_stride) {
  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b_stride;
  const int64_t depth = product.depth;
  const auto place = [&](int64_t row)
                         SLANTILE_INLINE_LAMBDA { return row + 1 < kRows ? row : rows - 1; };
  typename V::Vec sums[kRows][kVectors];
  SLANTILE_UNROLL
  for (auto& of_row : sums) {
    SLANTILE_UNROLL
    for (auto& sum : of_row) sum = V::zero();
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k, b += b_stride) {
    typename V::Vec row_of_b[kVectors];
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) row_of_b[v] = V::load(b + v * V::kLanes);
    SLANTILE_UNROLL
    for (int64_t row = 0; row < kRows; ++row) {
      const typename V::Vec factor = V::broadcast(a[place(row) * a_stride + k]);
      SLANTILE_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        sums[row][v] = V::accumulate(sums[row][v], factor, row_of_b[v]);
      }
    }
  }
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      V::store(out + place(row) * out_stride + v * V::kLanes, sums[row][v]);
    }
  }
}

template <class V, int kVectors, class Format>
static void round_panel(Format format, float* out, int64_t rows, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, out += stride) {
    SLANTILE_UNROLL
    for (int64_t col = 0; col < int64_t{kVectors} * V::kLanes; col += V::kLanes) {
      V::store(out + col, rounded_to<V>(format, V::load(out + col)));
    }
  }
}

/// All rows of kVectors vectors of columns. Tiles have an even height, which halves their kinds.
template <class V, int kVectors>
SLANTILE_LOCAL void factor_panel(const FactorProduct& product, int64_t left) {
  constexpr int kMostPairs = smaller(V::kFactorSums / kVectors / 2, 4);
  constexpr int64_t kCols = int64_t{kVectors} * V::kLanes;
  const int64_t stride = product.out_stride;
  // If this panel is the whole of dense rows, what overruns a row is overwritten by the next.
  const bool overruns = product.pads_out || (left == 0 && product.cols == stride);
  const int64_t cols = overruns ? kCols : smaller(kCols, product.cols - left);
  float staged[2 * kMostPairs][kCols];
  for (int64_t top = 0; top < product.rows;) {
    const int64_t pairs = next_tile_rows((product.rows - top + 1) / 2, kMostPairs);
    const int64_t rows = smaller(2 * pairs, product.rows - top);
    float* out = product.out + top * stride + left;
    with_constant<kMostPairs>(pairs, [&](auto count) SLANTILE_INLINE_LAMBDA {
      factor_tile<V, 2 * decltype(count)::value, kVectors>(
          product, product.a + top * product.a_stride, product.b + left, rows,
          cols < kCols ? staged[0] : out, cols < kCols ? kCols : stride);
    });
    for (int64_t row = 0; cols < kCols && row < rows; ++row, out += stride) {
      constexpr int64_t kLast = kCols - V::kLanes;
      __builtin_memcpy(out, staged[row], kLast * sizeof(float));
      V::store_first(out + kLast, V::load(staged[row] + kLast), cols - kLast);
    }
    top += rows;
  }
  float* out = product.out + left;
  if (product.precision == DType::bf16) round_panel<V, kVectors>(Bf16{}, out, product.rows, stride);
  if (product.precision == DType::f16) round_panel<V, kVectors>(F16{}, out, product.rows, stride);
}

template <class V>
static void multiply_factor(const FactorProduct& product) {
  // An odd number of vectors ends in a panel of three, rather than a slow one of one.
  constexpr int kWidest = V::kFactorVectors > 3 ? V::kFactorVectors : 3;
  for (int64_t left = 0; left < product.cols;) {
    const int64_t to_go = ceil_div(product.cols - left, V::kLanes);
    const int64_t vectors = to_go <= kWidest ? to_go : next_tile_rows(to_go, V::kFactorVectors);
    with_constant<kWidest>(vectors, [&](auto count) SLANTILE_INLINE_LAMBDA {
      factor_panel<V, decltype(count)::value>(product, left);
    });
    left += vectors * V::kLanes;
  }
}

template <class V>
static void scale_row(float factor, const float* values, int64_t count, float* out) {
  for (int64_t at = 0; at < count; at += V::kLanes) {
    V::store(out + at, V::fma(V::broadcast(factor), V::load(values + at), V::zero()));
  }
}

}  // namespace slantile::cpu
