// quantize, dequantize and flat_quant.
#include <cmath>
#include <utility>

#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

Values row_of(std::initializer_list<float> numbers) {
  Values values(1, std::ssize(numbers));
  values.data = numbers;
  return values;
}

void expect_model_codes(const Values& x, QuantFormat format, const QuantizeOptions& options = {}) {
  const Codes expected = reference_quantize(x, format, options);
  const Input input(x, DType::f32);
  for_each_isa([&] {
    const QuantOutput out(format, x.rows, x.cols);
    quantize(input, out, options);
    EXPECT_TRUE(out.holds(expected)) << name_of(format);
  });
}

TEST(Quantize, MatchesTheModelInEveryLayout) {
  for_seeds(300, [](Random& random) {
    const DType dtype = random.pick(kFloatTypes);
    const QuantFormat format = random.pick(kQuantFormats);
    const QuantizeOptions options = random_options(random, format);
    const Flush flush = random.pick({Flush::front, Flush::back});
    Values x = random_values(random, dtype, random_size(random, 5), random_size(random, 300));
    if (!x.data.empty() && random.one_in(4)) {
      x(0, random.between(0, x.cols - 1)) = random.pick({kNaN, kInf, -kInf, -0.0F});
    }
    const Input input(x, dtype, random.pick(kOutputStorages), flush);
    const Codes expected = reference_quantize(x, format, options);
    for_each_isa([&] {
      const QuantOutput out(format, x.rows, x.cols, random.pick(kOutputStorages), flush);
      quantize(input, out, options);
      EXPECT_TRUE(out.holds(expected));
    });
  });
}

TEST(WideWeights, AreQuantizedAsInTheModel) {
  for_seeds(20, [](Random& random) {
    const QuantFormat format = random.pick({QuantFormat::int5, QuantFormat::int6});
    const Values x = random_values(random, DType::f32, 3, random_size(random, 300));
    expect_model_codes(x, format, random_options(random, format));
  });
}

TEST(Quantize, CoversEveryExponent) {
  for_seeds(6, [](Random& random) {
    Values x = random_values(random, DType::f32, 280, 40);
    for (int row = 0; row < x.rows; ++row) {
      for (int64_t col = 0; col < x.cols; ++col) x(row, col) = std::ldexp(x(row, col), row - 151);
    }
    for (const QuantFormat format : kQuantFormats) {
      expect_model_codes(x, format, random_options(random, format));
    }
  });
}

TEST(Quantize, RoundsAsDivisionDoesAtEveryTie) {
  for_seeds(100, [](Random& random) {
    const auto [format, qmax] =
        random.pick({std::pair{QuantFormat::int4, 7}, std::pair{QuantFormat::int8, 127}});
    Values x(4, 6 * qmax + 1);
    for (int64_t row = 0; row < x.rows; ++row) {
      const float peak = std::ldexp(static_cast<float>(random.between(1 << 23, 1 << 24)),
                                    static_cast<int>(random.between(-120, 80)));
      x(row, x.cols - 1) = peak;
      for (int64_t step = 0; step < int64_t{2} * qmax; ++step) {
        const float tie =
            (static_cast<float>(step - qmax) + 0.5F) * (peak / static_cast<float>(qmax));
        x.paste(row, 3 * step,
                row_of({std::nextafter(tie, -kInf), tie, std::nextafter(tie, kInf)}));
      }
    }
    expect_model_codes(x, format);
  });
}

TEST(Quantize, Fp4TiesGoToTheEvenCode) {
  const Values ties = row_of({0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5, -0.25F});
  for_each_isa([&] {
    const QuantOutput q(QuantFormat::mxfp4, 1, 8);
    quantize(Input(ties, DType::bf16), q);
    const Output back(1, 8);
    dequantize(q.view(), back);
    EXPECT_TRUE(back.holds(row_of({0, 1, 1, 2, 2, 4, 4, -0.0F})));
  });
  for (const float towards : {-kInf, kInf}) {
    Values beside = ties;
    for (float& value : beside.data) value = std::nextafter(value, towards);
    expect_model_codes(beside, QuantFormat::mxfp4);
  }
}

