#include "model/fingerprint.hpp"

#include <algorithm>
#include <cstring>

#include "base/math.hpp"
#include "ops/checks/views.hpp"

namespace slantile::model {
namespace {

class Fingerprint {
 public:
  [[nodiscard]] uint64_t value() const { return digest_; }

  template <class... Parts>
  void add_all(const Parts&... parts) {
    (add(parts), ...);
  }

 private:
  void add_bytes(const void* bytes, int64_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, static_cast<size_t>(count));
    digest_ = digest_with(digest_, word);
  }

  template <class Number>
  requires std::is_scalar_v<Number>
  void add(Number number) { add_bytes(&number, sizeof number); }

  template <class T>
  void add(const std::optional<T>& maybe) {
    add(maybe.has_value());
    if (maybe) add(*maybe);
  }

  template <class T>
  void add(const std::vector<T>& all) {
    for (const T& each : all) add(each);
  }

  void add(const ConstMatrix& matrix) {
    add_all(matrix.dtype, matrix.rows, matrix.cols);
    for (int64_t col = 0; matrix.rows > 0 && col < matrix.cols; ++col)
      add_bytes(matrix.at(0, col), size_of(matrix.dtype));
  }

  void add(const ConstVector& vector) { add(ops::as_row(vector)); }

  void add(const PackedQuantizedView& weight) {
    constexpr int64_t kMostBytes = 1024;
    const int64_t bytes = std::min(packed_code_bytes(weight.format, 1, weight.cols), kMostBytes);
    add_all(weight.format, weight.rows, weight.cols,
            ConstVector::contiguous(weight.codes, DType::u8, bytes),
            ConstVector::contiguous(weight.scales, DType::u8, kBlockWidth));
  }

  void add(const LinearLayer& layer) {
    const InputTransform& input = layer.transform;
    add_all(layer.weights, layer.quantized, layer.bias);
    if (!layer.quantized.empty())
      add_all(input.p1, input.p2, input.format, input.clip_ratio, input.dst_max);
  }

  void add(const Router& router) {
    add_all(router.weight, router.chosen, router.softmax_first, router.renormalises);
  }

  void add(const QuantizedEmbedding& embedding) {
    add_all(embedding.table, embedding.p1, embedding.p2, embedding.scale);
  }

  void add(const DecoderBlock& block) {
    add_all(block.attention_norm, block.qkv, block.q_norm, block.k_norm, block.window, block.out,
            block.mlp_norm, block.gate_up, block.down, block.router);
  }

  uint64_t digest_ = 0;
};

}  // namespace

uint64_t fingerprint_of(const DecoderWeights& weights, DType dtype) {
  Fingerprint fingerprint;
  if (!weights.quantized_embedding) fingerprint.add_all(weights.embedding);
  fingerprint.add_all(
      dtype, weights.quantized_embedding, weights.blocks, weights.final_norm, weights.head,
      weights.heads, weights.kv_heads, weights.head_size, weights.context, weights.rope.frequencies,
      weights.rope.scale, weights.activation, weights.eps, weights.attention_scale,
      weights.embedding_multiplier, weights.residual_multiplier, weights.logits_divisor);
  return fingerprint.value();
}

}  // namespace slantile::model
