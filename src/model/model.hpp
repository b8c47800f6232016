// A decoder's weights, checked and put in the form that the operators take.
#pragma once

#include <cstdint>
#include <vector>

#include "slantile/decoder.hpp"

namespace slantile::model {

/// A LinearLayer, as the GEMM takes it.
class Linear {
 public:
  Linear(LinearLayer layer, DType dtype);
  Linear(Linear&&) = default;
  Linear& operator=(Linear&&) = delete;
  ~Linear() = default;

  [[nodiscard]] bool is_quantized() const { return !layer_.quantized.empty(); }
  [[nodiscard]] int64_t inputs() const;
  [[nodiscard]] int64_t outputs() const;
  /// The type in which a layer with float weights takes its input.
  [[nodiscard]] DType input_type() const { return input_type_; }
  /// Whether one prepared input serves both layers.
  [[nodiscard]] bool shares_input_with(const Linear& other) const;

  /// [inputs, outputs] for each expert.
  [[nodiscard]] const ConstBatch& floats() const { return floats_; }
  [[nodiscard]] std::span<const PackedQuantizedView> quantized() const { return layer_.quantized; }
  [[nodiscard]] const InputTransform& transform() const { return layer_.transform; }
  [[nodiscard]] const std::optional<ConstVector>& bias() const { return layer_.bias; }

 private:
  LinearLayer layer_;
  ConstBatch floats_;  ///< refers to the heap memory of `layer_.weights`, which a move keeps
  DType input_type_;
};

/// Layers that take one input, and write their outputs side by side.
using Site = std::vector<Linear>;

struct Block {
  ConstVector attention_norm;
  std::optional<ConstVector> q_norm;
  std::optional<ConstVector> k_norm;
  ConstVector mlp_norm;
  int64_t window;
  Site qkv;
  Site out;
  Site gate_up;
  Site down;
  Site router_logits;  ///< empty for a dense MLP
  Router router;
};

struct Model {
  /// Throws if the weights do not make a model.
  Model(DecoderWeights weights, DType dtype);

  DecoderWeights constants;  ///< all but the blocks and the head
  DType dtype;
  int64_t hidden;
  int64_t vocabulary;
  float attention_scale;
  std::vector<Block> blocks;
  Site head;

  // The most that any block needs for one token.
  int64_t most_experts = 0;
  int64_t most_chosen = 1;
  int64_t most_inner = 0;    ///< values of the MLP's inner layer, for all the chosen experts
  int64_t widest_input = 0;  ///< of one row of a layer
};

}  // namespace slantile::model
