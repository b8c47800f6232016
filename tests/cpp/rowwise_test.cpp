// The row-wise operators, against formulas in f64 on the C library's functions.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numbers>

#include "rig/c_views.hpp"
#include "rig/rig.hpp"
#include "rig/rowwise.hpp"

namespace slantile::rig {
namespace {

Values scaled(Values values, float factor, float shift = 0) {
  for (float& value : values.data) value = value * factor + shift;
  return values;
}

Values rounded(Values values, DType dtype) {
  for (float& value : values.data) value = round_to(dtype, value);
  return values;
}

/// Operands besides x. `up` has its shape, the tables its rows, and the vectors its columns.
struct Others {
  ConstMatrix up;
  ConstMatrix cos;
  ConstMatrix sin;
  ConstVector weight;
  ConstVector bias;
};

using Operator = std::function<void(const ConstMatrix& x, const Others&, const Matrix& out)>;

std::map<std::string, Operator> all_operators() {
  std::map<std::string, Operator> all{
      {"rms_norm",
       [](auto x, auto o, auto out) {
         rms_norm(x, out, {o.weight, 1e-6F, 1});
       }},
      {"rms_norm bare", [](auto x, auto, auto out) { rms_norm(x, out); }},
      {"layer_norm",
       [](auto x, auto o, auto out) {
         layer_norm(x, out, {o.weight, o.bias});
       }},
      {"layer_norm bare", [](auto x, auto, auto out) { layer_norm(x, out); }},
      {"softmax", [](auto x, auto, auto out) { softmax(x, out); }},
      {"log_softmax", [](auto x, auto, auto out) { log_softmax(x, out); }},
      {"rope", [](auto x, auto o, auto out) { rope(x, o.cos, o.sin, out); }},
      {"rope interleaved", [](auto x, auto o, auto out) { rope(x, o.cos, o.sin, out, {true}); }},
      {"gated", [](auto x, auto o, auto out) { activate(Activation::silu, x, o.up, out); }},
  };
  for (const Activation function : kActivations) {
    all["activation " + std::to_string(static_cast<int>(function))] = [=](auto x, auto, auto out) {
      activate(function, x, out);
    };
  }
  return all;
}

/// Random operands of one type. x lies in (-16, 16).
struct Case {
  Case(Random& random, DType dtype, int64_t rows, int64_t cols, int64_t pairs)
      : dtype(dtype),
        x(scaled(random_values(random, dtype, rows, cols), 16)),
        up(random_values(random, dtype, rows, cols)),
        cos(random_values(random, dtype, rows, pairs)),
        sin(random_values(random, dtype, rows, pairs)),
        weight(random_values(random, dtype, 1, cols)),
        bias(random_values(random, dtype, 1, cols)) {}

  /// Runs on `count` rows from `first` on. `input` makes the memory of each operand.
  template <class MakeInput>
  void run(const Operator& call, int64_t first, int64_t count, const MakeInput& input,
           const Output& out, bool in_place = false) const {
    const auto rows = [&](const Values& all) {
      return input(all.block(first, 0, count, all.cols));
    };
    const std::array inputs{rows(x), rows(up), rows(cos), rows(sin), input(weight), input(bias)};
    call(in_place ? ConstMatrix(out) : inputs[0].view(),
         {inputs[1], inputs[2], inputs[3], inputs[4].vector(), inputs[5].vector()}, out);
  }

  [[nodiscard]] Values plain_result(const Operator& call) const {
    const Output out(x.rows, x.cols);
    run(
        call, 0, x.rows, [](const Values& values) { return Input(values, DType::f32); }, out);
    return out.values();
  }

