#include <algorithm>
#include <deque>

#include "rig/c_views.hpp"
#include "rig/rig.hpp"
#include "rig/tiny_model.hpp"
#include "slantile/decoder.h"

namespace slantile::rig {
namespace {

/// A model's weights as C structs, with everything that those point to.
class CWeights {
 public:
  explicit CWeights(const DecoderWeights& from)
      : weights{.embedding = to_c(from.embedding),
                .block_count = std::ssize(from.blocks),
                .final_norm = to_c(from.final_norm),
                .heads = from.heads,
                .kv_heads = from.kv_heads,
                .head_size = from.head_size,
                .context = from.context,
                .rope = {.partial_rotary_factor =
                             2.0 * double(from.rope.frequencies.size()) / double(from.head_size)},
                .activation = static_cast<int>(from.activation),
                .eps = from.eps,
                .attention_scale = from.attention_scale.value_or(0),
                .embedding_multiplier = from.embedding_multiplier,
                .residual_multiplier = from.residual_multiplier,
                .logits_divisor = from.logits_divisor} {
    weights.head = layer(from.head);
    weights.blocks = kept_list(from.blocks, [&](const DecoderBlock& each) { return block(each); });
    if (const auto& table = from.quantized_embedding) {
      weights.quantized_embedding = kept(slantile_quantized_embedding{
          packed(table->table), to_c(table->p1), to_c(table->p2), to_c(table->scale)});
    }
  }

  slantile_decoder_weights weights;

 private:
  template <class T>
  const T* kept(T value) {
    return static_cast<const T*>(kept_.emplace_back(std::make_shared<T>(std::move(value))).get());
  }

  template <class T, class Convert>
  const std::invoke_result_t<Convert, T>* kept_list(const std::vector<T>& from, Convert convert) {
    std::vector<std::invoke_result_t<Convert, T>> list(from.size());
    std::ranges::transform(from, list.begin(), convert);
    return from.empty() ? nullptr : kept(std::move(list))->data();
  }

  const slantile_vector* vector(const std::optional<ConstVector>& from) {
    return from ? kept(to_c(*from)) : nullptr;
  }

  static slantile_packed_quantized packed(const PackedQuantizedView& from) {
    return {static_cast<int>(from.format), from.rows, from.cols, from.codes, from.scales};
  }

  slantile_linear_layer layer(const LinearLayer& from) {
    return {.count = std::ssize(from.weights) + std::ssize(from.quantized),
            .weights = kept_list(from.weights, [](const ConstMatrix& each) { return to_c(each); }),
            .quantized = kept_list(from.quantized, packed),
            .bias = vector(from.bias),
            .p1 = to_c(from.transform.p1),
            .p2 = kept(to_c(from.transform.p2)),
            .format = static_cast<int>(from.transform.format)};
  }

  slantile_decoder_block block(const DecoderBlock& from) {
    slantile_decoder_block to{.attention_norm = to_c(from.attention_norm),
                              .q_norm = vector(from.q_norm),
                              .k_norm = vector(from.k_norm),
                              .window = from.window.value_or(0),
                              .out = layer(from.out),
                              .mlp_norm = to_c(from.mlp_norm),
                              .down = layer(from.down)};
    for (size_t i = 0; i < from.qkv.size(); ++i) to.qkv[i] = layer(from.qkv[i]);
    for (size_t i = 0; i < from.gate_up.size(); ++i) to.gate_up[i] = layer(from.gate_up[i]);
    if (const auto& router = from.router) {
      to.router = kept(slantile_router{to_c(router->weight), router->chosen,
                                       int{router->softmax_first}, int{router->renormalises}});
    }
    return to;
  }

  std::vector<std::shared_ptr<void>> kept_;
};

TEST(CDecoder, GivesTheOperatorsBits) {
  for_seeds(10, [](Random& random) {
    const TinyModel model(random);
    const std::vector<int64_t> tokens = model.random_tokens(7);
    const Values expected = model.reference_logits(tokens);
    slantile_decoder* decoder = nullptr;
    ASSERT_EQ(slantile_decoder_create(&std::make_unique<CWeights>(model.weights)->weights,
                                      to_c(model.dtype), nullptr, 0, &decoder),
              SLANTILE_OK)
        << slantile_last_error();
    slantile_cache* cache = nullptr;
    slantile_cache* copy = nullptr;
    EXPECT_EQ(slantile_cache_create(decoder, &cache), SLANTILE_OK);
    const auto append = [&](slantile_cache* to, int64_t first) {
      const slantile_request request{to, tokens.data() + first, 7 - first, 7 - first};
      const Output logits(request.count, TinyModel::kVocabulary);
      EXPECT_EQ(
          slantile_decoder_forward(decoder, &request, 1, to_c(logits.view()), nullptr, nullptr),
          SLANTILE_OK);
      return same_bits(logits.values(), expected.block(first, 0, request.count, expected.cols));
    };
    EXPECT_TRUE(append(cache, 0));
    EXPECT_EQ(slantile_cache_copy(cache, &copy), SLANTILE_OK);
    EXPECT_EQ(slantile_cache_truncate(copy, 8), SLANTILE_BAD_VALUE);
    EXPECT_EQ(slantile_cache_truncate(copy, 4), SLANTILE_OK);
    int64_t size = 0;
    EXPECT_EQ(slantile_cache_size(copy, &size), SLANTILE_OK);
    EXPECT_TRUE(append(copy, size));
    slantile_decoder_destroy(decoder);
    slantile_cache_destroy(cache);
    slantile_cache_destroy(copy);
  });
}

TEST(CDecoder, NullsAndZerosAreRefused) {
  const slantile_decoder_weights zeros{};
  slantile_decoder* decoder = nullptr;
  slantile_cache* cache = nullptr;
  EXPECT_EQ(slantile_decoder_create(nullptr, SLANTILE_F32, nullptr, 0, &decoder),
            SLANTILE_BAD_VALUE);
  EXPECT_EQ(slantile_decoder_create(&zeros, SLANTILE_F32, nullptr, 0, &decoder), SLANTILE_BAD_TYPE);
  EXPECT_EQ(slantile_cache_create(nullptr, &cache), SLANTILE_BAD_VALUE);
  EXPECT_EQ(slantile_decoder_forward(nullptr, nullptr, 1, {}, nullptr, nullptr),
            SLANTILE_BAD_VALUE);
  EXPECT_EQ(decoder, nullptr);
}

TEST(CDecoder, ZerosSampleTheLikeliestToken) {
  const std::array<float, 3> logits{1, 3, 2};
  int64_t token = -1;
  EXPECT_EQ(slantile_sample(slantile_contiguous(logits.data(), SLANTILE_F32, 3), 0, {}, &token),
            SLANTILE_OK);
  EXPECT_EQ(token, 1);
}

}  // namespace
}  // namespace slantile::rig
