#include <numeric>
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
      : codes_(packed_code_bytes(w.format, w.rows(), w.cols), flush, kCanary, skew),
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
void expect_model_product(Random& random, QuantFormat format, int64_t m, int64_t k, int64_t n,
                          std::optional<QuantFormat> w_format = {}) {
  if (!w_format) w_format = weights_for(format);
  SCOPED_TRACE(testing::Message() << name_of(format) << " x " << name_of(*w_format) << " " << m
                                  << " x " << k << " x " << n);
  const Codes x = random_codes(random, format, m, k);
  const Codes w = random_codes(random, *w_format, n, k);
  const DType out_type = random.pick({DType::f32, random.pick(kFloatTypes)});
  const DType bias_type = random.pick(kFloatTypes);
  const Flush flush = random.pick({Flush::front, Flush::back});
  const auto storage = [&] { return random.pick({Storage::row, random.pick(kOutputStorages)}); };
  const Input bias(random_values(random, bias_type, 1, n), bias_type, storage(), flush);
  QuantMatmulOptions options;
  if (random.one_in(2)) options.bias = bias.vector();
  const Values expected = reference_quant_matmul(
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
                                 uint8_t x_byte, uint8_t w_byte,
                                 std::optional<QuantFormat> w_format = {}) {
  // Stride 0 makes any length cheap.
  const QuantInput x(uniform_codes(format, 1, 1, x_byte));
  const QuantInput w(uniform_codes(w_format.value_or(weights_for(format)), 1, 1, w_byte));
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

TEST(WideWeights, MatchTheModelInEveryLayout) {
  for_seeds(150, [](Random& random) {
    const QuantFormat x = random.one_in(4) ? QuantFormat::int4 : QuantFormat::int8;
    const int64_t m = random_size(random, 30);
    const int64_t k = random_size(random, 1100);
    const int64_t n = random_size(random, 100);
    expect_model_product(random, x, m, k, n, random.pick(kWideFormats));
  });
}

TEST(WideWeights, EveryHeightOfTile) {
  Random random(1);
  for (const QuantFormat w : kWideFormats) {
    for (const int64_t m : {1, 2, 3, 4, 5, 6, 7, 8, 23}) {
      expect_model_product(random, QuantFormat::int8, m, 545, 65, w);
    }
  }
}

TEST(WideWeights, NarrowLanesNeverOverflow) {
  constexpr int64_t kDepth = 1056;
  for_each_isa([&] {
    for (const QuantFormat format : kWideFormats) {
      const int most = largest_integer(format);
      for (const int w : {-most - 1, most, -most + 14, most - 15}) {
        for (const auto& [x, m] : {std::pair{-128, 1}, {127, 1}, {-128, 13}, {127, 13}}) {
          EXPECT_TRUE(sums_to(static_cast<double>(kDepth * x * w), QuantFormat::int8, m, kDepth, 32,
                              static_cast<uint8_t>(x), static_cast<uint8_t>(w), format));
        }
      }
    }
  });
}

TEST(WideWeights, TheLongestRowIsExactAndALongerOneRefused) {
  SKIP_IF_SCALED_DOWN();
  for (const auto& [format, least, k] : {std::tuple{QuantFormat::int5, -16, 1048575},
                                         {QuantFormat::int6, -32, 524287},
                                         {QuantFormat::int8, -128, 131071}}) {
    const auto sums_over = [&, format = format, least = least](int64_t depth) {
      return sums_to(-128.0 * least * static_cast<double>(depth), QuantFormat::int8, 1, depth, 32,
                     0x80, static_cast<uint8_t>(least), format);
    };
    const int64_t longest = k;
    for_each_isa([&] { EXPECT_TRUE(sums_over(longest)); });
    EXPECT_TRUE(
        refuses(Error::Kind::value, {std::to_string(longest)}, [&] { sums_over(longest + 1); }));
  }
}

ConstVector vector_of(const std::vector<int64_t>& values) {
  return ConstVector::contiguous(values.data(), DType::i64, std::ssize(values));
}

std::vector<int64_t> random_rows(Random& random, int64_t count, int64_t height) {
  std::vector<int64_t> rows(static_cast<size_t>(count));
  for (int64_t& row : rows) row = random.between(0, height - 1);
  return rows;
}

TEST(RowLookup, ReadsChosenRowsOfPlainAndPackedWeights) {
  for_seeds(60, [](Random& random) {
    const QuantFormat format = random.pick(kWeightFormats);
    const int64_t height = random.between(1, 40);
    const Codes w = random_codes(random, format, height, random_size(random, 1100));
    const QuantInput plain(w, random.pick(kOutputStorages));
    const GuardedPack packed(plain, random.pick({Flush::front, Flush::back}));
    const Output all(height, w.cols);
    dequantize(packed.view(), all);
    EXPECT_TRUE(all.holds(reference_dequantize(w)));

    const std::vector<int64_t> rows = random_rows(random, random.between(0, 5), height);
    const auto expect_rows = [&](const auto& q) {
      const Output out(Values(std::ssize(rows), w.cols, 7), DType::f32,
                       random.pick(kOutputStorages));
      dequantize(q, out, vector_of(rows));
      EXPECT_TRUE(out.holds(reference_dequantize(rows_of(w, rows))));
    };
    expect_rows(plain.view());
    expect_rows(packed.view());
  });
}

TEST(GroupedQuantMatmul, GivesEachRowTheBitsOfTheDenseProduct) {
  for_seeds(60, [](Random& random) {
    const QuantFormat format = random.pick(kWeightFormats);
    const int64_t k = random_size(random, 600);
    const int64_t n = random_size(random, 70);
    std::vector<int64_t> sizes(static_cast<size_t>(random.between(1, 5)));
    for (int64_t& size : sizes) size = random.pick({0, 0, 1, 2, 7, 19});
    const int64_t height = std::reduce(sizes.begin(), sizes.end()) + random.between(0, 2);
    const Codes tokens =
        random_codes(random, format == QuantFormat::mxfp4 ? format : QuantFormat::int8, 6, k);
    const std::vector<int64_t> rows = random_rows(random, height, 6);
    GroupedQuantOptions options{.zero_invalid = random.one_in(2)};
    if (random.one_in(2)) options.rows = vector_of(rows);
    const QuantInput x(options.rows ? tokens : rows_of(tokens, rows), random.pick(kOutputStorages));

    Values expected(height, n, options.zero_invalid ? 0 : 7);
    std::vector<QuantInput> inputs;
    std::vector<PackedQuantized> packs;
    size_t first = 0;
    for (const int64_t size : sizes) {
      const Codes w = random_codes(random, format, n, k);
      const auto own = std::span(rows).subspan(first, static_cast<size_t>(size));
      expected.paste(static_cast<int64_t>(first), 0,
                     reference_quant_matmul(rows_of(tokens, own), w));
      first += own.size();
      packs.emplace_back(inputs.emplace_back(w).view());
    }
    const auto expect_product = [&](const auto& weights) {
      const Output out(Values(height, n, 7), DType::f32, random.pick(kOutputStorages));
      grouped_quant_matmul(x, weights, vector_of(sizes), out, options);
      EXPECT_TRUE(out.holds(expected));
    };
    for_each_isa([&] {
      set_num_threads(random.pick({1, 2, 5}));
      expect_product(std::vector<ConstQuantized>(inputs.begin(), inputs.end()));
      expect_product(std::vector<PackedQuantizedView>(packs.begin(), packs.end()));
    });
  });
}

TEST(GroupedQuantMatmul, RefusesBadArguments) {
  const QuantInput x(uniform_codes(QuantFormat::int8, 3, 8, 1));
  const PackedQuantized w(QuantInput(uniform_codes(QuantFormat::int5, 5, 8, 1)));
  const Output out(Values(3, 5, 7), DType::f32);
  const auto refused = [&](std::initializer_list<std::string_view> words,
                           const std::vector<PackedQuantizedView>& weights,
                           const std::vector<int64_t>& sizes,
                           const std::vector<int64_t>& rows = {0, 1, 2}) {
    return refuses(Error::Kind::value, words, [&] {
      grouped_quant_matmul(x, weights, vector_of(sizes), out, {.rows = vector_of(rows)});
    });
  };
  EXPECT_TRUE(refused({"wq", "empty"}, {}, {}));
  EXPECT_TRUE(refused({"group_sizes has 1", "2"}, {w, w}, {3}));
  EXPECT_TRUE(refused({"group_sizes[1] is -1"}, {w, w}, {1, -1}));
  EXPECT_TRUE(refused({"sums to 4", "3 rows"}, {w, w}, {2, 2}));
  EXPECT_TRUE(refused({"rows[2] is 3", "0 to 2"}, {w}, {3}, {0, 1, 3}));
  EXPECT_TRUE(refused({"out", "[2, 5]"}, {w}, {2}, {0, 1}));
  EXPECT_TRUE(refused({"wq[1] is int6", "int5"}, {w, {QuantFormat::int6, 5, 8}}, {1, 0}));
  EXPECT_TRUE(refused({"wq[1]", "[4, 8]"}, {w, {QuantFormat::int5, 4, 8}}, {1, 0}));
  EXPECT_TRUE(refused({"wq.", "null"}, {w, {QuantFormat::int5, 5, 8}}, {1, 1}));
  PackedQuantizedView inside = w;
  inside.scales = out.view().data;
  EXPECT_TRUE(refused({"overlap", "wq.scales"}, {w, inside}, {1, 1}));
  EXPECT_TRUE(out.holds(Values(3, 5, 7)));
}

TEST(QuantMatmul, AZeroTokenGivesTheBias) {
  Random random(1);
  const Input bias(random_values(random, DType::f32, 1, 40), DType::f32);
  const Input ones(Values(8, 8, 1), DType::bf16);
  for (const QuantFormat format : kQuantFormats) {
    const QuantInput w(
        reference_quantize(random_values(random, DType::f32, 40, 64), weights_for(format)));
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

TEST(PackQuantized, WideCodesHaveTheDocumentedLayout) {
  Random random(1);
  constexpr int64_t kGroups = 18;
  for (const QuantFormat format : kWideFormats) {
    const int bits = traits_of(format).bits;
    const Codes w = random_codes(random, format, 19, 550);
    Values codes(1, 2 * kGroups * bits * 64);
    for (int64_t row = 0; row < 19; ++row) {
      for (int64_t col = 0; col < w.cols; ++col) {
        for (int bit = 0; bit < bits; ++bit) {
          const int64_t place = (col % 32 / 8 * 2 + col % 2) * bits + bit;
          const int64_t line = (row / 16 * kGroups + col / 32) * bits + place / 8;
          codes(0, (line * 16 + row % 16) * 4 + col % 8 / 2) +=
              static_cast<float>((static_cast<int>(w.bytes(row, col)) >> bit & 1) << place % 8);
        }
      }
    }
    ASSERT_EQ(packed_code_bytes(format, 19, 550), codes.cols);
    for_each_isa([&] {
      const Output to_codes(Values(1, codes.cols, 9), DType::u8);
      const Output to_scales(1, 32);
      pack_into(QuantInput(w), to_codes.view().data, to_scales.view().data);
      EXPECT_TRUE(to_codes.holds(codes));
    });
  }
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
  EXPECT_TRUE(refuses(Error::Kind::value, {"xq is int5", "int8 x int5"}, [&] {
    quant_matmul(QuantInput(uniform_codes(QuantFormat::int5, 3, 8, 1)), w.view(), out);
  }));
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
