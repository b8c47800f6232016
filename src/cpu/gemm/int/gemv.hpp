// The integer gemv, which reads packed weights in place and unpacks them in registers.
#pragma once

#include "cpu/gemm/int/tile.hpp"

namespace slantile::cpu {

/// kStrips strips, the first at `col` and the others `gap` columns apart, over the whole depth.
template <class V, QuantFormat kW, Chain kChain, int kRows, int64_t kStrips>
SLANTILE_NO_SPILL static void gemv_int_strips(const GemvArgs& args, const Strips& b, int64_t col,
                                              int64_t gap) {
  using Ints = typename V::Ints;
  constexpr int64_t kCols = kStrips * kBlockWidth;
  constexpr int kVectors = kCols / V::kLanes;
  constexpr int64_t kAhead = 2048;
  IntTile<V, kGrouped<kW>, kChain, kRows, kVectors> tile;
  tile.totals = args.acc + col * F32::kSize;
  tile.stride = args.acc_stride * F32::kSize;
  tile.strip_stride = gap * F32::kSize;
  if (args.first) tile.clear_totals();

  const auto* a = reinterpret_cast<const PackedIntRow*>(args.a);
  const std::byte* codes[kStrips];
  const auto add_words = [&](int64_t first, int64_t part) SLANTILE_INLINE_LAMBDA {
    const auto weights = [&](int64_t step, int64_t v) SLANTILE_INLINE_LAMBDA {
      const int64_t lane = v * V::kLanes % kBlockWidth;
      const std::byte* lines =
          codes[v * V::kLanes / kBlockWidth] + strip_bytes(kBits<kW>, first) + lane * kWordBytes;
      // The first step that reads a line prefetches for it.
      const int64_t line = ceil_div(step * kBits<kW>, 8);
      const bool repeats = part == 1 && kChain.split == Split::by_nibbles;
      if (lane == 0 && !repeats && line < ceil_div((step + 1) * kBits<kW>, 8)) {
        prefetch(lines, line * kStripLineBytes + kAhead);
      }
      return bytes_of_part<V>(weight_bytes<V, kW>(lines, step), kChain, part);
    };
    if constexpr (DotsByElement<V>) return gemv_by_elements<V>(a, first, weights, tile.acc);
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kPartWords<kChain>; ++i) {
      const int64_t word = (part * kPartWords<kChain> + i) % kGroupWords;
      SLANTILE_UNROLL
      for (int64_t v = 0; v < kVectors; v += 2) {
        SLANTILE_UNROLL
        for (int64_t half = 0; half < 2; ++half) {
          const Ints left = weights(2 * word + half, v);
          const Ints right = weights(2 * word + half, v + 1);
          SLANTILE_UNROLL
          for (int64_t row = 0; row < kRows; ++row) {
            const Ints of_a = splat<V>(a[row].values[half][first + word]);
            tile.acc[row][v] = V::dot(tile.acc[row][v], left, of_a);
            tile.acc[row][v + 1] = V::dot(tile.acc[row][v + 1], right, of_a);
          }
        }
      }
    }
  };
  const int64_t depth = args.b.rows;
  for (int64_t k = 0; k < depth; k += kKcWords, a += kRows) {
    const int64_t words = smaller(kKcWords, depth - k);
    float scales[kGroupsPerKc][kCols];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kStrips; ++i) {
      const int64_t strip = (col + i * gap) / kBlockWidth;
      codes[i] = b.codes + strip * b.code_stride + strip_bytes(kBits<kW>, k);
      if constexpr (kGrouped<kW>) {
        unpack_weight_scales<V>(b.scales + strip * b.scale_stride + k / kGroupWords * kBlockWidth,
                                codes[i], words / kGroupWords, scales[0] + i * kBlockWidth, kCols);
      }
    }
    tile.add_block(a, words, add_words, scales[0]);
  }
}

/// Strips follow each other in memory, so equal parts of the columns are long sequential streams.
template <class V, QuantFormat kW, Chain kChain>
static void gemv_int(const GemvArgs& args, const Strips& b) {
  with_constant<V::kIntGemvRows>(args.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    constexpr bool kWide = kGemvCols / V::kLanes * kRows <= V::kIntGemvAcc;
    constexpr int64_t kStrips = kWide ? kGemvCols / kBlockWidth : 1;
    const int64_t part = args.b.cols / kStrips;
    for (int64_t col = 0; col < part; col += kBlockWidth) {
      gemv_int_strips<V, kW, kChain, kRows, kStrips>(args, b, col, part);
    }
  });
}

}  // namespace slantile::cpu
