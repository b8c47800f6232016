#pragma once

#include <cstdint>

#include "cpu/attention/attention.hpp"
#include "cpu/attention/visibility.hpp"
#include "cpu/gemm/block.hpp"

namespace slantile::cpu {

/// Attention for one position, which is bound by reading the keys and values. It packs neither.
class FewQueryAttention {
 public:
  /// With more heads, packing pays.
  static constexpr int64_t kMostHeads = 4 * kFewQueries;

  FewQueryAttention(const Isa& isa, const AttentionProblem& problem, Carver& memory);

  /// Returns false, with nothing written, if the tile needs PanelAttention, which has the same
  /// bits.
  [[nodiscard]] bool run(const AttentionTile& tile, const Visibility& visibility);

 private:
  [[nodiscard]] bool add_block(int64_t heads, const ConstMatrix& k, const ConstMatrix& v,
                               const RowsAhead& next_keys);

  const KernelTable& kernels_;
  const AttentionProblem& problem_;
  BlockGemm gemm_;
  float* q_;
  float* weights_;
  float* block_sums_;
  float* sums_;
  QueryTotals* totals_;
  std::byte* staged_k_;
  std::byte* staged_v_;
  std::byte* last_keys_;
};

}  // namespace slantile::cpu