TEST(Quantize, MxScalesChangeExactlyAtTheirBounds) {
  for (const float dst_max : {0.0F, 6.0F, 7.3F, 8.0F, 12.0F}) {
    Values x(0, 1);
    for (const int power : {-129, -128, -127, -126, -1, 0, 1, 124}) {
      const float bound = std::ldexp(dst_max == 0 ? 8 : dst_max, power);
      x.data.insert(x.data.end(),
                    {std::nextafter(bound, 0.0F), bound, std::nextafter(bound, kInf)});
    }
    x.rows = std::ssize(x.data);
    expect_model_codes(x, QuantFormat::mxfp4, {.dst_max = dst_max});
  }
}

TEST(Quantize, LongRowsHaveOneScale) {
  Random random(1);
  Values x = random_values(random, DType::f32, 2, 65536 + 33);
  x(0, 5) = 3;
  x(1, x.cols - 1) = -9;
  for (const QuantFormat format : kQuantFormats) expect_model_codes(x, format);
}

TEST(Dequantize, MatchesTheModelInEveryLayout) {
  for_seeds(200, [](Random& random) {
    const Codes q = random_codes(random, random.pick(kQuantFormats), random_size(random, 9),
                                 random_size(random, 200));
    const Flush flush = random.pick({Flush::front, Flush::back});
    const Output out(Values(q.bytes.rows, q.cols, 7), DType::f32, random.pick(kOutputStorages),
                     flush);
    dequantize(QuantInput(q, random.pick(kOutputStorages), flush), out);
    EXPECT_TRUE(out.holds(reference_dequantize(q)));
  });
}

/// Every strategy, on few threads and on more than there are tokens.
void expect_model_transform(Random& random, int64_t tokens, int64_t m, int64_t n, bool has_p2) {
  SCOPED_TRACE(testing::Message() << tokens << " tokens of " << m << " x " << n);
  DType dtype = random.pick(kFloatTypes);
  if (dtype == DType::f16 && cpu_misrounds_f16_ties()) dtype = DType::bf16;
  const QuantFormat format = random.pick(kQuantFormats);
  const QuantizeOptions options = random_options(random, format);
  Values x = random_values(random, dtype, tokens * m, n);
  if (tokens > 1 && random.one_in(3)) x(m - 1, n - 1) = random.pick({kNaN, kInf});
  const Values p1 = random_values(random, dtype, m, m);
  const Values p2 = has_p2 ? random_values(random, dtype, n, n) : Values();
  const Codes expected = reference_quantize(reference_transform(x, p1, p2, dtype), format, options);

  const Flush flush = random.pick({Flush::front, Flush::back});
  const auto input = [&](const Values& values) {
    return Input(values, dtype, random.pick(kOutputStorages), flush);
  };
  const Input tall = input(x);
  const Input left = input(p1);
  const Input right = input(p2);
  ConstMatrix first = tall.view();
  first.rows = m;
  for_each_isa([&] {
    for (const FlatStrategy strategy : {FlatStrategy::scalar, FlatStrategy::batched,
                                        FlatStrategy::resident, FlatStrategy::split}) {
      if (strategy == FlatStrategy::scalar && m != 1) continue;
      set_num_threads(random.pick({1, 2, 7}));
      const QuantOutput out(format, tokens, m * n, random.pick(kOutputStorages), flush);
      flat_quant({first, {{tokens, m * first.row_stride}}}, left, right, out,
                 {options.clip_ratio, options.dst_max, strategy});
      EXPECT_TRUE(out.holds(expected)) << name_of(strategy);
    }
  });
}

