// The integer gemv, which reads packed weights in place and unpacks them in registers.
#pragma once

#include "cpu/gemm/int/tile.hpp"

namespace slantile::cpu {

/// Rows that do not all fit the registers take several passes over each strip. The first reads it
/// from L2, and each pass prefetches its share of the next strip, so that memory is never idle.
struct GemvPass {
  int64_t row;    ///< its first
  int64_t ahead;  ///< from the start of a strip to the first line that it prefetches
  int64_t step;   ///< bytes by which that line advances with each group
};

/// kStrips strips, the first at `col` and the others `gap` columns apart, over the whole depth.
template <class V, QuantFormat kW, IntChain kChain, int kRows, int64_t kStrips>
SLANTILE_NO_SPILL static void gemv_int_strips(const GemvArgs& args, const Strips& b, int64_t col,
                                              int64_t gap, const GemvPass& pass) {
  using Ints = typename V::Ints;
  constexpr int64_t kCols = kStrips * kBlockWidth;
  constexpr int kVectors = kCols / V::kLanes;
  IntTile<V, kGrouped<kW>, kChain, kRows, kVectors> tile;
  tile.totals = args.acc + (pass.row * args.acc_stride + col) * F32::kSize;
  tile.stride = args.acc_stride * F32::kSize;
  tile.strip_stride = gap * F32::kSize;
  tile.is_first = args.first;

  const auto* a = reinterpret_cast<const PackedIntRow*>(args.a) + pass.row;
  const int64_t ahead_step = pass.step;
  int64_t ahead = pass.ahead;
  const std::byte* starts[kStrips];
  SLANTILE_UNROLL
  for (int64_t i = 0; i < kStrips; ++i)
    starts[i] = b.codes + (col + i * gap) / kBlockWidth * b.code_stride;
  const std::byte* codes[kStrips];
  const auto add_words = [&](int64_t first, int64_t part) SLANTILE_INLINE_LAMBDA {
    if (part == 0) ahead += ahead_step;
    const auto weights = [&](int64_t step, int64_t v) SLANTILE_INLINE_LAMBDA {
      const int64_t lane = v * V::kLanes % kBlockWidth;
      const std::byte* lines =
          codes[v * V::kLanes / kBlockWidth] + strip_bytes(kBits<kW>, first) + lane * kWordBytes;
      // The first step that reads a line prefetches for it.
      const int64_t line = ceil_div(step * kBits<kW>, 8);
      const bool repeats = part == 1 && kChain.split == Split::by_nibbles;
      if (lane == 0 && !repeats && line < ceil_div((step + 1) * kBits<kW>, 8)) {
        prefetch(starts[v * V::kLanes / kBlockWidth], line * kStripLineBytes + ahead);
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
  for (int64_t k = 0; k < depth; k += kKcWords, a += args.rows) {
    const int64_t words = smaller(kKcWords, depth - k);
    float scales[kGroupsPerKc][kCols];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kStrips; ++i) {
      const int64_t strip = (col + i * gap) / kBlockWidth;
      codes[i] = starts[i] + strip_bytes(kBits<kW>, k);
      if constexpr (kGrouped<kW>) {
        unpack_weight_scales<V>(b.scales + strip * b.scale_stride + k / kGroupWords * kBlockWidth,
                                codes[i], words / kGroupWords, scales[0] + i * kBlockWidth, kCols);
      }
    }
    tile.add_block(a, words, add_words, scales[0]);
  }
}

/// Strips follow each other in memory, so the two halves of the columns are long sequential
/// streams.
template <class V, QuantFormat kW, IntChain kChain>
static void gemv_int(const GemvArgs& args, const Strips& b) {
  constexpr int64_t kBytesAhead = V::kLanes < 16 ? 2048 : 4096;
  const int64_t passes = ceil_div(args.rows, V::kIntGemvRows);
  const int64_t step = strip_bytes(kBits<kW>, kGroupWords) / passes;
  const int64_t share = strip_bytes(kBits<kW>, args.b.rows) / passes;
  const int64_t half = args.b.cols / 2;
  for (int64_t at = 0; at < kBytesAhead; at += kCacheLine) {
    prefetch(b.codes, at);
    prefetch(b.codes, half / kBlockWidth * b.code_stride + at);
  }
  for (int64_t col = 0; col < half; col += kBlockWidth) {
    GemvPass pass{0, passes == 1 ? kBytesAhead : b.code_stride, step};
    for (; pass.row < args.rows; pass.ahead += share) {
      const int64_t height = next_tile_size(args.rows - pass.row, V::kIntGemvRows);
      with_constant<V::kIntGemvRows>(height, [&](auto rows) SLANTILE_INLINE_LAMBDA {
        constexpr int kRows = decltype(rows)::value;
        constexpr int64_t kStrips = kGemvCols / V::kLanes * kRows <= V::kIntGemvAcc ? 2 : 1;
        for (int64_t i = 0; i < 2; i += kStrips)
          gemv_int_strips<V, kW, kChain, kRows, kStrips>(args, b, col + i * half, half, pass);
      });
      pass.row += height;
    }
  }
}

}  // namespace slantile::cpu
