#include "model/checks.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/checks/quant.hpp"
#include "ops/checks/views.hpp"
#include "slantile/attention.hpp"

namespace slantile::model {
namespace {

/// No size of a model comes near this, and products of two such sizes cannot overflow.
constexpr int64_t kLargestDimension = int64_t{1} << 24;

void check_range(std::string_view name, int64_t value, int64_t most = kLargestDimension) {
  if (value < 1 || value > most) fail_value(name, " is ", value, "; expected 1 to ", most);
}

void check_equal(std::string_view what, int64_t value, int64_t expected) {
  if (value != expected) fail_value(what, " is ", value, "; expected ", expected);
}

void check_finite(std::string_view name, double value) {
  if (!std::isfinite(value)) fail_value(name, " is ", value, "; expected a finite number");
}

/// Runs `check`, and puts `where` before the message of its error.
template <class Check>
auto within(const std::string& where, const Check& check) {
  try {
    return check();
  } catch (const Error& error) {
    throw Error(error.kind(), concat(where, ": ", error.what()));
  }
}

void check_vector(std::string_view name, const ConstVector& vector, int64_t size) {
  ops::check_input(name, ops::as_row(vector));
  check_equal(concat("the size of ", name), vector.size, size);
}

/// Asks the operators themselves, with no tokens, whether they would take this layer.
void check_quantized(const PackedQuantizedView& weight, const InputTransform& transform) {
  const int64_t m = transform.p1.rows;
  if (m < 1 || weight.cols % m != 0) {
    fail_value("p1 is ", ops::shape_of(transform.p1), "; expected a divisor of ", weight.cols);
  }
  const ConstBatch no_tokens(ConstMatrix::row_major(&m, DType::f32, m, weight.cols / m), {{0, 0}});
  const QuantFormat format = transform.format;
  const Quantized no_codes{
      format, weight.cols,
      Matrix::row_major(nullptr, code_dtype(format), 0, code_cols(format, weight.cols)),
      Matrix::row_major(nullptr, scale_dtype(format), 0, scale_cols(format, weight.cols))};
  ops::check_flat_quant(no_tokens, transform.p1, transform.p2, no_codes,
                        {.clip_ratio = transform.clip_ratio, .dst_max = transform.dst_max});
  ops::check_quant_matmul(no_codes, weight, Matrix::row_major(nullptr, DType::f32, 0, weight.rows),
                          {});
}

struct Shape {
  int64_t outputs;
  int64_t inputs;
};

Shape check_layer(const LinearLayer& layer, int64_t experts) {
  if (layer.weights.empty() == layer.quantized.empty()) {
    fail_value("it has ", layer.weights.size(), " float and ", layer.quantized.size(),
               " quantised matrices; expected only one kind");
  }
  check_equal("the number of matrices", std::ssize(layer.weights) + std::ssize(layer.quantized),
              experts);
  const Shape shape = layer.weights.empty()
                          ? Shape{layer.quantized[0].rows, layer.quantized[0].cols}
                          : Shape{layer.weights[0].rows, layer.weights[0].cols};
  check_range("the number of outputs", shape.outputs);
  check_range("the number of inputs", shape.inputs);
  const auto check_alike = [&](const auto& weight, bool same_type) {
    if (same_type && weight.rows == shape.outputs && weight.cols == shape.inputs) return;
    fail_value("the experts differ in type or shape; expected all to be like the first");
  };
  for (const ConstMatrix& weight : layer.weights) {
    ops::check_input("the weight", weight);
    check_alike(weight, weight.dtype == layer.weights[0].dtype);
  }
  for (const PackedQuantizedView& weight : layer.quantized) {
    check_alike(weight, weight.format == layer.quantized[0].format);
    check_quantized(weight, layer.transform);
  }
  if (layer.bias && experts > 1) fail_value("it has a bias; expected none for experts");
  if (layer.bias) check_vector("the bias", *layer.bias, shape.outputs);
  return shape;
}

void expect_shape(const char* name, Shape shape, Shape expected) {
  if (shape.outputs == expected.outputs && shape.inputs == expected.inputs) return;
  fail_value(name, " is [", shape.outputs, ", ", shape.inputs, "]; expected [", expected.outputs,
             ", ", expected.inputs, "]");
}

/// The site has one layer for each of `outputs`, or one with their sum.
void check_site(const char* name, std::span<const LinearLayer> layers, std::vector<int64_t> outputs,
                int64_t inputs, int64_t experts = 1) {
  if (layers.size() == 1) outputs = {std::accumulate(outputs.begin(), outputs.end(), int64_t{0})};
  if (layers.size() != outputs.size())
    fail_value(name, " has ", layers.size(), " layers; expected 1 or ", outputs.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    expect_shape(name, within(name, [&] { return check_layer(layers[i], experts); }),
                 {outputs[i], inputs});
  }
}

void check_block(const DecoderWeights& weights, const DecoderBlock& block) {
  const int64_t hidden = weights.final_norm.size;
  check_vector("attention_norm", block.attention_norm, hidden);
  check_vector("mlp_norm", block.mlp_norm, hidden);
  if (block.q_norm) check_vector("q_norm", *block.q_norm, weights.head_size);
  if (block.k_norm) check_vector("k_norm", *block.k_norm, weights.head_size);
  if (block.window) check_range("window", *block.window, ops::kLargestSize);
  const int64_t queries = weights.heads * weights.head_size;
  const int64_t keys = weights.kv_heads * weights.head_size;
  check_site("qkv", block.qkv, {queries, keys, keys}, hidden);
  check_site("out", {&block.out, 1}, {hidden}, queries);

  const int64_t experts = block.router ? block.router->weight.rows : 1;
  if (block.router) {
    const LinearLayer router{.weights = {block.router->weight}};
    check_site("the router", {&router, 1}, {experts}, hidden);
    check_range("the router's chosen", block.router->chosen, experts);
  }
  const Shape down = within("down", [&] { return check_layer(block.down, experts); });
  expect_shape("down", down, {hidden, down.inputs});
  check_site("gate_up", block.gate_up, {down.inputs, down.inputs}, hidden, experts);
}

void check_embedding(const DecoderWeights& weights, Shape expected) {
  if (!weights.quantized_embedding) {
    ops::check_input("embedding", weights.embedding);
    if (weights.embedding.blocked != Blocked::none) {
      fail_value("embedding is in a blocked layout; expected a plain matrix");
    }
    return expect_shape("embedding", {weights.embedding.rows, weights.embedding.cols}, expected);
  }
  const QuantizedEmbedding& embedding = *weights.quantized_embedding;
  const PackedQuantizedView& table = embedding.table;
  expect_shape("quantized_embedding", {table.rows, table.cols}, expected);
  within("quantized_embedding", [&] {
    const QuantFormat partner = has_group_scales(table.format) ? table.format : QuantFormat::int8;
    check_quantized(table, {embedding.p1, embedding.p2, partner});
    check_equal("the size of p2", embedding.p2.rows, table.cols / embedding.p1.rows);
    check_vector("scale", embedding.scale, table.cols);
  });
}

}  // namespace

void check_weights(const DecoderWeights& weights, const DecoderOptions& options) {
  ops::check_operand_type("dtype", options.dtype);
  if (!(options.timeout > 0))
    fail_value("timeout is ", options.timeout, "; expected a positive number of seconds");
  check_range("heads", weights.heads, 4096);
  check_range("kv_heads", weights.kv_heads, weights.heads);
  if (weights.heads % weights.kv_heads != 0) {
    fail_value("heads is ", weights.heads, "; expected a multiple of kv_heads, ", weights.kv_heads);
  }
  check_range("head_size", weights.head_size, kLargestHead);
  check_range("context", weights.context, int64_t{1} << 30);
  check_range("the number of blocks", std::ssize(weights.blocks), 1024);
  if (2 * std::ssize(weights.rope.frequencies) > weights.head_size) {
    fail_value("rope has ", weights.rope.frequencies.size(), " frequencies; expected at most ",
               weights.head_size / 2);
  }
  for (const double frequency : weights.rope.frequencies) {
    // With the longest context, the angles then stay within what `rope_table` takes.
    if (!(std::abs(frequency) <= 1024))
      fail_value("rope has the frequency ", frequency, "; expected at most 1024");
  }
  if (weights.activation > Activation::tanh) fail_value("activation is not an Activation");
  if (!(weights.eps >= 0)) fail_value("eps is ", weights.eps, "; expected 0 or more");
  check_finite("rope's scale", weights.rope.scale);
  check_finite("attention_scale", weights.attention_scale.value_or(0));
  check_finite("embedding_multiplier", weights.embedding_multiplier);
  check_finite("residual_multiplier", weights.residual_multiplier);
  check_finite("1 / logits_divisor", 1 / weights.logits_divisor);

  const Shape head = within("head", [&] { return check_layer(weights.head, 1); });
  check_vector("final_norm", weights.final_norm, head.inputs);
  check_embedding(weights, head);
  for (size_t index = 0; index < weights.blocks.size(); ++index) {
    within(concat("block ", index), [&] { check_block(weights, weights.blocks[index]); });
  }
}

}  // namespace slantile::model
