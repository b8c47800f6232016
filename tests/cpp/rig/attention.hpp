// One description of an attention call, with its data and a float64 reference.
#pragma once

#include <optional>
#include <vector>

#include "rig/operand.hpp"
#include "slantile/attention.hpp"

namespace slantile::rig {

/// The heads of all sequences lie one above the other in each matrix.
struct Attention {
  int64_t batch = 1;
  int64_t q_heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  DType q_type = DType::f32;
  DType kv_type = DType::f32;
  DType out_type = DType::f32;
  DType mask_type = DType::boolean;
  Storage storage = Storage::row;
  Values q;
  Values k;
  Values v;
  /// Without `mask_sizes`, this is [batch, keys]. It is empty if there is no mask.
  Values mask;
  std::optional<std::array<int64_t, 4>> mask_sizes;
  AttentionOptions options;  ///< all but the mask

  /// The rows of `k` and `v` that a row of `q` sees.
  [[nodiscard]] std::vector<int64_t> visible(int64_t row) const;

  /// The call for that row of `q` alone, with only the keys that it sees.
  [[nodiscard]] Attention alone(int64_t row) const;

  /// Runs the call in guarded memory.
  [[nodiscard]] Values run() const;

  /// Whether `got` is that row's float64 result, up to the rounding that the types imply.
  [[nodiscard]] testing::AssertionResult close_to_float64(int64_t row, const Values& got) const;
};

/// Any types, layouts, masks and options, with sizes up to these.
Attention random_attention(Random& random, int64_t most_queries, int64_t most_keys);

/// A tall matrix as [batch, heads] shorter ones.
template <class Byte>
BasicBatch<Byte> as_heads(const BasicMatrix<Byte>& tall, int64_t batch, int64_t heads) {
  BasicMatrix<Byte> first = tall;
  first.rows = tall.rows / (batch * heads);
  const int64_t stride = first.rows * tall.row_stride;
  return {first, {{batch, heads * stride}, {heads, stride}}};
}

}  // namespace slantile::rig
