#include <tuple>

#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

QuantFormat weights_for(QuantFormat x) { return x == QuantFormat::mxfp4 ? x : QuantFormat::int4; }

/// Packed weights between guard pages, at odd addresses now and then.
class GuardedPack {
 public:
  GuardedPack(const ConstQuantized& w, Flush flush, int64_t skew = 0)
      : codes_(packed_code_bytes(w.rows(), w.cols), flush, kCanary, skew),
        scales_(packed_scale_bytes(w.format, w.rows(), w.cols), flush, kCanary, skew),
        view_(pack_into(w, codes_.data(), scales_.data())) {
    EXPECT_TRUE(codes_.slack_intact() && scales_.slack_intact());
  }

  [[nodiscard]] const PackedQuantizedView& view() const { return view_; }

 private:
  GuardedMemory codes_;
  GuardedMemory scales_;
  PackedQuantizedView view_;
};

/// With plain weights and with packed ones, on each instruction set.
void expect_model_product(Random& random, QuantFormat format, int64_t m, int64_t k, int64_t n) {
  SCOPED_TRACE(testing::Message() << name_of(format) << " " << m << " x " << k << " x " << n);
  const Codes x = random_codes(random, format, m, k);
  const Codes w = random_codes(random, weights_for(format), n, k);
  const DType out_type = random.pick({DType::f32, random.pick(kFloatTypes)});
  const DType bias_type = random.pick(kFloatTypes);
  const Flush flush = random.pick({Flush::front, Flush::back});
  const auto storage = [&] { return random.pick({Storage::row, random.pick(kOutputStorages)}); };
  const Input bias(random_values(random, bias_type, 1, n), bias_type, storage(), flush);
  QuantMatmulOptions options;
  if (random.one_in(2)) options.bias = bias.vector();
  const Values expected = model_quant_matmul(
      x, w, options.bias ? std::optional(bias.values()) : std::nullopt, out_type);

  const QuantInput left(x, storage(), flush);
  const QuantInput right(w, storage(), flush);
  for_each_isa([&] {
    set_num_threads(random.pick({1, 2, 5}));
    const Output plain(Values(m, n, 7), out_type, storage(), flush);
    quant_matmul(left, right.view(), plain, options);
    EXPECT_TRUE(plain.holds(expected));
    const Output packed(Values(m, n, 7), out_type, storage(), flush);
    quant_matmul(left, GuardedPack(right, flush, random.pick({0, 0, 1})).view(), packed, options);
    EXPECT_TRUE(packed.holds(expected));
  });
}

TEST(QuantMatmul, MatchesTheModelInEveryLayout) {
  for_seeds(300, [](Random& random) {
    const int64_t m = random_size(random, 30);
    const int64_t k = random_size(random, 1100);
    expect_model_product(random, random.pick(kQuantFormats), m, k, random_size(random, 100));
  });
}

TEST(QuantMatmul, EveryHeightOfTile) {
  Random random(1);
  for (const QuantFormat format : kQuantFormats) {
    for (const int64_t m : {1, 2, 3, 4, 7, 23}) expect_model_product(random, format, m, 545, 65);
  }
}

TEST(QuantMatmul, SeveralBlocksOfEverySide) {
  SKIP_IF_SCALED_DOWN();
  Random random(1);
  for (const QuantFormat format : kQuantFormats) {
    expect_model_product(random, format, 700, 1060, 40);
    expect_model_product(random, format, 50, 520, 600);
    expect_model_product(random, format, 2, 80000, 33);
  }
}

testing::AssertionResult sums_to(double sum, QuantFormat format, int64_t m, int64_t k, int64_t n,
                                 uint8_t x_byte, uint8_t w_byte) {
  // Stride 0 makes any length cheap.
  const QuantInput x(uniform_codes(format, 1, 1, x_byte));
  const QuantInput w(uniform_codes(weights_for(format), 1, 1, w_byte));
  const auto repeated = [&](ConstQuantized q, int64_t rows) {
    q.cols = k;
    q.codes = {q.codes.data, q.codes.dtype, rows, code_cols(q.format, k)};
    q.scales = {q.scales.data, q.scales.dtype, rows, scale_cols(q.format, k)};
    return q;
  };
  const Output out(m, n);
  quant_matmul(repeated(x, m), pack(repeated(w, n)), out);
  return out.holds(Values(m, n, static_cast<float>(sum)));
}

TEST(QuantMatmul, NarrowLanesNeverOverflow) {
  const int64_t k = scale() < 1 ? 1024 : 28672;
  for_each_isa([&] {
    for (const auto& [format, x, w, product] : {std::tuple{QuantFormat::int4, 0x88, 0x88, 64},
                                                {QuantFormat::int4, 0x77, 0x77, 49},
                                                {QuantFormat::int4, 0x77, 0x88, -56},
                                                {QuantFormat::int8, 0x80, 0x88, 1024},
                                                {QuantFormat::int8, 0x7f, 0x88, -1016},
                                                {QuantFormat::int8, 0x80, 0x77, -896},
                                                {QuantFormat::mxfp4, 0x77, 0x77, 36},
                                                {QuantFormat::mxfp4, 0xff, 0x77, -36}}) {
      for (const int64_t m : {1, 64}) {
        EXPECT_TRUE(sums_to(static_cast<double>(product * k), format, m, k, 32,
                            static_cast<uint8_t>(x), static_cast<uint8_t>(w)));
      }
    }
  });
}

