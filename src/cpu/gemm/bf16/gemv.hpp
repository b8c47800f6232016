// The gemv of native bf16 on vectors.
#pragma once

#include "cpu/gemm/bf16/sweep.hpp"
#include "cpu/gemm/f32/gemv.hpp"

namespace slantile::cpu {

/// This is not inlined, because its caller's branches would make g++ keep two copies of the
/// accumulators.
template <class V, int kRows>
[[gnu::noinline]] static void continue_pair_chains(const float* a, const Patch& patch,
                                                   typename V::Vec* partial) {
  typename V::Vec acc[2 * kRows];
  SLANTILE_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) acc[i] = partial[i];
  SLANTILE_NO_UNROLL
  for (int64_t pair = 0; pair < patch.depth; ++pair) {
    const typename V::Vec of_b[2] = {load_pairs<V>(patch, pair, 0), load_pairs<V>(patch, pair, 1)};
    SLANTILE_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      acc[i] = V::accumulate(acc[i], V::broadcast(a[i / 2 * kPackedRow + pair]), of_b[i % 2]);
    }
  }
  SLANTILE_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) partial[i] = acc[i];
}

/// Pairs the rows of `b` in registers. The chains wait in L1 between sweeps.
template <class V, int kRows>
static void gemv_bf16_by_rows(const GemvArgs& args) {
  constexpr int64_t kSweep = 8;
  constexpr int64_t kStripCols = 8192 / kRows / kBf16Nr * kBf16Nr;
  typename V::Vec waiting[kStripCols / kBf16Nr][2 * kRows];
  const int64_t depth = args.b.rows / 2;
  for_each_patch(args.b, kStripCols, kSweep, [&](const Patch& patch) SLANTILE_INLINE_LAMBDA {
    typename V::Vec* partial = waiting[patch.col_in_strip / kBf16Nr];
    const int64_t in_block = patch.top % kChainWords<V>;
    const float* a = packed_word(args, patch.top);
    for (int i = 0; in_block == 0 && i < 2 * kRows; ++i) partial[i] = V::zero();
    continue_pair_chains<V, kRows>(a, patch, partial);
    if (in_block + patch.depth < kChainWords<V> && patch.top + patch.depth < depth) return;
    for (int64_t i = 0; i < int64_t{2} * kRows; ++i) {
      add_block_sum<V>(acc_row(args, i / 2) + patch.col + i % 2 * V::kLanes, partial[i],
                       args.first && patch.top < kChainWords<V>);
    }
  });
}

template <class V>
static void gemv_bf16(const GemvArgs& args) {
  GemvArgs of_pairs = args;
  of_pairs.b = as_pairs(args.b);
  with_constant<V::kGemvRows>(args.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    args.b.col_stride == Bf16::kSize ? gemv_bf16_by_rows<V, kRows>(args)
                                     : gemv_by_columns<V, F32, kRows>(of_pairs);
  });
}

}  // namespace slantile::cpu