  DType dtype;
  Values x, up, cos, sin, weight, bias;
};

TEST(Rowwise, MatchesTheFormulas) {
  const auto operators = all_operators();
  for_seeds(12, [&](Random& random) {
    const int64_t cols = random.between(2, random.pick({20, 600}));
    const int64_t pairs = random.between(0, cols / 2);
    const Case c(random, DType::f32, 1, cols, pairs);
    const auto n = static_cast<double>(cols);
    double mean = 0;
    double square = 0;
    double exps = 0;
    for (const double x : c.x.data) mean += x / n, square += x * x / n, exps += std::exp(x);
    const double spread = std::sqrt(square - mean * mean + 1e-5F);
    const double largest = std::ranges::max(c.x.data);

    for_each_isa([&] {
      std::map<std::string, Values> got;
      for (const auto& [name, call] : operators) got[name] = c.plain_result(call);
      for (int64_t i = 0; i < cols; ++i) {
        const double x = c.x(0, i);
        const double unit = x / std::sqrt(square + 1e-6F);
        const double centred = (x - mean) / spread;
        ASSERT_TRUE(near(got["rms_norm bare"](0, i), unit, 3));
        ASSERT_TRUE(near(got["rms_norm"](0, i), unit * (1.0 + c.weight(0, i)), 5));
        ASSERT_TRUE(near(got["layer_norm bare"](0, i), centred, 4, 1));
        ASSERT_TRUE(near(got["layer_norm"](0, i), centred * c.weight(0, i) + c.bias(0, i), 6, 1));
        // The rounding of x - largest is an error relative to the result.
        ASSERT_TRUE(near(got["softmax"](0, i), std::exp(x) / exps, 6 + (largest - x)));
        ASSERT_TRUE(near(got["log_softmax"](0, i), x - std::log(exps), 3, 1));
        ASSERT_TRUE(same_bits(got["gated"](0, i), got["activation 1"](0, i) * c.up(0, i)));
      }
      for (const bool interleaved : {false, true}) {
        const Values& turned = got[interleaved ? "rope interleaved" : "rope"];
        for (int64_t pair = 0; pair < pairs; ++pair) {
          const int64_t i = interleaved ? 2 * pair : pair;
          const int64_t j = interleaved ? i + 1 : i + pairs;
          const double a = c.x(0, i);
          const double b = c.x(0, j);
          const double size = std::abs(a) + std::abs(b);
          ASSERT_TRUE(near(turned(0, i), a * c.cos(0, pair) - b * c.sin(0, pair), 1, size));
          ASSERT_TRUE(near(turned(0, j), b * c.cos(0, pair) + a * c.sin(0, pair), 1, size));
        }
        for (int64_t i = 2 * pairs; i < cols; ++i) ASSERT_EQ(turned(0, i), c.x(0, i));
      }
    });
  });
}

TEST(Rowwise, RoundsOnceWhateverTheTypesLayoutsAndOtherRows) {
  const auto operators = all_operators();
  for_seeds(12, [&](Random& random) {
    const DType dtype = random.pick(kFloatTypes);
    const int64_t cols = random.between(1, random.pick({40, 300}));
    const Case c(random, dtype, 3, cols, random.between(0, cols / 2));
    const auto storage = [&] {
      return random.one_in(4) ? random.pick(kOutputStorages)
                              : random.pick({Storage::row, Storage::unaligned_row});
    };
    const auto input = [&](const Values& values) {
      const DType type = random.pick({dtype, DType::f32});
      const Storage layout = storage();
      return Input(values, type, layout, random.pick({Flush::front, Flush::back}));
    };
    for (const auto& [name, call] : operators) {
      const Values all = c.plain_result(call);
      for_each_isa([&, &name = name, &call = call] {
        const int64_t first = random.between(0, 2);
        const int64_t count = random.between(1, 3 - first);
        const bool in_place = random.one_in(3);
        const DType out_type = in_place ? dtype : random.pick(kFloatTypes);
        const Output out(in_place ? c.x.block(first, 0, count, cols) : Values(count, cols, kNaN),
                         out_type, storage());
        c.run(call, first, count, input, out, in_place);
        EXPECT_TRUE(out.holds(rounded(all.block(first, 0, count, cols), out_type))) << name;
      });
    }
  });
}

TEST(Rowwise, ThreadsChangeNoBit) {
  SKIP_IF_SCALED_DOWN();
  const auto operators = all_operators();
  Random random(1);
  for (const auto& [rows, cols] : {std::pair{1, 70001}, std::pair{333, 301}}) {
    const Case c(random, DType::f32, rows, cols, cols / 3);
    for (const char* name : {"layer_norm", "softmax", "gated", "rope"}) {
      set_num_threads(1);
      const Values alone = c.plain_result(operators.at(name));
      set_num_threads(3);
      EXPECT_TRUE(same_bits(c.plain_result(operators.at(name)), alone)) << name;
    }
  }
}

TEST(Rowwise, StaysAccurateForLongRowsAndLargeMeans) {
  SKIP_IF_SCALED_DOWN();
  constexpr int64_t kCols = 150001;
  Values logits(1, kCols, -0.1F);
  logits(0, 77) = 0;
  const double sum = 1 + (kCols - 1) * std::exp(double{-0.1F});
  EXPECT_TRUE(near(result_of(logits, softmax)(0, 77), 1 / sum, 4));
  EXPECT_TRUE(near(result_of(logits, log_softmax)(0, 77), -std::log(sum), 1));

  Random random(1);
  const Values x = scaled(random_values(random, DType::f32, 1, 1001), 4, 1e6F);
  double mean = 0;
  double variance = 0;
  for (const double value : x.data) mean += (value - 1e6) / 1001;
  for (const double value : x.data) variance += std::pow(value - 1e6 - mean, 2) / 1001;
  const Values got = result_of(x, [](auto from, auto to) { layer_norm(from, to, {.eps = 0}); });
  for (int64_t i = 0; i < x.cols; ++i) {
    ASSERT_TRUE(near(got(0, i), (x(0, i) - 1e6 - mean) / std::sqrt(variance), 3, 1));
  }
}

TEST(Softmax, TreatsInfinitiesAndNaN) {
  for_each_isa([] {
    const Values masked = row_of({-kInf, 3e38F, -3e38F, 0});
    EXPECT_TRUE(same_bits(result_of(masked, softmax), row_of({0, 1, 0, 0})));
    EXPECT_TRUE(same_bits(result_of(masked, log_softmax), row_of({-kInf, 0, -kInf, -3e38F})));
    EXPECT_TRUE(same_bits(result_of(row_of({-1e30F, -1e30F}), softmax), row_of({0.5F, 0.5F})));
    for (const Values& x : {row_of({1, kNaN}), row_of({kInf, 1}), row_of({-kInf, -kInf})}) {
      EXPECT_TRUE(same_bits(result_of(x, softmax), row_of({kNaN, kNaN})));
      EXPECT_TRUE(same_bits(result_of(x, log_softmax), row_of({kNaN, kNaN})));
    }
  });
}

template <class T>
ConstVector vector_of(const std::vector<T>& numbers, DType dtype) {
  return ConstVector::contiguous(numbers.data(), dtype, std::ssize(numbers));
}

TEST(RopeTable, IsAccurateAtFarPositions) {
  const std::vector<double> frequencies = rope_frequencies(150, {.rope_theta = 5e5}).frequencies;
  ASSERT_EQ(frequencies.size(), 75U);
  const std::vector<int64_t> positions{0, 1, -7, 355, 131071, 9999991, 1 << 28};
  for_each_isa([&] {
    const Output cos(7, 75);
    const Output sin(Values(7, 75), DType::f32, Storage::padded_col);
    rope_table(vector_of(positions, DType::i64), vector_of(frequencies, DType::f64), cos, sin, 1.5);
    const Values cosines = cos.values();
    const Values sines = sin.values();
    for (int i = 0; i < 75; ++i) {
      ASSERT_NEAR(frequencies[i] / std::pow(5e5, -i / 75.0), 1, 1e-14);
      for (int t = 0; t < 7; ++t) {
        const double angle = static_cast<double>(positions[t]) * frequencies[i];
        ASSERT_TRUE(near(cosines(t, i), 1.5 * std::cos(angle), 0.51, 1e-3));
        ASSERT_TRUE(near(sines(t, i), 1.5 * std::sin(angle), 0.51, 1e-3));
      }
    }
  });
}

std::vector<RopeParameters> all_scalings() {
  std::vector<RopeParameters> all;
  for (int type = 0; type <= static_cast<int>(RopeType::longrope); ++type) {
    all.push_back({.rope_type = static_cast<RopeType>(type),
                   .rope_theta = 50000,
                   .factor = 6,
                   .max_position_embeddings = 4096,
                   .original_max_position_embeddings = 2048,
                   .seq_len = 9000,
                   .low_freq_factor = 1,
                   .high_freq_factor = 4,
                   .long_factor = std::vector<double>(20, 1.7)});
  }
  return all;
}

// A change of these needs an entry in the changelog. NaN counts as one value, whatever its payload.
TEST(Digests, OfRowwiseOperators) {
  const std::map<std::string, uint64_t> stored{
      {"activation 0", 0xacf74503f9402d27},
      {"activation 1", 0xa28ea95fd819342f},
      {"activation 2", 0x1f57f9e6962c93e1},
      {"activation 3", 0x65a840a96d451dc0},
      {"activation 4", 0x7ae81d5455a148bf},
      {"activation 5", 0x8b5c13137651d055},
      {"activation 6", 0xe7337a68e3fc8dd8},
      {"activation 7", 0x2315c24f06f46b3e},
      {"gated", 0x88ec4b0d52c0e5fa},
      {"layer_norm bare", 0xa50119fa08e4ce89},
      {"layer_norm", 0xd15e9e2dd165ba4f},
      {"log_softmax", 0x103d02a183ae4449},
      {"rms_norm bare", 0x4cb074b5a96383ee},
      {"rms_norm", 0x2b6378e33b9662f},
      {"rope interleaved", 0x5b993d2819e602a2},
      {"rope", 0x5b675f5e69160d94},
      {"rope_frequencies", 0xa05356b4c42aeeff},
      {"rope_table", 0x94506106d6c152f7},
      {"softmax", 0x692444057bb8b3fb},
  };
  for_each_isa([&] {
    std::map<std::string, uint64_t> digests;
    const auto add = [&](const std::string& name, const Values& values) {
      for (uint64_t& digest = digests[name]; const float value : values.data) {
        digest = Random(digest + std::bit_cast<uint32_t>(std::isnan(value) ? kNaN : value)).bits();
      }
    };
    Random random(1);
    for (const int64_t cols : {1, 7, 64, 203, 1100}) {
      // The rows are ordinary, in the far tails, denormal, and with values that are not finite.
      Case c(random, DType::f32, 4, cols, cols * 2 / 5);
      for (int64_t col = 0; col < cols; ++col) c.x(1, col) *= 8, c.x(2, col) *= 0x1p-128F;
      c.x(3, cols / 2) = random.pick({kNaN, kInf, -kInf});
      for (const auto& [name, call] : all_operators()) add(name, c.plain_result(call));
    }
    const std::vector<int32_t> positions{0, 1, 77, 3000001};
    for (const RopeParameters& parameters : all_scalings()) {
      const auto [frequencies, scale] = rope_frequencies(40, parameters);
      for (uint64_t& digest = digests["rope_frequencies"]; const double frequency : frequencies) {
        digest = Random(digest + std::bit_cast<uint64_t>(frequency * scale)).bits();
      }
      const Output cos(4, 20);
      const Output sin(4, 20);
      rope_table(vector_of(positions, DType::i32), vector_of(frequencies, DType::f64), cos, sin,
                 scale);
      add("rope_table", cos.values());
      add("rope_table", sin.values());
    }
    EXPECT_EQ(digests.size(), stored.size());
    for (const auto& [name, digest] : digests) {
      EXPECT_TRUE(stored.contains(name) && stored.at(name) == digest)
          << "{\"" << name << "\", 0x" << std::hex << digest << "},";
    }
  });
}

TEST(Rowwise, RefusesBadArgumentsBeforeWriting) {
  constexpr auto kValue = Error::Kind::value;
  const Input x(Values(2, 6, 1), DType::f32);
  const Input narrow(Values(2, 4, 1), DType::f32);
  const Output out(2, 6);
  const Matrix& to = out.view();
  const ConstVector inside{to.data, DType::f32, 6, 4};
  EXPECT_TRUE(refuses(kValue, {"out is [2, 6]", "[2, 4]"}, [&] { softmax(narrow, out); }));
  EXPECT_TRUE(refuses(kValue, {"out has 1 entries", "3"}, [&] { softmax({x, {{3, 0}}}, out); }));
  EXPECT_TRUE(refuses(kValue, {"x is in a blocked layout"},
                      [&] { softmax(Input(Values(2, 6), DType::f32, Storage::nz), out); }));
  EXPECT_TRUE(refuses(kValue, {"out overlaps x"},
                      [&] { softmax(to.block(0, 0, 2, 5), to.block(0, 1, 2, 5)); }));
  EXPECT_TRUE(refuses(kValue, {"out overlaps x"},
                      [&] { softmax(ConstMatrix::row_major(to.data, DType::bf16, 2, 6), out); }));
  EXPECT_TRUE(refuses(kValue, {"out overlaps weight"}, [&] { rms_norm(x, out, {inside}); }));
  EXPECT_TRUE(
      refuses(kValue, {"bias has 4", "6"}, [&] { layer_norm(x, out, {.bias = narrow.vector()}); }));
  EXPECT_TRUE(refuses(kValue, {"eps is -1"}, [&] { rms_norm(x, out, {.eps = -1}); }));
  EXPECT_TRUE(refuses(kValue, {"needs a weight"}, [&] { rms_norm(x, out, {.weight_offset = 1}); }));
  EXPECT_TRUE(
      refuses(kValue, {"up is [2, 4]"}, [&] { activate(Activation::silu, x, narrow, out); }));
  EXPECT_TRUE(refuses(kValue, {"function is 99"}, [&] { activate(Activation{99}, x, out); }));
  EXPECT_TRUE(refuses(kValue, {"cos has 4", "at most 3"}, [&] { rope(x, narrow, narrow, out); }));
  EXPECT_TRUE(refuses(kValue, {"sin is [2, 4]"},
                      [&] { rope(x, x.view().block(0, 0, 2, 3), narrow, out); }));
  const ConstVector two = x.vector().slice(0, 2);
  EXPECT_TRUE(refuses(kValue, {"overlaps cos"}, [&] { rope_table(two, x.vector(), out, out); }));
  EXPECT_TRUE(refuses(kValue, {"positions[1] is"}, [&] {
    rope_table(Input(row_of({0, kNaN}), DType::f32).vector(), x.vector(), out, Output(2, 6));
  }));
  EXPECT_TRUE(refuses(kValue, {"too large an angle"}, [&] {
    rope_table(Input(row_of({0, 1e13F}), DType::f32).vector(), x.vector(), out, Output(2, 6));
  }));
  EXPECT_TRUE(refuses(kValue, {"even"}, [] { rope_frequencies(7); }));
  EXPECT_TRUE(
      refuses(kValue, {"factor is missing"}, [] { rope_frequencies(8, {RopeType::yarn}); }));
  EXPECT_TRUE(out.holds(Values(2, 6, kNaN)));
}

TEST(Rowwise, TakesListsAndReturnsAtOnceWhenEmpty) {
  Random random(1);
  const Values values = random_values(random, DType::f32, 4, 9);
  const Output first(values.block(0, 0, 2, 9), DType::f32);
  const Output second(values.block(2, 0, 2, 9), DType::f32, Storage::col);
  const std::array<ConstMatrix, 2> inputs{first, second};
  const std::array<Matrix, 2> outputs{first, second};
  softmax(ConstBatch::list(inputs), Batch::list(outputs));
  EXPECT_TRUE(first.holds(result_of(values, softmax).block(0, 0, 2, 9)));
  EXPECT_TRUE(second.holds(result_of(values, softmax).block(2, 0, 2, 9)));

  const Matrix empty = Matrix::row_major(nullptr, DType::f32, int64_t{1} << 40, 0);
  rms_norm({empty, {{int64_t{1} << 40, 0}}}, {empty, {{int64_t{1} << 40, 0}}});
}

TEST(Rowwise, IsTheSameFromC) {
  Random random(1);
  const Case c(random, DType::f32, 3, 21, 8);
  const auto one = [](const ConstMatrix& matrix) { return slantile_batch{to_c(matrix), 1}; };
  const auto operators = all_operators();
  const auto expect_same = [&](const std::string& name, const auto& from_c) {
    const Values got = c.plain_result([&](auto x, const Others& o, ConstMatrix out) {
      EXPECT_EQ(from_c(x, o, out), SLANTILE_OK) << slantile_last_error();
    });
    EXPECT_TRUE(same_bits(got, c.plain_result(operators.at(name)))) << name;
  };
  expect_same("rms_norm", [](auto x, auto o, auto out) {
    const slantile_vector weight = to_c(o.weight);
    return slantile_rms_norm(to_c(x), to_c(out), &weight, 1e-6F, 1);
  });
  expect_same("layer_norm", [](auto x, auto o, auto out) {
    const std::array vectors{to_c(o.weight), to_c(o.bias)};
    return slantile_layer_norm(to_c(x), to_c(out), &vectors[0], &vectors[1], 1e-5F);
  });
  expect_same("softmax",
              [](auto x, auto, auto out) { return slantile_softmax(to_c(x), to_c(out)); });
  expect_same("log_softmax",
              [](auto x, auto, auto out) { return slantile_log_softmax(to_c(x), to_c(out)); });
  expect_same("gated", [](auto x, auto o, auto out) {
    const slantile_matrix up = to_c(o.up);
    return slantile_activate(SLANTILE_ACTIVATION_SILU, to_c(x), &up, to_c(out));
  });
  expect_same("rope interleaved", [&](auto x, auto o, auto out) {
    return slantile_rope(one(x), one(o.cos), one(o.sin), one(out), 1);
  });

  for (const RopeParameters& p : all_scalings()) {
    const slantile_rope_parameters parameters{.rope_type = static_cast<int>(p.rope_type),
                                              .rope_theta = 50000,
                                              .factor = 6,
                                              .max_position_embeddings = 4096,
                                              .original_max_position_embeddings = 2048,
                                              .seq_len = 9000,
                                              .low_freq_factor = 1,
                                              .high_freq_factor = 4,
                                              .long_factor = p.long_factor.data(),
                                              .factor_count = 20};
    std::vector<double> frequencies(20);
    int64_t count = 0;
    double scale = 0;
    ASSERT_EQ(slantile_rope_frequencies(40, parameters, frequencies.data(), &count, &scale),
              SLANTILE_OK);
    EXPECT_EQ(count, 20);
    EXPECT_EQ(frequencies, rope_frequencies(40, p).frequencies);
    EXPECT_EQ(scale, rope_frequencies(40, p).scale);
  }
  const Input zero(Values(1, 1), DType::f32);
  const Output cos(1, 1);
  const Output sin(1, 1);
  ASSERT_EQ(slantile_rope_table(to_c(zero.vector()), to_c(zero.vector()), to_c(ConstMatrix(cos)),
                                to_c(ConstMatrix(sin)), 2),
            SLANTILE_OK);
  EXPECT_TRUE(cos.holds(Values(1, 1, 2)));
  EXPECT_TRUE(sin.holds(Values(1, 1, 0)));
}

}  // namespace
}  // namespace slantile::rig
