// The innermost level of the floating-point GEMM: packing one block of each operand, and
// multiplying the packed blocks on the calling thread. The driver in gemm.hpp builds its tiles from
// these calls. FlatQuant and attention, whose matrices fit the cache, make them directly.
#pragma once

#include "base/math.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/gemm/kernels.hpp"

namespace slantile::cpu {

/// A stride for packed rows of `words`. It is an odd number of cache lines, so that a column
/// spreads over all the cache sets.
constexpr int64_t padded_stride(int64_t words) {
  constexpr int64_t kLineWords = kCacheLine / sizeof(float);
  return (ceil_div(words, kLineWords) | 1) * kLineWords;
}

class BlockGemm {
 public:
  /// The type of `a` decides between FMAs and native bf16.
  BlockGemm(const Isa& isa, DType a_type)
      : kernels_(a_type == DType::bf16 && isa.bf16 != nullptr ? *isa.bf16 : isa.kernels->gemm) {}

  [[nodiscard]] const GemmKernels& kernels() const { return kernels_; }

  /// The words that hold `depth` values of K, with their padding.
  [[nodiscard]] int64_t words(int64_t depth) const {
    // The step is a power of two, and a division would show in the time of a small product.
    return word_at((depth + kernels_.k_step - 1) & -kernels_.k_step);
  }

  /// The word that holds value `k` of K.
  [[nodiscard]] int64_t word_at(int64_t k) const { return k >> (kernels_.word_values - 1); }

  /// Packs `rows` x `depth` of `a`, in any layout, to rows that are `stride` words apart.
  HasTiny pack_a(const ConstMatrix& a, Range rows, Range depth, float* to, int64_t stride) const;
  HasTiny pack_a(const ConstMatrix& a, float* to, int64_t stride) const {
    return pack_a(a, {0, a.rows}, {0, a.cols}, to, stride);
  }

  /// Packs `b`, in any layout, to panels or to rows that are `stride` words apart.
  [[nodiscard]] HasTiny pack_b(const ConstMatrix& b, const Panels& to) const;
  HasTiny pack_b(const ConstMatrix& b, float* to, int64_t stride) const {
    return pack_b(b, {to, stride, kernels_.shape.nr});
  }

  [[nodiscard]] HasTiny repack_b(const RepackArgs& args) const;

  /// Here `args.depth` counts values.
  void multiply(MicrokernelArgs args) const {
    args.depth = words(args.depth);
    kernels_.ukernel(args);
  }
  void multiply(StridedArgs args) const {
    args.depth = words(args.depth);
    kernels_.ukernel_strided(args);
  }

  /// Whether `gemv` can read this matrix in place.
  static bool can_gemv(const ConstMatrix& b);
  [[nodiscard]] HasTiny gemv(const GemvArgs& args) const;

 private:
  void pad_b(int64_t rows, int64_t cols, const Panels& to) const;

  const GemmKernels& kernels_;
};

}  // namespace slantile::cpu
