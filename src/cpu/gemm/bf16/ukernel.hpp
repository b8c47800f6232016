// Native bf16 on vectors. A word of two values behaves as one f32 value with another `accumulate`,
// so the microkernels are the f32 ones, over another trait.
#pragma once

#include "cpu/ceiling/kernel.hpp"
#include "cpu/gemm/bf16/gemv.hpp"
#include "cpu/gemm/f32/ukernel.hpp"
#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

/// Multiplies the same words with two FMAs, which keep denormals. Its tiles are smaller, to leave
/// registers for the halves.
template <class V>
struct WithFmas : V {
  using Vec = typename V::Vec;
  static constexpr int kMr = 6;
  static constexpr int kStridedAcc = 12;
  static constexpr int kStridedVectors = 3;

  SLANTILE_LOCAL Vec high(Vec words) { return cast<Vec>(cast<typename V::Ints>(words) & -0x10000); }
  SLANTILE_LOCAL Vec low(Vec words) { return cast<Vec>(cast<typename V::Ints>(words) << 16); }
  SLANTILE_LOCAL Vec accumulate(Vec acc, Vec x, Vec y) {
    return V::fma(low(x), low(y), V::fma(high(x), high(y), acc));
  }
};

template <class V>
static void ukernel_bf16(const MicrokernelArgs& args) {
  args.tiny ? ukernel<WithFmas<V>>(args) : ukernel<V>(args);
}

template <class V>
static void ukernel_strided_bf16(const StridedArgs& args) {
  args.tiny ? ukernel_strided<WithFmas<V>>(args) : ukernel_strided<V>(args);
}

template <class V>
static constexpr GemmKernels bf16_kernels_over() {
  static_assert(V::kLanes == kBlockWidth && kNr<V> == kBf16Nr);
  return {.shape = float_shape<V>(V::kMr, kNr<V>, V::kGemvRows, 2, 2),
          .word_values = 2,
          .k_step = 2,
          .k_pause = 2 * kBlockWords<V>,
          .strided_nr = int64_t{V::kStridedVectors} * V::kLanes,
          // Times the +0 in `b`, this -0 leaves every sum as it is, even one of -0.
          .odd_padding = SwapsPairs<V> ? 0x8000 : 0,
          .flushes_denormals = !SwapsPairs<V>,
          .pack_a = pack_bf16_a<V>,
          .pack_b = pack_bf16_b<V>,
          .repack_b = repack_bf16<V>,
          .ukernel = ukernel_bf16<V>,
          .ukernel_strided = ukernel_strided_bf16<V>,
          .gemv = gemv_bf16<V>,
          .scale_row = SwapsPairs<V> ? scale_row<WithFmas<V>> : scale_row<V>,
          .count_fmas = count_fmas<V>};
}

}  // namespace slantile::cpu
