#pragma once

#include "cpu/gemm/block.hpp"
#include "cpu/gemm/gemm.hpp"

namespace slantile::cpu {

/// The bf16, f16 or f32 operands of a GEMM. Both batches must outlive this.
class FloatOperands final : public GemmOperands {
 public:
  /// With `transposed`, the product is b^T @ a^T, which has the same bits. Segments then describe
  /// that product.
  FloatOperands(const Isa& isa, const ConstBatch& a, const ConstBatch& b, bool transposed = false)
      : block_(isa, a.first().dtype),
        left_(transposed ? b : a),
        right_(transposed ? a : b),
        transposed_(transposed) {}

  [[nodiscard]] const KernelShape& shape() const override { return block_.kernels().shape; }
  [[nodiscard]] ConstMatrix b_of(const Segment& segment) const override {
    return entry_of(right_, segment.b_entry);
  }
  [[nodiscard]] ConstMatrix a_memory(const Segment& segment, Range rows,
                                     Range depth) const override;
  void pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const override;
  void pack_b(const BlockOfB& b, std::byte* to) const override;
  [[nodiscard]] bool multiply(const MicrokernelArgs& args) const override {
    return block_.multiply(args);
  }
  [[nodiscard]] bool can_gemv(const ConstMatrix& b) const override {
    return BlockGemm::can_gemv(b);
  }
  [[nodiscard]] bool gemv(const GemvArgs& args, const BlockOfB& /*b*/) const override {
    return block_.gemv(args);
  }

 private:
  [[nodiscard]] ConstMatrix entry_of(const ConstBatch& batch, int64_t entry) const {
    return transposed_ ? batch[entry].transposed() : batch[entry];
  }

  BlockGemm block_;
  const ConstBatch& left_;
  const ConstBatch& right_;
  bool transposed_;
};

}  // namespace slantile::cpu
