// Native bf16 on vectors. A pair behaves as one f32 value with another FMA, so the microkernel and
// most of the rest are the FMA family's own bodies.
#pragma once

#include "cpu/ceiling/kernel.hpp"
#include "cpu/gemm/bf16/sweep.hpp"
#include "cpu/gemm/f32/gemv.hpp"
#include "cpu/gemm/f32/ukernel.hpp"
#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

/// Apart from its caller's branches, which would make g++ keep two copies of the sums.
template <class V, int kRows>
[[gnu::noinline]] static void continue_pair_chains(const float* a, const Patch& patch,
                                                   typename V::Vec* partial) {
  typename V::Vec sums[2 * kRows];
  SLANTILE_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) sums[i] = partial[i];
  SLANTILE_NO_UNROLL
  for (int64_t pair = 0; pair < patch.depth; ++pair) {
    const typename V::Vec of_b[2] = {load_pairs<V>(patch, pair, 0), load_pairs<V>(patch, pair, 1)};
    SLANTILE_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      sums[i] = V::accumulate(sums[i], V::broadcast(a[i / 2 * kPackedRow + pair]), of_b[i % 2]);
    }
  }
  SLANTILE_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) partial[i] = sums[i];
}

/// Pairs the rows of `b` in registers. The chains wait in L1 between sweeps.
template <class V, int kRows>
static void stream_pair_rows(const StreamProduct& product) {
  constexpr int64_t kSweep = 8;
  constexpr int64_t kStripCols = 8192 / kRows / kPairPanel * kPairPanel;
  typename V::Vec waiting[kStripCols / kPairPanel][2 * kRows];
  const int64_t depth = product.b.rows / 2;
  for_each_patch(product.b, kStripCols, kSweep, [&](const Patch& patch) SLANTILE_INLINE_LAMBDA {
    typename V::Vec* partial = waiting[patch.col_in_strip / kPairPanel];
    const int64_t in_block = patch.top % kSumBlock;
    const float* a = packed_block(product, patch.top) + in_block;
    for (int i = 0; in_block == 0 && i < 2 * kRows; ++i) partial[i] = V::zero();
    continue_pair_chains<V, kRows>(a, patch, partial);
    if (in_block + patch.depth < kSumBlock && patch.top + patch.depth < depth) return;
    for (int64_t i = 0; i < int64_t{2} * kRows; ++i) {
      add_block_sum<V>(sums_row(product, i / 2) + patch.col + i % 2 * V::kLanes, partial[i],
                       product.first && patch.top < kSumBlock);
    }
  });
}

template <class V>
static void stream_pairs(const StreamProduct& product) {
  with_constant<V::kStreamRows>(product.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    if (product.b.col_stride == Bf16::kSize) return stream_pair_rows<V, kRows>(product);
    StreamProduct of_pairs = product;
    of_pairs.b = as_pairs(product.b);
    stream_columns<V, F32, kRows>(of_pairs);
  });
}

template <class V>
static constexpr PairKernels pair_kernels_over() {
  static_assert(V::kLanes == kPairLanes && kPanelCols<V> == kPairPanel);
  return {.tile_rows = V::kTileRows,
          .stream_rows = V::kStreamRows,
          .step = 1,
          .pause = kSumBlock,
          .speedup = 2,
          .pair_rows = pair_rows<V>,
          .pair_cols = pair_cols<V>,
          .multiply = multiply<V>,
          .stream = stream_pairs<V>,
          .multiply_factor = multiply_factor<V>,
          .round_rows = round_rows<V>,
          .scale = scale_row<V>,
          .count_fmas = count_fmas<V>};
}

}  // namespace slantile::cpu
