#include "cpu/gemm/bf16/operands.hpp"

#include <algorithm>
#include <array>

namespace slantile::cpu {
namespace {

constexpr int64_t kWord = sizeof(float);

KernelShape pair_kernel_shape(const PairKernels& kernels) {
  return {kernels.tile_rows,  kPairPanel,        kernels.stream_rows, 2 * kSumBlock,
          kPackedRow * kWord, kSumBlock * kWord, kernels.speedup};
}

/// bf16 operands, multiplied as they are. Only the epilogue is the FMA family's.
class PairProduct final : public FloatProduct {
 public:
  PairProduct(const Isa& isa, const FloatOperands& operands)
      : FloatProduct(isa.kernels->gemm, operands), pairs_(*isa.pairs) {}

  [[nodiscard]] KernelShape shape() const override { return pair_kernel_shape(pairs_); }

  void pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const override {
    segment.for_each_run(rows, [&](int64_t entry, Range entry_rows, int64_t offset) {
      for_each_plain_part(
          a_of(entry), entry_rows, depth, [&](const ConstMatrix& part, int64_t row, int64_t k) {
            pairs_.pair_cols(part,
                             reinterpret_cast<float*>(to) + (offset + row) * kPackedRow + k / 2,
                             kPackedRow);
          });
    });
  }

  void pack_b(const ConstMatrix& b, Corner /*corner*/, std::byte* to) const override {
    const Panels panels{reinterpret_cast<float*>(to), kPairPanel, kPairPanel * kSumBlock};
    for_each_plain_part(b, {0, b.rows}, {0, b.cols},
                        [&](const ConstMatrix& part, int64_t k, int64_t col) {
                          pairs_.pair_rows(part, moved(panels, kPairPanel, k / 2, col));
                        });
    pad_pair_rows(pairs_, b.rows, b.cols, panels);
  }

  void multiply(const BlockProduct& product) const override {
    BlockProduct of_pairs = product;
    of_pairs.depth = pair_depth(pairs_, product.depth);
    pairs_.multiply(of_pairs);
  }

  /// A last step that needs padding cannot be read in place. It is packed, with as much before it
  /// as the order of summation demands.
  void stream(const StreamProduct& product, Corner corner) const override {
    const int64_t depth = product.b.rows;
    const int64_t rest = depth % (2 * pairs_.step) == 0 ? 0 : depth % (2 * pairs_.pause);
    StreamProduct in_place = product;
    in_place.b.rows -= rest;
    if (rest < depth) pairs_.stream(in_place);
    if (rest == 0) return;

    const int64_t done = (depth - rest) / 2;
    const std::byte* a =
        product.a + (done / kSumBlock * product.rows * kPackedRow + done % kSumBlock) * kWord;
    alignas(kCacheLine) std::array<std::byte, kSumBlock * kPairPanel * kWord> panel;
    for (int64_t col = 0; col < product.b.cols; col += kPairPanel) {
      pack_b(product.b.block(depth - rest, col, rest, kPairPanel), corner, panel.data());
      multiply({a,
                panel.data(),
                product.sums + col * kWord,
                product.sums_stride,
                product.rows,
                kPairPanel,
                rest,
                product.first && done == 0,
                {}});
    }
  }

 private:
  const PairKernels& pairs_;
};

}  // namespace

void pad_pair_rows(const PairKernels& kernels, int64_t rows, int64_t cols, const Panels& to) {
  const int64_t depth = pair_depth(kernels, rows);
  for (int64_t pair = ceil_div(rows, 2); pair < depth; ++pair) {
    for (int64_t col = 0; col < cols; col += kPairLanes) {
      std::fill_n(moved(to, kPairPanel, pair, col).data, kPairLanes, 0.0F);
    }
  }
}

KernelShape matmul_kernel_shape(const Isa& isa, DType a_type) {
  const PairKernels* pairs = isa.pairs_for(a_type);
  return pairs != nullptr ? pair_kernel_shape(*pairs) : float_kernel_shape(isa.kernels->gemm);
}

void run_matmul_tiles(const Context& context, const FloatOperands& operands,
                      std::span<Segment> segments, const Plan& plan) {
  const Isa& isa = context.isa;
  if (isa.pairs_for(operands.a.first().dtype) != nullptr) {
    return run_tiles(context, PairProduct(isa, operands), segments, plan);
  }
  run_tiles(context, FloatProduct(isa.kernels->gemm, operands), segments, plan);
}

}  // namespace slantile::cpu
