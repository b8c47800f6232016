#include "slantile/decoder.hpp"

#include "capi/arguments.hpp"
#include "capi/status.hpp"
#include "slantile/decoder.h"

using namespace slantile;
using namespace slantile::capi;

struct slantile_decoder {
  Decoder model;
};

struct slantile_cache {
  KvCache tokens;
};

namespace {

template <class T>
std::span<const T> array_of(std::string_view name, const T* first, int64_t count) {
  ops::check_size(name, count);
  if (count > 0) required(name, first);
  return {first, static_cast<size_t>(count)};
}

template <class Number>
Number or_one(Number value) {
  return value != 0 ? value : 1;
}

LinearLayer layer_of(std::string_view name, const slantile_linear_layer& from) {
  LinearLayer layer{.bias = vector_of(name, from.bias)};
  if (from.weights != nullptr) {
    for (const slantile_matrix& each : array_of(name, from.weights, from.count))
      layer.weights.emplace_back(matrix_of(name, each));
  }
  if (from.quantized == nullptr) return layer;
  for (const slantile_packed_quantized& each : array_of(name, from.quantized, from.count))
    layer.quantized.push_back(quantized_of(name, each));
  layer.transform = {matrix_of("p1", from.p1), from.p2 ? matrix_of("p2", *from.p2) : Matrix{},
                     format_of(name, from.format), or_one(from.clip_ratio), from.dst_max};
  return layer;
}

std::vector<LinearLayer> layers_of(std::string_view name,
                                   std::span<const slantile_linear_layer> from) {
  while (!from.empty() && from.back().count == 0) from = from.first(from.size() - 1);
  std::vector<LinearLayer> layers;
  for (const slantile_linear_layer& each : from) layers.push_back(layer_of(name, each));
  return layers;
}

DecoderBlock block_of(const slantile_decoder_block& from) {
  DecoderBlock block{.attention_norm = vector_of("attention_norm", from.attention_norm),
                     .qkv = layers_of("qkv", from.qkv),
                     .q_norm = vector_of("q_norm", from.q_norm),
                     .k_norm = vector_of("k_norm", from.k_norm),
                     .out = layer_of("out", from.out),
                     .mlp_norm = vector_of("mlp_norm", from.mlp_norm),
                     .gate_up = layers_of("gate_up", from.gate_up),
                     .down = layer_of("down", from.down)};
  if (from.window != 0) block.window = from.window;
  if (const slantile_router* router = from.router) {
    block.router = {matrix_of("router", router->weight), router->chosen, router->softmax_first != 0,
                    router->renormalises != 0};
  }
  return block;
}

DecoderWeights weights_of(const slantile_decoder_weights& from) {
  DecoderWeights weights{
      .final_norm = vector_of("final_norm", from.final_norm),
      .head = layer_of("head", from.head),
      .heads = from.heads,
      .kv_heads = from.kv_heads,
      .head_size = from.head_size,
      .context = from.context,
      .rope = rope_frequencies(from.head_size, rope_parameters_of(from.rope)),
      .activation = enumerator("activation", "", from.activation, Activation::tanh),
      .eps = from.eps,
      .embedding_multiplier = or_one(from.embedding_multiplier),
      .residual_multiplier = or_one(from.residual_multiplier),
      .logits_divisor = or_one(from.logits_divisor)};
  if (from.attention_scale != 0) weights.attention_scale = from.attention_scale;
  if (const slantile_quantized_embedding* table = from.quantized_embedding) {
    weights.quantized_embedding = {quantized_of("table", table->table), matrix_of("p1", table->p1),
                                   matrix_of("p2", table->p2), vector_of("scale", table->scale)};
  } else {
    weights.embedding = matrix_of("embedding", from.embedding);
  }
  for (const slantile_decoder_block& each : array_of("blocks", from.blocks, from.block_count))
    weights.blocks.push_back(block_of(each));
  return weights;
}

}  // namespace

slantile_status slantile_decoder_create(const slantile_decoder_weights* weights, int dtype,
                                        slantile_group* group, double timeout,
                                        slantile_decoder** decoder) {
  return guarded([&] {
    slantile_decoder*& result = required("decoder", decoder);
    result = new slantile_decoder{
        Decoder(weights_of(required("weights", weights)),
                {dtype_of("dtype", dtype), group != nullptr ? &group->ranks : nullptr,
                 timeout != 0 ? timeout : dist::kDefaultTimeout})};
  });
}

void slantile_decoder_destroy(slantile_decoder* decoder) { delete decoder; }

slantile_status slantile_cache_create(const slantile_decoder* decoder, slantile_cache** cache) {
  return guarded([&] {
    slantile_cache*& result = required("cache", cache);
    result = new slantile_cache{required("decoder", decoder).model.new_cache()};
  });
}

slantile_status slantile_cache_copy(const slantile_cache* cache, slantile_cache** copy) {
  return guarded([&] {
    slantile_cache*& result = required("copy", copy);
    result = new slantile_cache(required("cache", cache));
  });
}

slantile_status slantile_cache_size(const slantile_cache* cache, int64_t* size) {
  return guarded([&] { required("size", size) = required("cache", cache).tokens.size(); });
}

slantile_status slantile_cache_truncate(slantile_cache* cache, int64_t size) {
  return guarded([&] { required("cache", cache).tokens.truncate(size); });
}

void slantile_cache_destroy(slantile_cache* cache) { delete cache; }

slantile_status slantile_decoder_forward(const slantile_decoder* decoder,
                                         const slantile_request* requests, int64_t count,
                                         slantile_matrix logits, slantile_poll* poll,
                                         void* context) {
  return guarded([&] {
    std::vector<DecoderRequest> batch;
    for (const slantile_request& each : array_of("requests", requests, count)) {
      batch.push_back({&required("cache", each.cache).tokens,
                       array_of("tokens", each.tokens, each.count), each.logit_rows});
    }
    required("decoder", decoder).model.forward(batch, matrix_of("logits", logits), [=] {
      if (poll != nullptr && poll(context) != 0) throw Stopped{};
    });
  });
}

slantile_status slantile_sample(slantile_vector logits, int64_t position,
                                slantile_sample_options options, int64_t* token) {
  return guarded([&] {
    int64_t& result = required("token", token);
    result = sample(vector_of("logits", logits), position,
                    {options.temperature, options.top_k, or_one(options.top_p), options.seed});
  });
}
