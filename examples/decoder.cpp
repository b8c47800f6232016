// A small decoder with random weights. It writes some tokens one by one, then reads them again in
// one batch beside another sequence, and finds the same logits.
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <random>
#include <vector>

#include "slantile/slantile.hpp"

namespace st = slantile;

namespace {

constexpr int64_t kVocabulary = 500;
constexpr int64_t kHidden = 128;
constexpr int64_t kInner = 384;
constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadSize = 32;

/// Owns the values that the decoder reads. A real program would map them from a file.
class RandomModel {
 public:
  st::DecoderWeights weights() {
    const st::ConstVector norm = st::ConstVector::contiguous(ones_.data(), st::DType::f32, kHidden);
    st::DecoderWeights weights{.embedding = matrix(kVocabulary, kHidden),
                               .final_norm = norm,
                               .head = layer(kVocabulary, kHidden),
                               .heads = kHeads,
                               .kv_heads = kKvHeads,
                               .head_size = kHeadSize,
                               .context = 1024,
                               .rope = st::rope_frequencies(kHeadSize)};
    for (int block = 0; block < 2; ++block) {
      weights.blocks.push_back({.attention_norm = norm,
                                .qkv = {layer((kHeads + 2 * kKvHeads) * kHeadSize, kHidden)},
                                .out = layer(kHidden, kHeads * kHeadSize),
                                .mlp_norm = norm,
                                .gate_up = {layer(kInner, kHidden), layer(kInner, kHidden)},
                                .down = layer(kHidden, kInner)});
    }
    return weights;
  }

 private:
  st::ConstMatrix matrix(int64_t rows, int64_t cols) {
    std::vector<float>& values = matrices_.emplace_back(static_cast<size_t>(rows * cols));
    std::uniform_real_distribution<float> uniform(-0.1F, 0.1F);
    for (float& value : values) value = uniform(random_);
    return st::ConstMatrix::row_major(values.data(), st::DType::f32, rows, cols);
  }

  st::LinearLayer layer(int64_t outputs, int64_t inputs) {
    return {.weights = {matrix(outputs, inputs)}};
  }

  std::mt19937 random_{std::random_device{}()};
  std::vector<float> ones_ = std::vector<float>(kHidden, 1);
  std::deque<std::vector<float>> matrices_;
};

/// The logits after the last token of the only request that asks for any.
std::vector<float> forward(const st::Decoder& decoder,
                           const std::vector<st::DecoderRequest>& requests) {
  std::vector<float> logits(kVocabulary);
  decoder.forward(requests, st::Matrix::row_major(logits.data(), st::DType::f32, 1, kVocabulary));
  return logits;
}

}  // namespace

int main() try {
  RandomModel model;
  const st::Decoder decoder(model.weights());

  st::KvCache cache = decoder.new_cache();
  std::vector<int64_t> tokens{1, 2, 3};
  std::vector<float> logits = forward(decoder, {{&cache, tokens}});
  while (tokens.size() < 20) {
    const auto row = st::ConstVector::contiguous(logits.data(), st::DType::f32, kVocabulary);
    tokens.push_back(st::sample(row, cache.size(), {.temperature = 0.8, .seed = 1}));
    std::cout << tokens.back() << ' ';
    logits = forward(decoder, {{&cache, std::span(tokens).last(1)}});
  }

  st::KvCache again = decoder.new_cache();
  st::KvCache other = decoder.new_cache();
  const std::vector<int64_t> other_tokens(50, 7);
  const bool same = forward(decoder, {{&other, other_tokens, 0}, {&again, tokens}}) == logits;
  std::cout << "\nread in one batch, they give " << (same ? "the same" : "other") << " logits\n";
  return same ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
