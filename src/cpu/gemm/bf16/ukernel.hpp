// Native bf16 on vectors. A word of two values behaves as one f32 value with another `accumulate`,
// so the microkernels are the f32 ones, over another trait.
#pragma once

#include "cpu/ceiling/kernel.hpp"
#include "cpu/gemm/bf16/gemv.hpp"
#include "cpu/gemm/f32/ukernel.hpp"
#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

/// Makes a bf16 trait keep the order of summation of the f32 kernels.
template <class V>
struct InFmaOrder : V {
  using Vec = typename V::Vec;
  static constexpr bool kSwapsPairs = true;
  static constexpr int64_t kChainWords = kSumBlock / 2;

  SLANTILE_LOCAL Vec pair(const std::byte* even, const std::byte* odd) {
    return V::pair(odd, even);
  }
  SLANTILE_LOCAL Vec round_pair(Vec even, Vec odd) { return V::round_pair(odd, even); }
  SLANTILE_LOCAL Vec swap_halves(Vec words) {
    using Words = uint32_t __attribute__((vector_size(64)));
    return cast<Vec>(cast<Words>(words) << 16 | cast<Words>(words) >> 16);
  }
};

template <class Trait>
static constexpr GemmKernels bf16_kernels_over() {
  using V = InFmaOrder<Trait>;
  static_assert(V::kLanes == kBlockWidth && kNr<V> == kBf16Nr);
  return {.shape = float_shape(V::kMr, kNr<V>, V::kGemvRows, 2, 2),
          .word_values = 2,
          .k_step = 2,
          .k_pause = 2 * kChainWords<V>,
          .strided_nr = int64_t{V::kStridedVectors} * V::kLanes,
          // Times the +0 in `b`, this -0 leaves every sum as it is, even one of -0.
          .odd_padding = 0x8000,
          .pack_a = pack_bf16_a<V>,
          .pack_b = pack_bf16_b<V>,
          .repack_b = repack_bf16<V>,
          .ukernel = ukernel<V>,
          .ukernel_strided = ukernel_strided<V>,
          .gemv = gemv_bf16<V>,
          .scale_row = scale_row<V>,
          .count_fmas = count_fmas<V>};
}

}  // namespace slantile::cpu
