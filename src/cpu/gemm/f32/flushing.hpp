// FMAs that flush denormals exactly as x86 does, for processors whose own mode differs or that have
// none. They run in the default floating-point mode.
#pragma once

#include "cpu/gemm/f32/ukernel_strided.hpp"

namespace slantile::cpu {

template <class V>
struct Flushing : V {
  using Vec = typename V::Vec;
  using Ints = typename V::Ints;
  static constexpr int kMr = 2;
  static constexpr int kStridedAcc = 6;
  static constexpr int kStridedVectors = 3;
  static constexpr bool kByElement = false;

  /// `value`, or a zero of its sign where `measure` is below `limit` in magnitude.
  static Vec zero_below(Vec value, Vec measure, float limit) {
    const Ints small = (cast<Ints>(measure) & INT32_MAX) < cast<int32_t>(limit);
    return cast<Vec>(cast<Ints>(value) & ~(small & INT32_MAX));
  }
  static Vec flushed(Vec value) { return zero_below(value, value, 0x1p-126F); }

  /// A sum of two numbers is exact if it is that small, so rounding plays no part.
  static Vec add(Vec x, Vec y) { return flushed(x + y); }

  /// x86 flushes a result that is below 2^-126 after rounding to 24 bits. Twice the result is still
  /// normal near that limit, and so has that rounding.
  static Vec accumulate(Vec acc, Vec x, Vec y) {
    x = flushed(x);
    y = flushed(y);
    return zero_below(V::fma(x, y, acc), V::fma(x + x, y, acc + acc), 0x1p-125F);
  }
};

template <class V>
static constexpr GemmKernels flushing_kernels_over() {
#if defined(__x86_64__)
  return {};
#else
  return {.ukernel = ukernel<Flushing<V> >,
          .ukernel_strided = ukernel_strided<Flushing<V> >,
          .scale_row = scale_row<Flushing<V> >};
#endif
}

}  // namespace slantile::cpu
