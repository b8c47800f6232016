#pragma once

#include <cstdint>
#include <optional>

#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

/// The most values in a query, a key or a value.
inline constexpr int64_t kLargestHead = 1024;
/// The most keys of a call that has a mask.
inline constexpr int64_t kMostMaskedKeys = int64_t{1} << 22;

struct AttentionOptions {
  /// A matrix [B, Tk] of valid keys, or a batch [B, Hq] of matrices [Tq, Tk], any of whose four
  /// sizes may be 1. It has any type. Zero hides a key; a negative value or NaN is refused.
  std::optional<ConstBatch> mask;
  bool causal = false;            ///< query i sees the keys up to Tk - Tq + i
  std::optional<int64_t> window;  ///< with `causal`, only the last so many of those
  std::optional<float> scale;     ///< 1 / sqrt(D) by default
  std::optional<float> softcap;   ///< a score s becomes softcap * tanh(s / softcap)
};

/// out = softmax(scale * q @ k^T) @ v, on the CPU.
///
/// Each operand is a strided batch with the two axes [B, heads], and is not blocked. `q` has Hq
/// matrices [Tq, D], `k` Hk matrices [Tk, D], `v` Hk matrices [Tk, Dv] and `out` Hq matrices
/// [Tq, Dv], where Hq is a multiple of Hk. `k` and `v` have the type of `q`, or one 16-bit type if
/// `q` is f32.
///
/// A query's bits follow from itself and from the keys and values that it sees, in their order. A
/// key that it does not see has no effect, and a query that sees none gives zeros.
void attention(const ConstBatch& q, const ConstBatch& k, const ConstBatch& v, const Batch& out,
               const AttentionOptions& options = {});

}  // namespace slantile
#pragma GCC visibility pop
