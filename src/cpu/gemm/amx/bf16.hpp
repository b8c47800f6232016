// Native bf16 on AMX's tiles, which has an order of summation of its own. K is cut into steps of 32
// values. In each, the even and the odd values make two chains from +0, whose sum joins the total.
// Denormals are flushed. The gemv uses the same instruction, since nothing else has that order.
#pragma once

#include "cpu/gemm/amx/tiles.hpp"
#include "cpu/gemm/bf16/sweep.hpp"
#include "cpu/gemm/f32/gemv.hpp"
#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

static constexpr auto kNoPrefetch = [](const Square& /*square*/, int64_t /*step*/) {};

template <class T>
static void ukernel_amx_bf16(const MicrokernelArgs& args) {
  multiply_block<T, Bf16>(args, kPackedRow * kPairBytes, kPackedWords * kPairBytes,
                          args.depth / kTileSide);
}

template <class T>
static void ukernel_strided_amx(const StridedArgs& args) {
  multiply_squares<T, Bf16>({reinterpret_cast<const std::byte*>(args.a), args.a_stride * kPairBytes,
                             reinterpret_cast<const std::byte*>(args.b), args.b_stride * kPairBytes,
                             reinterpret_cast<std::byte*>(args.out), args.out_stride * F32::kSize,
                             args.depth / kTileSide, true},
                            args.rows, args.pads_out ? round_up(args.cols, kTileSide) : args.cols,
                            kSquareSide * kPairBytes, kNoPrefetch);
}

/// Contiguous columns are already what the unit wants as its left operand. So this computes the
/// transposed product, and `b` goes from memory to the tiles untouched. Each row of a tile takes
/// its own run of adjacent columns, one after another, and so reads one long sequential stream.
template <class T>
static void gemv_amx_by_columns(const GemvArgs& args) {
  constexpr int64_t kStagedPairs = 16384;
  constexpr int64_t kAhead = 6 * kCacheLine;
  const int64_t rows = args.rows;
  const int64_t spacing = args.b.cols / kSquareSide;
  const int64_t stride = spacing * args.b.col_stride;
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
  alignas(kCacheLine) float acc[kSquareSide][kTileSide];
  configure_square<T>(kSquareSide, rows);
  for (int64_t top = 0; top < args.b.rows / 2; top += span) {
    const int64_t depth = smaller(span, args.b.rows / 2 - top);
    for (int64_t pair = 0; pair < depth; ++pair) {
      const float* a = packed_word(args, top + pair);
      for (int64_t row = 0; row < rows; ++row)
        a_transposed[pair * rows + row] = a[row * kPackedRow];
    }
    const bool first = args.first && top == 0;
    for (int64_t turn = 0; turn < spacing; ++turn) {
      for (int64_t row = 0; !first && row < rows; ++row) {
        const float* totals = acc_row(args, row) + turn;
        for (int64_t i = 0; i < kSquareSide; ++i) acc[i][row] = totals[i * spacing];
      }
      multiply_square<T, Bf16, true, false>(
          {args.b.data + (turn * args.b.col_stride + top * kPairBytes), stride,
           reinterpret_cast<const std::byte*>(a_transposed), rows * kPairBytes,
           reinterpret_cast<std::byte*>(acc), kTileRowBytes, depth / kTileSide, first},
          fetch);
      for (int64_t row = 0; row < rows; ++row) {
        float* totals = acc_row(args, row) + turn;
        for (int64_t i = 0; i < kSquareSide; ++i) totals[i * spacing] = acc[i][row];
      }
    }
  }
  T::release();
}

/// Contiguous rows are paired into L1, a step at a time. A tile cannot load what is still on its
/// way there, so each step is multiplied only after the next has been paired.
template <class V, class T>
static void gemv_amx_by_rows(const GemvArgs& args) {
  alignas(kCacheLine) float staged[2][kTileSide][kBf16Nr];
  int turn = 0;
  Square waiting{};
  const auto multiply_waiting = [&]() SLANTILE_INLINE_LAMBDA {
    if (waiting.steps > 0) multiply_square<T, Bf16, false, true>(waiting, kNoPrefetch);
  };
  configure_square<T>(args.rows, kBf16Nr);
  const int64_t strip_cols = 8192 / args.rows / kBf16Nr * kBf16Nr;
  for_each_patch(args.b, strip_cols, kTileSide, [&](const Patch& patch) SLANTILE_INLINE_LAMBDA {
    auto& pairs = staged[turn ^= 1];
    _Pragma("GCC unroll 4") for (int64_t pair = 0; pair < kTileSide; ++pair) {
      V::store(pairs[pair], load_pairs<V>(patch, pair, 0));
      V::store(pairs[pair] + V::kLanes, load_pairs<V>(patch, pair, 1));
    }
    multiply_waiting();
    const float* a = packed_word(args, patch.top);
    waiting = {reinterpret_cast<const std::byte*>(a),
               kPackedRow * kPairBytes,
               reinterpret_cast<const std::byte*>(pairs),
               kBf16Nr * kPairBytes,
               args.acc + patch.col * F32::kSize,
               args.acc_stride * F32::kSize,
               1,
               args.first && patch.top == 0};
  });
  multiply_waiting();
  T::release();
}

template <class V, class T>
static void gemv_amx(const GemvArgs& args) {
  args.b.col_stride == Bf16::kSize ? gemv_amx_by_rows<V, T>(args) : gemv_amx_by_columns<T>(args);
}

template <class T>
static double count_amx_fmas(int64_t rounds, float one) {
  return count_tile_products<T, Bf16>(rounds, one);
}

/// A product of one pair has the same value on vectors, so `scale_row` needs no tiles.
template <class V, class T>
static constexpr GemmKernels amx_bf16_kernels_over() {
  return {.shape = float_shape(kSquareSide, kBf16Nr, kTileSide, 2, 16),
          .word_values = 2,
          .k_step = 2 * kTileSide,
          .k_pause = 2 * kTileSide,
          .strided_nr = 2 * kSquareSide,
          .pack_a = pack_bf16_a<V>,
          .pack_b = pack_bf16_b<V>,
          .repack_b = repack_bf16<V>,
          .ukernel = ukernel_amx_bf16<T>,
          .ukernel_strided = ukernel_strided_amx<T>,
          .gemv = gemv_amx<V, T>,
          .scale_row = scale_row<V>,
          .count_fmas = count_amx_fmas<T>};
}

}  // namespace slantile::cpu
