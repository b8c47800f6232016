// Native bf16 on tiles. A row alone goes through the same instruction as a batch does, since
// nothing else has its order of summation.
#pragma once

#include "cpu/gemm/amx/tiles.hpp"
#include "cpu/gemm/bf16/sweep.hpp"
#include "cpu/gemm/f32/gemv.hpp"
#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

static constexpr auto kIdle = [](const Square& /*square*/, int64_t /*step*/) {};

template <class T>
static void multiply_pair_tiles(const BlockProduct& product) {
  multiply_block<T, Bf16>(product, kPackedRow * kPairBytes, kSumBlock * kPairBytes,
                          product.depth / kTileSide);
}

template <class T>
static void multiply_factor_tiles(const FactorProduct& product) {
  multiply_squares<T, Bf16>(
      {reinterpret_cast<const std::byte*>(product.a), product.a_stride * kPairBytes,
       reinterpret_cast<const std::byte*>(product.b), product.b_stride * kPairBytes,
       reinterpret_cast<std::byte*>(product.out), product.out_stride * F32::kSize,
       product.depth / kTileSide, true},
      product.rows, product.pads_out ? round_up(product.cols, kTileSide) : product.cols,
      kSquareSide * kPairBytes, kIdle);
}

/// Contiguous columns are already what the unit wants as its left operand. So this computes the
/// transposed product, and `b` goes from memory to the tiles untouched. Each row of a tile takes
/// its own run of adjacent columns, one after another, and so reads one long sequential stream.
template <class T>
static void stream_tile_columns(const StreamProduct& product) {
  constexpr int64_t kStagedPairs = 16384;
  constexpr int64_t kAhead = 6 * kCacheLine;
  const int64_t rows = product.rows;
  const int64_t spacing = product.b.cols / kSquareSide;
  const int64_t stride = spacing * product.b.col_stride;
  const int64_t span = kStagedPairs / rows / kTileSide * kTileSide;
  const auto fetch = [&](const Square& square, int64_t step) SLANTILE_INLINE_LAMBDA {
    uintptr_t line = reinterpret_cast<uintptr_t>(square.a) +
                     static_cast<uintptr_t>(step * kTileRowBytes + kAhead);
    _Pragma("GCC unroll 8") for (int64_t i = 0; i < kSquareSide; ++i) {
      prefetch_to_l2(line);
      line += static_cast<uintptr_t>(stride);
    }
  };
  alignas(kCacheLine) float a_transposed[kStagedPairs];
  alignas(kCacheLine) float sums[kSquareSide][kTileSide];
  configure_square<T>(kSquareSide, rows);
  for (int64_t top = 0; top < product.b.rows / 2; top += span) {
    const int64_t depth = smaller(span, product.b.rows / 2 - top);
    for (int64_t pair = 0; pair < depth; ++pair) {
      const float* a = packed_block(product, top + pair) + (top + pair) % kSumBlock;
      for (int64_t row = 0; row < rows; ++row)
        a_transposed[pair * rows + row] = a[row * kPackedRow];
    }
    const bool first = product.first && top == 0;
    for (int64_t turn = 0; turn < spacing; ++turn) {
      for (int64_t row = 0; !first && row < rows; ++row) {
        const float* totals = sums_row(product, row) + turn;
        for (int64_t i = 0; i < kSquareSide; ++i) sums[i][row] = totals[i * spacing];
      }
      multiply_square<T, Bf16, true, false>(
          {product.b.data + (turn * product.b.col_stride + top * kPairBytes), stride,
           reinterpret_cast<const std::byte*>(a_transposed), rows * kPairBytes,
           reinterpret_cast<std::byte*>(sums), kTileRowBytes, depth / kTileSide, first},
          fetch);
      for (int64_t row = 0; row < rows; ++row) {
        float* totals = sums_row(product, row) + turn;
        for (int64_t i = 0; i < kSquareSide; ++i) totals[i * spacing] = sums[i][row];
      }
    }
  }
  T::release();
}

/// Contiguous rows are paired into L1, a step at a time. A tile cannot load what is still on its
/// way there, so each step is multiplied only after the next has been paired.
template <class V, class T>
static void stream_tile_rows(const StreamProduct& product) {
  alignas(kCacheLine) float staged[2][kTileSide][kPairPanel];
  int turn = 0;
  Square waiting{};
  const auto multiply_waiting = [&]() SLANTILE_INLINE_LAMBDA {
    if (waiting.steps > 0) multiply_square<T, Bf16, false, true>(waiting, kIdle);
  };
  configure_square<T>(product.rows, kPairPanel);
  const int64_t strip_cols = 8192 / product.rows / kPairPanel * kPairPanel;
  for_each_patch(product.b, strip_cols, kTileSide, [&](const Patch& patch) SLANTILE_INLINE_LAMBDA {
    auto& pairs = staged[turn ^= 1];
    _Pragma("GCC unroll 4") for (int64_t pair = 0; pair < kTileSide; ++pair) {
      V::store(pairs[pair], load_pairs<V>(patch, pair, 0));
      V::store(pairs[pair] + V::kLanes, load_pairs<V>(patch, pair, 1));
    }
    multiply_waiting();
    const float* a = packed_block(product, patch.top) + patch.top % kSumBlock;
    waiting = {reinterpret_cast<const std::byte*>(a),
               kPackedRow * kPairBytes,
               reinterpret_cast<const std::byte*>(pairs),
               kPairPanel * kPairBytes,
               product.sums + patch.col * F32::kSize,
               product.sums_stride * F32::kSize,
               1,
               product.first && patch.top == 0};
  });
  multiply_waiting();
  T::release();
}

template <class V, class T>
static void stream_pair_tiles(const StreamProduct& product) {
  if (product.b.col_stride == Bf16::kSize) return stream_tile_rows<V, T>(product);
  stream_tile_columns<T>(product);
}

template <class T>
static double count_tile_fmas(int64_t rounds, float one) {
  return count_tile_products<T, Bf16>(rounds, one);
}

/// A product of one pair has the same value on vectors, so `scale` needs no tiles.
template <class V, class T>
static constexpr PairKernels tile_pair_kernels_over() {
  return {.tile_rows = kSquareSide,
          .stream_rows = kTileSide,
          .step = kTileSide,
          .pause = kTileSide,
          .speedup = 16,
          .pair_rows = pair_rows<V>,
          .pair_cols = pair_cols<V>,
          .multiply = multiply_pair_tiles<T>,
          .stream = stream_pair_tiles<V, T>,
          .multiply_factor = multiply_factor_tiles<T>,
          .round_rows = round_rows<V>,
          .scale = scale_row<V>,
          .count_fmas = count_tile_fmas<T>};
}

}  // namespace slantile::cpu