TEST(FlatQuant, MatchesTheModelWithEveryStrategy) {
  for_seeds(150, [](Random& random) {
    const int64_t m = random.one_in(6) ? 1 : random.between(1, 30);
    expect_model_transform(random, random_size(random, 9), m, random.between(1, 90),
                           !random.one_in(4));
  });
}

TEST(FlatQuant, AwkwardFactors) {
  Random random(1);
  for (const auto& [m, n] : {std::pair{64, 76},
                             {86, 128},
                             {128, 148},
                             {168, 176},
                             {1, 256},
                             {256, 1},
                             {3, 5},
                             {256, 256}}) {
    if (in_sample()) expect_model_transform(random, m * n < 12000 ? 2 : 1, m, n, true);
  }
}

// bf16 products flush these, in the operands and in the sums, to zeros whose sign MXFP4 would show.
TEST(FlatQuant, ValuesAroundTheSmallestNormal) {
  const QuantFormat format = QuantFormat::mxfp4;
  Random random(1);
  for (const int64_t m : {1, 40}) {
    for (const int64_t p2_side : {0, 35}) {
      Values x = random_values(random, DType::bf16, m, 35);
      for (float& value : x.data) value = round_to(DType::bf16, value * 0x1p-122);
      const Values p1 = random_values(random, DType::bf16, m, m);
      const Values p2 = random_values(random, DType::bf16, p2_side, p2_side);
      const Codes expected =
          reference_quantize(reference_transform(x, p1, p2, DType::bf16), format);
      for_each_isa([&] {
        const QuantOutput out(format, 1, m * 35);
        flat_quant(Input(x, DType::bf16).view(), Input(p1, DType::bf16), Input(p2, DType::bf16),
                   out);
        EXPECT_TRUE(out.holds(expected)) << m << ", " << p2_side;
      });
    }
  }
}

TEST(FlatQuant, ThreadsShareAToken) {
  Random random(1);
  const Values x = random_values(random, DType::bf16, 2 * 40, 100);
  const Values p1 = random_values(random, DType::bf16, 40, 40);
  const Values p2 = random_values(random, DType::bf16, 100, 100);
  const Codes expected =
      reference_quantize(reference_transform(x, p1, p2, DType::bf16), QuantFormat::int4);
  const Input tall(x, DType::bf16);
  for_each_isa([&] {
    for (const int64_t threads : {4, 6, 9}) {
      set_num_threads(threads);
      ASSERT_EQ(flat_plan({.tokens = 2, .m = 40, .n = 100}).threads_per_token, threads / 2);
      const QuantOutput out(QuantFormat::int4, 2, 4000);
      flat_quant(stacked(tall.view(), 2), Input(p1, DType::bf16), Input(p2, DType::bf16), out);
      EXPECT_TRUE(out.holds(expected));
    }
  });
}

TEST(FlatPlan, FollowsTheShape) {
  EXPECT_EQ(flat_plan({.tokens = 2048, .m = 1, .n = 128}).strategy, FlatStrategy::scalar);
  const FlatPlan small = flat_plan({.tokens = 2048, .m = 8, .n = 8});
  EXPECT_EQ(small.strategy, FlatStrategy::batched);
  EXPECT_GT(small.tokens_per_pass, 1);
  EXPECT_EQ(flat_plan({.tokens = 2048, .m = 48, .n = 48}).strategy, FlatStrategy::resident);
  const FlatPlan large = flat_plan({.tokens = int64_t{1} << 48, .m = 256, .n = 256});
  if (info().l2_bytes <= 2 << 20) {  // in a larger cache even this token is resident
    EXPECT_EQ(large.strategy, FlatStrategy::split);
    EXPECT_LT(large.strip_cols, 256);
  }
  EXPECT_LT(large.scratch_bytes, 2 << 20);
  EXPECT_EQ(flat_plan({.tokens = 1, .m = 112, .n = 128}).threads, 2);
  EXPECT_EQ(flat_plan({.tokens = 1, .m = 4, .n = 4}).threads, 1);
}

