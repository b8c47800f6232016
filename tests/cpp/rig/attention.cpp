#include "rig/attention.hpp"

#include <algorithm>
#include <cmath>

#include "base/math.hpp"
#include "rig/product.hpp"

namespace slantile::rig {
namespace {

Values rows_of(const Values& all, const std::vector<int64_t>& rows) {
  Values some(std::ssize(rows), all.cols);
  for (int64_t i = 0; i < some.rows; ++i) some.paste(i, 0, all.block(rows.at(i), 0, 1, all.cols));
  return some;
}

/// Each row has one of the patterns that the library treats differently.
Values random_mask(Random& random, int64_t rows, int64_t keys) {
  Values shared(1, keys, 1);
  for (int64_t gaps = random.between(0, 3); gaps > 0 && keys > 0; --gaps) {
    const int64_t first = random.one_in(2) ? 0 : random.between(0, keys - 1);
    shared.paste(0, first, Values(1, random.between(1, ceil_div(keys - first, 2))));
  }
  const int64_t holes = random.pick({0, 0, 2, 8, -8});
  const bool ranges = random.one_in(2);
  Values mask(rows, keys);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t begin = ranges ? random.between(0, keys) : 0;
    const int64_t end = ranges ? random.between(begin, keys) : keys;
    for (int64_t key = begin; key < end; ++key) {
      const bool hole = holes != 0 && random.one_in(std::abs(holes)) == (holes > 0);
      mask(row, key) = hole ? 0 : shared(0, key);
    }
  }
  return mask;
}

}  // namespace

std::vector<int64_t> Attention::visible(int64_t row) const {
  const int64_t position = row % queries;
  const int64_t head = row / queries % q_heads;
  const int64_t sequence = row / queries / q_heads;
  const int64_t last = keys - queries + position;
  std::vector<int64_t> rows;
  for (int64_t key = 0; key < keys; ++key) {
    if (options.causal && (key > last || last - key >= options.window.value_or(keys))) continue;
    if (mask_sizes) {
      const auto [b, h, t, s] = *mask_sizes;
      if (mask((sequence % b * h + head % h) * t + position % t, key % s) == 0) continue;
    } else if (mask.rows > 0 && mask(sequence, key) == 0) {
      continue;
    }
    rows.push_back((sequence * kv_heads + head / (q_heads / kv_heads)) * keys + key);
  }
  return rows;
}

Attention Attention::alone(int64_t row) const {
  const std::vector<int64_t> rows = visible(row);
  return {.keys = std::ssize(rows),
          .q_type = q_type,
          .kv_type = kv_type,
          .out_type = out_type,
          .q = rows_of(q, {row}),
          .k = rows_of(k, rows),
          .v = rows_of(v, rows),
          .options = {.scale = options.scale, .softcap = options.softcap}};
}

Values Attention::run() const {
  const Input all_q(q, q_type, storage);
  const Input all_k(k, kv_type, storage);
  const Input all_v(v, kv_type, storage);
  const Input all_mask(mask, mask_type, storage);
  const Output out(Values(q.rows, v.cols, kNaN), out_type, storage);
  AttentionOptions with_mask = options;
  if (mask_sizes) {
    with_mask.mask = as_heads(all_mask.view(), (*mask_sizes)[0], (*mask_sizes)[1]);
  } else if (mask.rows > 0) {
    with_mask.mask = all_mask.view();
  }
  attention(as_heads(all_q.view(), batch, q_heads), as_heads(all_k.view(), batch, kv_heads),
            as_heads(all_v.view(), batch, kv_heads), as_heads(out.view(), batch, q_heads),
            with_mask);
  Values result = out.values();
  EXPECT_TRUE(out.holds(result));
  return result;
}

testing::AssertionResult Attention::close_to_float64(int64_t row, const Values& got) const {
  const std::vector<int64_t> rows = visible(row);
  const double scale = options.scale.value_or(1 / std::sqrt(std::max<int64_t>(q.cols, 1)));
  std::vector<double> weights;
  double spread = 1;  // The error of a score grows with the magnitudes of its terms.
  for (const int64_t key : rows) {
    double score = 0;
    double magnitude = 0;
    for (int64_t d = 0; d < q.cols; ++d) {
      score += scale * q(row, d) * k(key, d);
      magnitude += std::abs(scale * q(row, d) * k(key, d));
    }
    spread = std::max(spread, magnitude);
    weights.push_back(options.softcap ? *options.softcap * std::tanh(score / *options.softcap)
                                      : score);
  }
  const double largest = weights.empty() ? 0 : *std::ranges::max_element(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - largest);

  const double relative = (q_type == DType::bf16 ? 0x1p-7 : 0) + 0x1p-24 * (32 + 8 * spread);
  for (int64_t col = 0; col < v.cols; ++col) {
    double expected = 0;
    double magnitude = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      expected += weights[i] / total * v(rows[i], col);
      magnitude += std::abs(weights[i] / total * v(rows[i], col));
    }
    const double allowed = relative * magnitude + spacing(out_type, got(0, col)) / 2;
    if (!(std::abs(got(0, col) - expected) <= allowed)) {
      return testing::AssertionFailure() << got(0, col) << " is over " << allowed << " from "
                                         << expected << " at (" << row << ", " << col << ")";
    }
  }
  return testing::AssertionSuccess();
}

Attention random_attention(Random& random, int64_t most_queries, int64_t most_keys) {
  Attention a;
  a.batch = random.between(1, 2);
  a.kv_heads = random.between(1, 2);
  a.queries = std::max<int64_t>(random_size(random, most_queries), 1);
  a.q_heads =
      a.kv_heads * (a.queries < 4 ? random.pick({1, 2, 3, 4, 7, 17, 70}) : random.between(1, 3));
  a.keys = random.one_in(2) ? random_size(random, most_keys) : random.between(0, most_keys);
  a.kv_type = random.pick(kFloatTypes);
  a.q_type = random.one_in(4) ? DType::f32 : a.kv_type;
  a.out_type = random.one_in(3) ? random.pick(kFloatTypes) : DType::f32;
  a.storage = random.one_in(2) ? Storage::row : random.pick(kOutputStorages);
  const int64_t size = random.pick({16, 16, 16, 48, 48, 7, 7, 0, 1, 289});
  a.q = random_values(random, a.q_type, a.batch * a.q_heads * a.queries, size);
  a.k = random_values(random, a.kv_type, a.batch * a.kv_heads * a.keys, size);
  a.v = random_values(random, a.kv_type, a.k.rows, random.pick({16, 16, 80, 5}));

  a.options.causal = random.one_in(2);
  if (a.options.causal && random.one_in(2)) a.options.window = random.between(1, most_keys);
  if (!random.one_in(3)) a.options.scale = random.pick({1.0F, 8.0F, 40.0F, -3.0F, 0.0F});
  if (random.one_in(4)) a.options.softcap = random.pick({0.5F, 30.0F});
  a.mask_type = random.pick({DType::boolean, DType::boolean, DType::i8, DType::f32, DType::bf16});
  const auto either = [&](int64_t odds, int64_t size) { return random.one_in(odds) ? 1 : size; };
  if (random.one_in(2)) {
    a.mask_sizes = {either(2, a.batch), either(2, a.q_heads), either(5, a.queries),
                    either(9, a.keys)};
    const auto [b, h, t, s] = *a.mask_sizes;
    a.mask = random_mask(random, b * h * t, s);
  } else if (random.one_in(2)) {
    a.mask = random_mask(random, a.batch, a.keys);
  }
  return a;
}

}  // namespace slantile::rig