TEST(QuantMatmul, TheLongestRowIsExactAndALongerOneRefused) {
  SKIP_IF_SCALED_DOWN();
  const int64_t k = longest_quant_row(QuantFormat::int8);
  for_each_isa([&] { EXPECT_TRUE(sums_to(1024.0 * k, QuantFormat::int8, 1, k, 1, 0x80, 0x88)); });
  EXPECT_TRUE(refuses(Error::Kind::value, {"2097152", "2097151"},
                      [&] { sums_to(0, QuantFormat::int8, 1, k + 1, 1, 0x80, 0x88); }));
}

TEST(QuantMatmul, AZeroTokenGivesTheBias) {
  Random random(1);
  const Input bias(random_values(random, DType::f32, 1, 40), DType::f32);
  const Input ones(Values(8, 8, 1), DType::bf16);
  for (const QuantFormat format : kQuantFormats) {
    const QuantInput w(
        model_quantize(random_values(random, DType::f32, 40, 64), weights_for(format)));
    Codes zeros = uniform_codes(format, 1, 64, 0);
    zeros.scales = Values(1, zeros.scales.cols);
    for_each_isa([&] {
      const QuantOutput x(format, 1, 64);
      flat_quant(Input(Values(8, 8), DType::bf16).view(), ones, ones, x);
      EXPECT_TRUE(x.holds(zeros));
      const Output out(1, 40);
      quant_matmul(x.view(), pack(w), out, {.bias = bias.vector()});
      EXPECT_TRUE(out.holds(bias.values()));
    });
  }
}

TEST(PackQuantized, HasTheDocumentedLayout) {
  Random random(1);
  const Codes w = random_codes(random, QuantFormat::mxfp4, 19, 550);
  constexpr int64_t kBlocks = 18;
  Values codes(1, 32 * kBlocks * 16);
  Values scales(1, 32 * kBlocks);
  for (int64_t row = 0; row < 19; ++row) {
    for (int64_t at = 0; at < w.bytes.cols; ++at) {
      codes(0, ((row / 16 * 4 * kBlocks + at / 4) * 16 + row % 16) * 4 + at % 4) = w.bytes(row, at);
      scales(0, (row / 16 * kBlocks + at / 16) * 16 + row % 16) = w.scales(row, at / 16);
    }
  }
  for_each_isa([&] {
    const Output to_codes(Values(1, codes.cols, 9), DType::u8);
    const Output to_scales(Values(1, scales.cols, 9), DType::u8);
    pack_into(QuantInput(w), to_codes.view().data, to_scales.view().data);
    EXPECT_TRUE(to_codes.holds(codes));
    EXPECT_TRUE(to_scales.holds(scales));
  });
}

TEST(QuantMatmul, RefusesBadArguments) {
  const QuantInput x(uniform_codes(QuantFormat::int4, 3, 8, 1));
  const QuantInput w(uniform_codes(QuantFormat::int4, 5, 8, 1));
  const Output out(Values(3, 5, 7), DType::f32);
  const auto refused = [&](std::initializer_list<std::string_view> words, const Codes& weights) {
    return refuses(Error::Kind::value, words,
                   [&] { quant_matmul(x, QuantInput(weights).view(), out); });
  };
  EXPECT_TRUE(refused({"int4", "mxfp4"}, uniform_codes(QuantFormat::mxfp4, 5, 8, 1)));
  EXPECT_TRUE(refused({"wq is int8"}, uniform_codes(QuantFormat::int8, 5, 8, 1)));
  EXPECT_TRUE(refused({"[5, 7]", "8 columns"}, uniform_codes(QuantFormat::int4, 5, 7, 1)));
  EXPECT_TRUE(refused({"out", "[3, 4]"}, uniform_codes(QuantFormat::int4, 4, 8, 1)));
  const Input bias(Values(1, 4), DType::f32);
  EXPECT_TRUE(refuses(Error::Kind::value, {"bias", "4", "5"},
                      [&] { quant_matmul(x, pack(w), out, {.bias = bias.vector()}); }));
  ConstQuantized inside = x;
  inside.scales.data = out.view().data;
  EXPECT_TRUE(refuses(Error::Kind::value, {"overlap", "xq.scales"},
                      [&] { quant_matmul(inside, pack(w), out); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {"wq", "null"}, [&] {
    quant_matmul(x, PackedQuantizedView{QuantFormat::int4, 5, 8}, out);
  }));
  EXPECT_TRUE(out.holds(Values(3, 5, 7)));
}

}  // namespace
}  // namespace slantile::rig
