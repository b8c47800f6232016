// The kernels that an instruction set provides for attention, beside those of the GEMM.
//
// All of them keep one order of summation. A query's visible keys are cut into blocks of kKeyBlock.
// For each block:
//   1. A score is the product of the query and a key, in the GEMM's order, times the scale.
//   2. A weight is exp(score - the block's largest score). For a bf16 query it is rounded to bf16.
//   3. The sum of the weights, and each sum of weights times values, is one chain over the keys.
// The blocks then join a running total in order, each side scaled by exp(its largest score - the
// larger of the two). A hidden key has the weight 0, which leaves a chain as it is. So neither the
// positions of the keys nor the other queries can show in a result.
#pragma once

#include <cstddef>
#include <cstdint>

#include "slantile/dtype.hpp"

namespace slantile::cpu {

inline constexpr int64_t kKeyBlock = 256;

/// Below every finite score, and finite itself, so that a difference from it is never NaN.
inline constexpr float kNoScore = -__FLT_MAX__;

struct ScoreOptions {
  float scale;
  float softcap;  ///< 0 for none
  bool rounds_weights;
};

// --- Many queries. They lie across the lanes, so that a maximum or a chain never crosses lanes.

inline constexpr int64_t kPanelQueries = 64;

/// One number for each query of a panel.
struct alignas(64) PerQuery {
  float of[kPanelQueries];
};

/// What the blocks so far have come to.
struct PanelTotals {
  PerQuery largest;
  PerQuery weight;
};

/// The factors with which a block joins the totals.
struct PanelFactors {
  PerQuery of_totals;
  PerQuery of_block;
};

/// Turns the products [keys][kPanelQueries] of one block into weights, in place.
struct SoftmaxArgs {
  float* scores;
  int64_t keys;
  int64_t queries;
  ScoreOptions options;
  bool pairs_weights;  ///< whether to pack the weights for AVX512-BF16
  /// Query i sees the keys from begins[i] up to ends[i]. All see those from `common_begin` up to
  /// `common_end`.
  const int32_t* begins;
  const int32_t* ends;
  int64_t common_begin;
  int64_t common_end;
  const int32_t* hidden;  ///< null, or not zero for each further pair that is hidden
};

// --- A few queries that see the same keys. Keys and values are read once, in place.

inline constexpr int64_t kFewQueries = 4;
/// `products` takes keys in multiples of this, and head sizes are multiples of half of it.
inline constexpr int64_t kKeyGroup = 32;

/// Contiguous rows of keys or values.
struct KeyRows {
  const std::byte* data;
  int64_t stride;
  int64_t count;
  int64_t size;  ///< values in a row
};

/// Rows for a kernel to prefetch as it goes, one for each row that it reads.
struct RowsAhead {
  uintptr_t address;
  int64_t stride;
};

/// What the blocks so far have come to, for one query. Its sums of values are kept apart.
struct QueryTotals {
  float largest = kNoScore;
  float weight = 0;
};

struct FewQueries {
  int64_t count;
  DType kv_type;
  const float* q;               ///< [count][kKeyBlock]
  float (*weights)[kKeyBlock];  ///< a row for each query, which holds its products at first
  float* largest;               ///< of the block, for each query
  float* weight;                ///< of the block, for each query
  float* sums;                  ///< of the block, [count][values in a row]
};

struct AttentionKernels {
  void (*softmax)(const SoftmaxArgs& args, PanelTotals& totals, PanelFactors& factors);
  /// Joins a block's sums of values, [size][kPanelQueries], to `sums`.
  void (*join)(const float* block, const PanelFactors& factors, int64_t size, int64_t queries,
               float* sums);
  /// Divides the sums by their weights. `checks` becomes NaN where a query has a NaN.
  void (*normalize)(const PanelTotals& totals, int64_t size, int64_t queries, float* sums,
                    PerQuery& checks);

  /// Writes the products with `keys` from column `first` of the weights on.
  void (*few_products)(const FewQueries& few, const KeyRows& keys, int64_t first,
                       const RowsAhead& ahead);
  void (*few_softmax)(const FewQueries& few, int64_t keys, const ScoreOptions& options);
  void (*few_values)(const FewQueries& few, const KeyRows& values, const RowsAhead& ahead);
  void (*few_join)(const FewQueries& few, int64_t size, QueryTotals* totals, float* sums);
  void (*few_normalize)(float weight, int64_t size, float* sums);
};

}  // namespace slantile::cpu
