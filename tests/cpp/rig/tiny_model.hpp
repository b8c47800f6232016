// A small random decoder, and its logits from the public operators, one after another.
#pragma once

#include <deque>
#include <vector>

#include "rig/operand.hpp"
#include "slantile/decoder.hpp"

namespace slantile::rig {

/// It has dense blocks and experts, float and quantised layers, and every option, all at random.
class TinyModel {
 public:
  static constexpr int64_t kVocabulary = 75;

  explicit TinyModel(Random& random);

  [[nodiscard]] std::vector<int64_t> random_tokens(int64_t count) const;

  /// For every token of one sequence.
  [[nodiscard]] Values reference_logits(const std::vector<int64_t>& tokens) const;

  DecoderWeights weights;
  DType dtype;

 private:
  const Input& random_input(int64_t rows, int64_t cols, DType type, Storage storage = Storage::row);
  ConstVector random_vector(int64_t size);
  PackedQuantizedView random_packed(int64_t rows, int64_t cols, QuantFormat format);
  std::vector<LinearLayer> random_site(const std::vector<int64_t>& outputs, int64_t inputs,
                                       int64_t experts = 1);
  DecoderBlock random_block(int64_t hidden);

  [[nodiscard]] Values embedded(const std::vector<int64_t>& tokens) const;
  [[nodiscard]] Values normed(const Values& x, const ConstVector& weight) const;
  [[nodiscard]] Values projected(const Values& x, std::span<const LinearLayer> site,
                                 size_t expert = 0) const;
  [[nodiscard]] Values attended(const Values& qkv, const DecoderBlock& block) const;
  [[nodiscard]] Values mlp(const Values& x, const DecoderBlock& block, size_t expert) const;
  [[nodiscard]] Values mixed(const Values& x, const DecoderBlock& block) const;

  Random& random_;
  std::deque<Input> inputs_;
  std::vector<PackedQuantized> packed_;
};

/// The logits of one call.
Values forward(const Decoder& decoder, const std::vector<DecoderRequest>& requests);

}  // namespace slantile::rig
