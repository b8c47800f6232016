// Attention on the CPU. kernels.hpp has the order of summation.
//
// A task is a tile: some positions of one sequence, in the query heads that share a key head. The
// tile finds the keys that any of its queries sees (visibility.hpp), and goes through them a block
// at a time, with the GEMM's microkernel (panels.hpp) or, for a single position, in place
// (few_queries.hpp). No scratch grows with the number of queries, and only a mask's with the keys.
#pragma once

#include <cstdint>

#include "base/function_ref.hpp"
#include "base/math.hpp"
#include "cpu/attention/kernels.hpp"
#include "runtime/context.hpp"
#include "slantile/view.hpp"

namespace slantile::cpu {

/// One matrix for each head.
template <class Byte>
struct BasicHeads {
  BasicMatrix<Byte> first;
  int64_t stride = 0;

  BasicMatrix<Byte> operator[](int64_t head) const {
    BasicMatrix<Byte> matrix = first;
    if (!matrix.empty()) matrix.data += head * stride;
    return matrix;
  }
};
using Heads = BasicHeads<std::byte>;
using ConstHeads = BasicHeads<const std::byte>;

struct AttentionSequence {
  ConstHeads q;
  ConstHeads k;
  ConstHeads v;
  Heads out;
  ConstHeads mask{};  ///< [Tq, Tk] for each query head, with strides of 0 where it is broadcast
};

/// How much a mask can differ within a sequence.
enum class MaskKind : uint8_t { none, by_key, by_query, by_head };

/// What the sequences of a call have in common.
struct AttentionProblem {
  int64_t sequences;
  int64_t most_queries;
  int64_t most_keys;
  int64_t q_heads;
  int64_t kv_heads;
  int64_t qk_size;
  int64_t v_size;
  DType q_type;
  DType kv_type;
  MaskKind mask;
  bool causal;
  int64_t window;  ///< at least `most_keys` if there is none
  float scale;
  float softcap;  ///< 0 for none

  [[nodiscard]] int64_t group() const { return q_heads / kv_heads; }
  [[nodiscard]] ScoreOptions scores() const { return {scale, softcap, q_type == DType::bf16}; }
};

/// Some positions of some query heads that share a key head. Its queries are numbered by position,
/// and then by head.
struct AttentionTile {
  const AttentionSequence& sequence;
  Range positions;
  Range heads;
  int64_t kv_head;

  [[nodiscard]] int64_t queries() const { return positions.size() * heads.size(); }
};

/// The arguments have been checked, and the output is not empty.
void attention(const Context& context, const AttentionProblem& problem,
               FunctionRef<AttentionSequence(int64_t)> sequence_at);

}  // namespace slantile::cpu
