#include "rig/attention.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <thread>

#include "cpu/context.hpp"
#include "cpu/gemm/gemm.hpp"
#include "rig/c_views.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

using Kind = Error::Kind;

/// Checks some rows against float64, and against their bits when alone with their visible keys.
void expect_rows_as_alone(Random& random, const Attention& call, bool finite = true) {
  std::optional<Values> first;
  for_each_isa([&] {
    set_num_threads(random.between(1, 5));
    poison_scratch();
    const Values all = call.run();
    if (!first) first = all;
    ASSERT_TRUE(same_bits(all, *first));
    for (int sample = 0; sample < 3; ++sample) {
      const int64_t row = random.between(0, all.rows - 1);
      const Values got = all.block(row, 0, 1, all.cols);
      ASSERT_TRUE(same_bits(got, call.alone(row).run())) << "row " << row;
      ASSERT_TRUE(!finite || call.close_to_float64(row, got));
    }
  });
}

TEST(Attention, ShortSequences) {
  for_seeds(120,
            [](Random& random) { expect_rows_as_alone(random, random_attention(random, 40, 70)); });
}

TEST(Attention, FewQueriesOnManyKeys) {
  for_seeds(60,
            [](Random& random) { expect_rows_as_alone(random, random_attention(random, 3, 900)); });
}

TEST(Attention, QueriesWhoseKeysLieFarApart) {
  SKIP_IF_SCALED_DOWN();
  for_seeds(
      25, [](Random& random) { expect_rows_as_alone(random, random_attention(random, 50, 3000)); });
}

TEST(Attention, ManyTiles) {
  SKIP_IF_SCALED_DOWN();
  for_seeds(
      10, [](Random& random) { expect_rows_as_alone(random, random_attention(random, 700, 600)); });
}

TEST(Attention, AKeyAffectsOnlyTheQueriesThatSeeIt) {
  for_seeds(60, [](Random& random) {
    Attention call = random_attention(random, 20, 300);
    if (call.keys == 0) return;
    const Values clean = call.run();
    const int64_t key = random.between(0, call.k.rows - 1);
    call.k.paste(key, 0, Values(1, call.k.cols, random.pick({kNaN, kInf, 0.5F})));
    call.v.paste(key, 0, Values(1, call.v.cols, random.pick({kNaN, -kInf})));
    expect_rows_as_alone(random, call, false);
    const Values spoilt = call.run();
    for (int64_t row = 0; row < clean.rows; ++row) {
      if (std::ranges::binary_search(call.visible(row), key)) {
        ASSERT_FALSE(std::isfinite(spoilt(row, 0))) << "row " << row;
      } else {
        ASSERT_TRUE(
            same_bits(spoilt.block(row, 0, 1, clean.cols), clean.block(row, 0, 1, clean.cols)));
      }
    }
  });
}

// One block's weights would be lost in another's, unless each is scaled to the largest score.
TEST(Attention, ScoresFarApartInDifferentBlocks) {
  for (const int64_t peak : {0, 300, 599}) {
    Attention call{
        .queries = 9, .keys = 600, .q = {9, 16, 1}, .k = {600, 16, -1e30F}, .v = {600, 16, 1}};
    call.k.paste(peak, 0, Values(1, 16, 1e30F));
    call.v.paste(peak, 0, Values(1, 16, 7));
    for_each_isa([&] {
      EXPECT_TRUE(same_bits(call.run(), Values(9, 16, 7)));
      EXPECT_TRUE(same_bits(call.alone(0).run(), Values(1, 16, 7)));
    });
  }
}

