#include "model/model.hpp"

#include <algorithm>

#include "format/floats.hpp"
#include "model/checks.hpp"
#include "ops/attention.hpp"

namespace slantile::model {
namespace {

ConstBatch transposed_list(std::vector<ConstMatrix>& weights) {
  for (ConstMatrix& weight : weights) weight = weight.transposed();
  return ConstBatch::list(weights);
}

bool same_view(const ConstMatrix& x, const ConstMatrix& y) {
  return x.data == y.data && x.rows == y.rows && x.row_stride == y.row_stride &&
         x.col_stride == y.col_stride;
}

Site site_of(std::vector<LinearLayer> layers, DType dtype) {
  Site site;
  for (LinearLayer& layer : layers) site.emplace_back(std::move(layer), dtype);
  return site;
}

}  // namespace

Linear::Linear(LinearLayer layer, DType dtype)
    : layer_(std::move(layer)),
      floats_(transposed_list(layer_.weights)),
      input_type_(!is_quantized() && floats_.first().dtype == dtype ? dtype : DType::f32) {}

int64_t Linear::inputs() const {
  return is_quantized() ? layer_.quantized.front().cols : floats_.first().rows;
}

int64_t Linear::outputs() const {
  return is_quantized() ? layer_.quantized.front().rows : floats_.first().cols;
}

bool Linear::shares_input_with(const Linear& other) const {
  if (is_quantized() != other.is_quantized()) return false;
  if (!is_quantized()) return input_type_ == other.input_type_;
  const InputTransform& x = transform();
  const InputTransform& y = other.transform();
  return same_view(x.p1, y.p1) && same_view(x.p2, y.p2) && x.format == y.format &&
         bits_of(x.clip_ratio) == bits_of(y.clip_ratio) && bits_of(x.dst_max) == bits_of(y.dst_max);
}

Model::Model(DecoderWeights weights, DType dtype) : dtype(dtype) {
  check_weights(weights, dtype);
  head = site_of({std::move(weights.head)}, dtype);
  hidden = weights.final_norm.size;
  vocabulary = head.front().outputs();
  attention_scale =
      weights.attention_scale.value_or(ops::default_attention_scale(weights.head_size));
  widest_input = std::max(hidden, weights.heads * weights.head_size);
  for (DecoderBlock& from : weights.blocks) {
    Block& block = blocks.emplace_back(Block{.attention_norm = from.attention_norm,
                                             .q_norm = from.q_norm,
                                             .k_norm = from.k_norm,
                                             .mlp_norm = from.mlp_norm,
                                             .window = from.window.value_or(weights.context),
                                             .qkv = site_of(std::move(from.qkv), dtype),
                                             .out = site_of({std::move(from.out)}, dtype),
                                             .gate_up = site_of(std::move(from.gate_up), dtype),
                                             .down = site_of({std::move(from.down)}, dtype),
                                             .router = from.router.value_or(Router{})});
    // A router's choice turns on small differences, so its input is never rounded.
    if (from.router)
      block.router_logits = site_of({{.weights = {from.router->weight}}}, DType::f32);
    const int64_t inner = block.down.front().inputs();
    most_experts = std::max(most_experts, block.router.weight.rows);
    most_chosen = std::max(most_chosen, block.router.chosen);
    most_inner = std::max(most_inner, block.router.chosen * inner);
    widest_input = std::max(widest_input, inner);
  }
  weights.blocks.clear();
  constants = std::move(weights);
}

}  // namespace slantile::model
