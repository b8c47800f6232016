#pragma once

#include <span>

#include "cpu/dispatch.hpp"
#include "cpu/gemm/gemm.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

/// Chooses the rows of the activations that a product takes, so that they need not be copied.
struct RowGather {
  std::span<const int64_t> rows;  ///< for each row of the product; if empty, all rows in order
  std::span<const float> scales;  ///< of those rows, unless the format has group scales
};

/// The quantised operands of a GEMM: rows of activations, and one matrix of weights for each
/// `b_entry`. All the weights have one format and one form. The arguments must outlive this.
class IntOperands final : public GemmOperands {
 public:
  IntOperands(const Isa& isa, const ConstQuantized& x, std::span<const ConstQuantized> plain,
              RowGather gather = {})
      : IntOperands(isa, x, plain.front().format, plain, {}, gather) {}
  IntOperands(const Isa& isa, const ConstQuantized& x, std::span<const PackedQuantizedView> packed,
              RowGather gather = {})
      : IntOperands(isa, x, packed.front().format, {}, packed, gather) {}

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
              std::span<const ConstQuantized> plain, std::span<const PackedQuantizedView> packed,
              RowGather gather)
      : isa_(isa),
        kernels_(
            isa.quant->by_formats[static_cast<size_t>(x.format)][static_cast<size_t>(w_format)]),
        x_(x),
        plain_(plain),
        packed_(packed),
        gather_(gather) {}

  void pack_row(int64_t row, int64_t first, PackedIntRow& to) const;

  const Isa& isa_;
  const IntKernels& kernels_;
  const ConstQuantized& x_;
  std::span<const ConstQuantized> plain_;
  std::span<const PackedQuantizedView> packed_;
  RowGather gather_;
};

}  // namespace slantile::cpu