TEST(Digests, OfAttention) {
  if (cpu_misrounds_f16_ties()) GTEST_SKIP() << "this CPU misrounds f16 ties";
  for_each_isa([] {
    Random random(1);
    uint64_t digest = 0;
    for (int call = 0; call < 24; ++call) {
      const Values result = random_attention(random, call % 2 == 0 ? 2 : 24, 330).run();
      for (const float value : result.data)
        digest = (digest ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3;
    }
    EXPECT_EQ(digest, 0x62c980b6fee41b2aU) << std::hex << digest;
  });
}

TEST(Attention, ScratchIsBoundedAtTheLimits) {
  SKIP_IF_SCALED_DOWN();
  // Strides of 0 stand for operands of this size, and the mask lets each query see 2000 keys.
  const Input one(Values(1, 1, 1), DType::f32);
  const auto repeated = [&](int64_t rows) {
    return ConstBatch({one.view().data, DType::f32, rows, kLargestHead, 0, 0}, {{1, 0}, {1, 0}});
  };
  std::vector<uint8_t> flags(kMostMaskedKeys + 8);
  std::fill_n(flags.begin() + 1000, 2000, 1);
  const ConstMatrix mask = ConstMatrix::row_major(flags.data(), DType::u8, 8, kMostMaskedKeys, 1);
  std::thread([&] {
    set_num_threads(1);
    const Output out(8, kLargestHead);
    attention(repeated(8), repeated(kMostMaskedKeys), repeated(kMostMaskedKeys),
              as_heads(out.view(), 1, 1), {.mask = ConstBatch(mask, {{1, 0}, {1, 0}})});
    EXPECT_TRUE(out.holds(Values(8, kLargestHead, 1)));
    EXPECT_LE(cpu::default_context().arena.bytes(), cpu::kScratchLimit);
  }).join();
}

TEST(Attention, BadArgumentsAreRefusedBeforeAnyWrite) {
  const Input input(Values(24, 8, 1), DType::f32);
  const Input halves(Values(24, 8, 1), DType::bf16);
  const Output result(24, 8);
  const ConstBatch x = as_heads(input.view(), 2, 3);
  const Batch out = as_heads(result.view(), 2, 3);
  const auto with = [&](const AttentionOptions& options) {
    return [=] { attention(x, x, x, out, options); };
  };
  const auto with_kv = [&](const ConstBatch& k, const ConstBatch& v) {
    return [=] { attention(x, k, v, out); };
  };
  const ConstBatch two_heads = as_heads(input.view(), 2, 2);
  EXPECT_TRUE(refuses(Kind::value, {"3 heads", "k has 2"}, with_kv(two_heads, two_heads)));
  EXPECT_TRUE(refuses(Kind::value, {"v is [2, 2, 6, 8]"}, with_kv(x, two_heads)));
  EXPECT_TRUE(
      refuses(Kind::value, {"k is [1, 3, 8, 8]"}, with_kv(as_heads(input.view(), 1, 3), x)));
  EXPECT_TRUE(refuses(Kind::value, {"k", "two axes"}, with_kv(input.view(), x)));
  EXPECT_TRUE(refuses(Kind::type, {"bfloat16"}, with_kv(x, as_heads(halves.view(), 2, 3))));
  EXPECT_TRUE(refuses(Kind::value, {"out", "v"}, with_kv(x, as_heads(ConstMatrix(result), 2, 3))));
  EXPECT_TRUE(refuses(Kind::value, {"window is 0"}, with({.causal = true, .window = 0})));
  EXPECT_TRUE(refuses(Kind::value, {"without causal"}, with({.window = 2})));
  EXPECT_TRUE(refuses(Kind::value, {"scale"}, with({.scale = kNaN})));
  EXPECT_TRUE(refuses(Kind::value, {"softcap"}, with({.softcap = 0})));
  EXPECT_TRUE(refuses(Kind::value, {"mask is [24, 8]", "[2, 4]"}, with({.mask = input.view()})));
  EXPECT_TRUE(refuses(Kind::value, {"broadcast to [2, 3, 4, 4]"}, with({.mask = x})));
  const Input additive(Values(2, 4, -kInf), DType::f32);
  EXPECT_TRUE(refuses(Kind::value, {"additive"}, with({.mask = additive.view()})));
  EXPECT_TRUE(result.holds(Values(24, 8, kNaN)));
}

TEST(Attention, FromC) {
  Random random(1);
  Attention call{.batch = 2, .q_heads = 2, .kv_heads = 2, .queries = 5, .keys = 5};
  call.q = call.k = call.v = random_values(random, DType::f32, 20, 16);
  call.mask = Values(2, 5, 1);
  call.mask(1, 0) = 0;
  call.options = {.causal = true, .window = 3, .scale = 2.0F, .softcap = 1.5F};
  const Input x(call.q, DType::f32);
  const Input mask(call.mask, DType::u8);
  const Output out(20, 16);
  const auto heads = [](const ConstMatrix& tall) {
    return slantile_heads{to_c(tall.block(0, 0, 5, 16)), 2, 10 * tall.row_stride, 2,
                          5 * tall.row_stride};
  };
  const slantile_matrix key_mask = to_c(mask.view());
  slantile_attention_options options{&key_mask, nullptr, 1, 3, &*call.options.scale, 1.5F};
  EXPECT_EQ(slantile_attention(heads(x), heads(x), heads(x), heads(out), &options), SLANTILE_OK);
  EXPECT_TRUE(out.holds(call.run()));
  options.window = -1;
  EXPECT_EQ(slantile_attention(heads(x), heads(x), heads(x), heads(out), &options),
            SLANTILE_BAD_VALUE);
}

}  // namespace
}  // namespace slantile::rig
