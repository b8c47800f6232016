#pragma once

#include <optional>

#include "cpu/gemm/gemm.hpp"

namespace slantile::cpu {

struct FloatOperands {
  const ConstBatch& a;
  const ConstBatch& b;
  const Batch& out;
  std::optional<ConstVector> bias;
  float alpha = 1;
  float beta = 0;
  /// Computes out^T = b^T @ a^T, which has the same bits. Segments then describe that product.
  bool transposed = false;
};

/// Calls `visit(part, its first row, its first column)`, in order, for the parts of a block of
/// `matrix` that are not blocked themselves. Rows and columns count from the block's corner.
template <class Visit>
void for_each_plain_part(const ConstMatrix& matrix, Range rows, Range cols, const Visit& visit) {
  const auto part_at = [&](Range range, int64_t at, Blocked axis) {
    return range.piece(at, matrix.blocked == axis ? kBlockWidth - at % kBlockWidth : range.size());
  };
  for (Range r = part_at(rows, rows.begin, Blocked::rows); !r.empty();
       r = part_at(rows, r.end, Blocked::rows)) {
    for (Range c = part_at(cols, cols.begin, Blocked::cols); !c.empty();
         c = part_at(cols, c.end, Blocked::cols)) {
      visit(matrix.block(r.begin, c.begin, r.size(), c.size()), r.begin - rows.begin,
            c.begin - cols.begin);
    }
  }
}

/// The same panels from another element on, as far as the end of its panel.
inline Panels moved(Panels panels, int64_t panel_cols, int64_t row, int64_t col) {
  panels.data +=
      row * panels.row_stride + col / panel_cols * panels.panel_stride + col % panel_cols;
  return panels;
}

KernelShape float_kernel_shape(const GemmKernels& kernels);

/// bf16, f16 and f32 operands, widened to f32 and summed by FMA.
class FloatProduct : public Product {
 public:
  FloatProduct(const GemmKernels& kernels, const FloatOperands& operands)
      : kernels_(kernels), operands_(operands) {}

  [[nodiscard]] KernelShape shape() const override { return float_kernel_shape(kernels_); }
  [[nodiscard]] ConstMatrix b_of(const Segment& segment) const override;
  void pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const override;
  void pack_b(const ConstMatrix& b, Corner corner, std::byte* to) const override;
  void multiply(const BlockProduct& product) const override { kernels_.multiply(product); }
  [[nodiscard]] bool can_stream(const ConstMatrix& b) const override;
  void stream(const StreamProduct& product, Corner /*corner*/) const override {
    kernels_.stream(product);
  }
  void finish(const Tile& part, const std::byte* sums, int64_t sums_stride) const override;
  [[nodiscard]] ConstMatrix a_memory(const Segment& segment, Range rows,
                                     Range depth) const override;
  [[nodiscard]] ConstMatrix out_memory(const Tile& part) const override;

 protected:
  [[nodiscard]] ConstMatrix a_of(int64_t entry) const;

 private:
  [[nodiscard]] Matrix out_of(int64_t entry) const;
  void widen(const ConstMatrix& from, Range rows, Range cols, const Panels& to) const;
  void finish_piece(const Tile& piece, const float* sums, int64_t sums_stride) const;

  const GemmKernels& kernels_;
  FloatOperands operands_;
};

}  // namespace slantile::cpu
