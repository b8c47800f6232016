#pragma once

#include <optional>

#include "cpu/gemm/kernels.hpp"
#include "schedule/segment.hpp"

namespace slantile::cpu {

/// The scales that turn integer accumulators into values. Rows are those of the entry of `a`.
struct IntScales {
  ConstVector rows;
  ConstVector cols;
};

/// What a GEMM does with its finished accumulators:
///   out = fma(beta, addend, act(gate) * fma(alpha, acc, bias)), rounded once.
/// `gate` and `addend` have the type and shape of `out`, and either may be `out` itself.
struct Epilogue {
  const Batch& out;
  std::optional<ConstVector> bias{};
  float alpha = 1;                       ///< integer accumulators take their IntScales instead
  float beta = 0;                        ///< with 0, the addend is not read
  const ConstBatch* residual = nullptr;  ///< the addend; without one, it is the old `out`
  const ConstBatch* gate = nullptr;
  Activation activation = Activation::silu;
  bool transposed = false;  ///< whether the accumulators are those of out^T

  /// Writes `part` of the output. `acc` starts at its first row and column.
  void apply(const KernelTable& kernels, const Tile& part, const std::byte* acc, int64_t acc_stride,
             const std::optional<IntScales>& scales) const;

  /// The output that `apply` will write, or its first run of rows, for prefetching.
  [[nodiscard]] ConstMatrix out_memory(const Tile& part) const;
};

}  // namespace slantile::cpu
