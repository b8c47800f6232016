#pragma once

#include <span>

#include "cpu/dispatch.hpp"
#include "cpu/gemm/gemm.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

/// The quantised operands of a GEMM: rows of activations, and one matrix of weights for each
/// `b_entry`. All the weights have one format and one form. The arguments must outlive this.
class IntOperands final : public GemmOperands {
 public:
  IntOperands(const Isa& isa, const ConstQuantized& x, std::span<const ConstQuantized> plain)
      : IntOperands(isa, x, plain.front().format, plain, {}) {}
  IntOperands(const Isa& isa, const ConstQuantized& x, std::span<const PackedQuantizedView> packed)
      : IntOperands(isa, x, packed.front().format, {}, packed) {}

  /// The depth that segments must have: the row length, padded to whole groups.
  [[nodiscard]] int64_t depth() const { return round_up(x_.cols, kMxBlock); }

  [[nodiscard]] const KernelShape& shape() const override { return isa_.quant->shape; }
  /// The weights as a matrix [K in words, O].
  [[nodiscard]] ConstMatrix b_of(const Segment& segment) const override;
  [[nodiscard]] ConstMatrix a_memory(const Segment& segment, Range rows,
                                     Range depth) const override;
  void pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const override;
  void pack_b(const BlockOfB& b, std::byte* to) const override;
  [[nodiscard]] bool multiply(const MicrokernelArgs& args) const override;
  [[nodiscard]] bool can_gemv(const ConstMatrix& /*b*/) const override { return plain_.empty(); }
  [[nodiscard]] bool gemv(const GemvArgs& args, const BlockOfB& b) const override;
  [[nodiscard]] std::optional<IntScales> scales(const Segment& segment) const override;

 private:
  IntOperands(const Isa& isa, const ConstQuantized& x, QuantFormat w_format,
              std::span<const ConstQuantized> plain, std::span<const PackedQuantizedView> packed)
      : isa_(isa),
        kernels_(
            isa.quant->by_formats[static_cast<size_t>(x.format)][static_cast<size_t>(w_format)]),
        x_(x),
        plain_(plain),
        packed_(packed) {}

  void pack_row(int64_t row, int64_t first, PackedIntRow& to) const;

  const Isa& isa_;
  const IntKernels& kernels_;
  const ConstQuantized& x_;
  std::span<const ConstQuantized> plain_;
  std::span<const PackedQuantizedView> packed_;
};

}  // namespace slantile::cpu