class FlatArguments : public testing::Test {
 protected:
  struct Call {
    ConstMatrix x;
    ConstMatrix p1;
    ConstMatrix p2;
    Quantized out;
    FlatQuantOptions options;
  };

  // Spoils a good call on one token of 3 x 4 with `change`.
  testing::AssertionResult refused(std::initializer_list<std::string_view> words,
                                   const std::function<void(Call&)>& change,
                                   Error::Kind kind = Error::Kind::value) const {
    Call call{x, p1, p2, out};
    change(call);
    return refuses(kind, words,
                   [&] { flat_quant(call.x, call.p1, call.p2, call.out, call.options); });
  }

  void TearDown() override { EXPECT_TRUE(out.holds(before)); }

  const Input x{Values(3, 4, 1), DType::bf16};
  const Input p1{Values(3, 3, 1), DType::bf16};
  const Input p2{Values(4, 4, 1), DType::bf16};
  const Codes before = uniform_codes(QuantFormat::int4, 1, 12, 0x33);
  const QuantOutput out{before};
};

TEST_F(FlatArguments, ShapesAndTypes) {
  EXPECT_TRUE(refused({"p1", "[4, 4]", "[3, 3]"}, [](Call& call) { call.p1 = call.p2; }));
  EXPECT_TRUE(refused({"p2", "[4, 0]"}, [](Call& call) { call.p2.cols = 0; }));
  EXPECT_TRUE(refused({"257", "256"}, [](Call& call) { call.x.rows = 257; }));
  EXPECT_TRUE(refused({"[3, 0]", "256"}, [](Call& call) { call.x.cols = 0; }));
  EXPECT_TRUE(refused({"out", "11", "12"}, [](Call& call) { call.out.cols = 11; }));
  EXPECT_TRUE(refused({"out.codes", "[1, 6]"}, [](Call& call) { call.out.codes.cols = 5; }));
  EXPECT_TRUE(refused({"null"}, [](Call& call) { call.out.scales.data = nullptr; }));
  EXPECT_TRUE(refused({"overlap"}, [](Call& call) { call.out.scales.data = call.out.codes.data; }));
  EXPECT_TRUE(refused({"overlap", "p1"}, [](Call& call) { call.p1.data = call.out.codes.data; }));
  EXPECT_TRUE(refused(
      {"p2", "float32", "bfloat16"}, [](Call& call) { call.p2.dtype = DType::f32; },
      Error::Kind::type));
  EXPECT_TRUE(refused(
      {"out.codes", "int8"}, [](Call& call) { call.out.format = QuantFormat::int8; },
      Error::Kind::type));
}

TEST_F(FlatArguments, Options) {
  for (const float value : {kNaN, kInf, 0.0F, -0.0F, -0.5F, 1.0001F}) {
    EXPECT_TRUE(refused({"clip_ratio"}, [&](Call& call) { call.options.clip_ratio = value; }));
  }
  EXPECT_TRUE(refused({"dst_max", "int4"}, [](Call& call) { call.options.dst_max = 6; }));
  EXPECT_TRUE(
      refused({"scalar"}, [](Call& call) { call.options.strategy = FlatStrategy::scalar; }));
  const QuantOutput mx(QuantFormat::mxfp4, 3, 4);
  for (const float value : {kNaN, kInf, -6.0F, 5.99F, 12.01F}) {
    EXPECT_TRUE(
        refuses(Error::Kind::value, {"dst_max"}, [&] { quantize(x, mx, {.dst_max = value}); }));
  }
  EXPECT_TRUE(refuses(Error::Kind::value, {"clip_ratio", "mxfp4"},
                      [&] { quantize(x, mx, {.clip_ratio = 0.9F}); }));
}

}  // namespace
}  // namespace slantile::rig
