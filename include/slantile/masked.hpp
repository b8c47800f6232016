// Products over the valid part of each batch entry. What is not valid is never read, and each valid
// element has the bits that `matmul` gives it.
#pragma once

#include <optional>

#include "slantile/plan.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

struct MaskedOptions {
  /// [B, M] of any type: the rows whose value is not zero. Negative values and NaN are errors.
  std::optional<ConstMatrix> mask;
  /// [B] integers: the first rows, columns and depth of each entry. Not with `mask`: `lengths`.
  std::optional<ConstVector> lengths;
  std::optional<ConstVector> n_lengths;
  std::optional<ConstVector> k_lengths;
  float alpha = 1;
  float beta = 0;
  bool zero_invalid = false;  ///< write zeros to the invalid part of `out` instead of leaving it
  std::optional<Plan> plan;
};

/// out[i] = alpha * (a[i] @ b[i]) + beta * out[i] on the valid part of each of B entries.
///
/// `a` and `out` have one batch axis. So has `b`, unless it is one matrix for all entries. Entries
/// of a list may differ in shape; with a mask they all have M rows.
void masked_bmm(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                const MaskedOptions& options = {});

struct GroupedOptions {
  bool zero_invalid = false;  ///< write zeros to the rows of `out` past the last group
  std::optional<Plan> plan;
};

/// The mixture-of-experts form: the next group_sizes[g] rows of `a` [T, K] times b[g] [K, N] give
/// the same rows of `out` [T, N]. The sizes are integers that sum to at most T.
void grouped_matmul(const ConstMatrix& a, const ConstBatch& b, const ConstVector& group_sizes,
                    const Matrix& out, const GroupedOptions& options = {});

}  // namespace slantile
#pragma GCC visibility pop
