// The microkernel for operands that are already in the cache, at strides known only at run time.
// It takes the steps of ukernel.hpp, but prefetches nothing and has tiles of several widths, since
// small matrices are seldom whole panels.
#pragma once

#include "cpu/gemm/f32/ukernel.hpp"

namespace slantile::cpu {

/// With `rows` one less than kRows, the last row is computed twice. A branch after the loop would
/// make g++ keep two copies of the accumulators, and spill them.
template <class V, int kRows, int kVectors>
[[gnu::noinline]] static void strided_tile(const StridedArgs& args, const float* a, const float* b,
                                           int64_t rows, float* out, int64_t out_stride) {
  const int64_t a_stride = args.a_stride;
  const int64_t b_stride = args.b_stride;
  const int64_t depth = args.depth;
  const auto place = [&](int64_t row)
                         SLANTILE_INLINE_LAMBDA { return row + 1 < kRows ? row : rows - 1; };
  typename V::Vec acc[kRows][kVectors];
  SLANTILE_UNROLL
  for (auto& of_row : acc) {
    SLANTILE_UNROLL
    for (auto& one : of_row) one = V::zero();
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k, b += b_stride) {
    ukernel_step<V>(
        [&](int64_t row) SLANTILE_INLINE_LAMBDA { return a[place(row) * a_stride + k]; }, b, acc);
  }
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      V::store(out + place(row) * out_stride + v * V::kLanes, acc[row][v]);
    }
  }
}

/// All rows of kVectors vectors of columns. Tiles have an even height, so that half as many kinds
/// of them are compiled.
template <class V, int kVectors>
SLANTILE_LOCAL void strided_panel(const StridedArgs& args, int64_t left) {
  constexpr int kMostPairs = smaller(V::kStridedAcc / kVectors / 2, 4);
  constexpr int64_t kCols = int64_t{kVectors} * V::kLanes;
  const int64_t stride = args.out_stride;
  // If this panel is the whole of dense rows, the next row overwrites what overruns a row.
  const bool overruns = args.pads_out || (left == 0 && args.cols == stride);
  const int64_t cols = overruns ? kCols : smaller(kCols, args.cols - left);
  float staged[2 * kMostPairs][kCols];
  for (int64_t top = 0; top < args.rows;) {
    const int64_t pairs = next_tile_size((args.rows - top + 1) / 2, kMostPairs);
    const int64_t rows = smaller(2 * pairs, args.rows - top);
    float* out = args.out + top * stride + left;
    with_constant<kMostPairs>(pairs, [&](auto count) SLANTILE_INLINE_LAMBDA {
      strided_tile<V, 2 * decltype(count)::value, kVectors>(
          args, args.a + top * args.a_stride, args.b + left, rows, cols < kCols ? staged[0] : out,
          cols < kCols ? kCols : stride);
    });
    for (int64_t row = 0; cols < kCols && row < rows; ++row, out += stride) {
      constexpr int64_t kLast = kCols - V::kLanes;
      __builtin_memcpy(out, staged[row], kLast * sizeof(float));
      V::store_first(out + kLast, V::load(staged[row] + kLast), cols - kLast);
    }
    top += rows;
  }
}

template <class V>
static void ukernel_strided(const StridedArgs& args) {
  // An odd number of vectors ends in a panel of three, because a panel of one is slow.
  constexpr int kWidest = V::kStridedVectors > 3 ? V::kStridedVectors : 3;
  for (int64_t left = 0; left < args.cols;) {
    const int64_t to_go = ceil_div(args.cols - left, V::kLanes);
    const int64_t vectors = to_go <= kWidest ? to_go : next_tile_size(to_go, V::kStridedVectors);
    with_constant<kWidest>(vectors, [&](auto count) SLANTILE_INLINE_LAMBDA {
      strided_panel<V, decltype(count)::value>(args, left);
    });
    left += vectors * V::kLanes;
  }
}

template <class V>
static void scale_row(float word, const float* words, int64_t count, float* out) {
  for (int64_t at = 0; at < count; at += V::kLanes) {
    V::store(out + at, V::accumulate(V::zero(), V::broadcast(word), V::load(words + at)));
  }
}

}  // namespace slantile::cpu
