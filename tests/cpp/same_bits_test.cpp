// The same-bits promise as a user meets it: one result of the library against another.
#include <array>
#include <functional>

#include "rig/rig.hpp"
#include "runtime/float_mode.hpp"

namespace slantile::rig {
namespace {

Values multiply(const ConstMatrix& a, const ConstMatrix& b, const MatmulOptions& options = {}) {
  const Output out(a.rows, b.cols);
  matmul(a, b, out, options);
  return out.values();
}

TEST(SameBits, ARowAloneAndInABatch) {
  const int64_t m = scale() < 1 ? 26 : 2048;
  const MatmulData data = random_data({.m = m, .k = 300, .n = 20});
  const Input a(data.a, DType::bf16);
  const Input b(data.b, DType::bf16, Storage::col);
  for_each_isa([&] {
    const Values whole = multiply(a, b);
    for (const int64_t row : {int64_t{0}, int64_t{13}, m - 1}) {
      EXPECT_TRUE(
          same_bits(multiply(a.view().block(row, 0, 1, 300), b), whole.block(row, 0, 1, 20)));
    }
  });
}

TEST(SameBits, AnyBlockOfTheOutput) {
  for_seeds(40, [](Random& random) {
    const int64_t k = random.between(1, 600);
    const Input a(random_values(random, DType::f16, 20, k), DType::f16);
    const Input b(random_values(random, DType::f16, k, 50), DType::f16,
                  random.pick({Storage::row, Storage::col}));
    const int64_t row = random.between(0, 19);
    const int64_t col = random.between(0, 49);
    const int64_t m = random.between(1, 20 - row);
    const int64_t n = random.between(1, 50 - col);
    const Values expected = multiply(a, b).block(row, col, m, n);
    for_each_isa([&] {
      EXPECT_TRUE(same_bits(multiply(a.view().block(row, 0, m, k), b.view().block(0, col, k, n)),
                            expected));
    });
  });
}

TEST(SameBits, AnyThreadCount) {
  for (const int64_t threads : {1, 2, 3, 6, 17}) {
    Plan plan = plan_with(Kernel::stream);
    plan.tile_n = 16;
    plan.threads = threads;
    if (!in_sample()) continue;
    ASSERT_TRUE(matmul_is_exact({.m = 1, .k = 56, .n = 444, .threads = threads}));
    ASSERT_TRUE(matmul_is_exact({.m = 1, .k = 444, .n = 56, .threads = threads}));
    ASSERT_TRUE(matmul_is_exact({.m = 1, .k = 56, .n = 444, .plan = plan, .threads = threads}));
  }
}

TEST(SameBits, EveryEntryPoint) {
  for_seeds(30, [](Random& random) {
    const MatmulCase p{
        .m = random.between(1, 20), .k = random.between(1, 600), .n = random.between(1, 40)};
    const MatmulData data = random_data(p);
    const Input a(data.a, DType::bf16);
    const Input b(data.b, DType::bf16);
    const Values expected = multiply(a, b);
    const ConstVector all_rows = ConstVector::contiguous(&p.m, DType::i64, 1);
    const ConstBatch a_batch = stacked(a.view(), 1);
    const ConstBatch b_batch = stacked(b.view(), 1);
    const std::array<std::function<void(const Matrix&)>, 4> calls{
        [&](const Matrix& out) { matmul(a, pack(b), out); },
        [&](const Matrix& out) {
          matmul(b.view().transposed(), a.view().transposed(), out.transposed());
        },
        [&](const Matrix& out) {
          masked_bmm(a_batch, b_batch, stacked(out, 1), {.lengths = all_rows});
        },
        [&](const Matrix& out) { grouped_matmul(a, b_batch, all_rows, out); }};
    for_each_isa([&] {
      for (const auto& call : calls) {
        const Output out(p.m, p.n);
        call(out);
        EXPECT_TRUE(out.holds(expected)) << "call " << &call - calls.data();
      }
    });
  });
}

using Terms = std::initializer_list<std::pair<int64_t, float>>;

float sum_of(Terms terms, DType dtype) {
  Values row(1, 768);
  for (const auto& [k, value] : terms) row(0, k) = value;
  return multiply(Input(row, dtype), Input(Values(768, 1, 1), dtype))(0, 0);
}

constexpr float kBig = 0x1p24;  // adding 1 to it changes nothing, and adding 2 does

// Numbers worked out by hand, so that the reference and the library cannot share a misreading.
TEST(SameBits, TheOrderOfSummation) {
  const auto sum = [](Terms terms) { return sum_of(terms, DType::f32); };
  for_each_isa([&] {
    EXPECT_EQ(sum({{0, kBig}, {254, 1}, {255, 1}}), kBig);
    EXPECT_EQ(sum({{0, 1}, {1, 1}, {255, kBig}}), kBig + 2);
    EXPECT_EQ(sum({{0, kBig}, {255, 1}, {256, 1}}), kBig);
    EXPECT_EQ(sum({{0, kBig}, {256, 1}, {511, 1}}), kBig + 2);
    EXPECT_EQ(sum({{0, kBig}, {256, 1}, {512, 1}}), kBig);
  });
}

TEST(SameBits, EachFamilyHasItsOwnOrderForBf16) {
  const auto sum = [](Terms terms) { return sum_of(terms, DType::bf16); };
  for_each_isa([&] {
    const Family family = family_of(info().isa);
    const auto gain_on = [&](Family which) { return kBig + (family == which ? 2 : 0); };
    // FMAs take blocks of 256 in order of k. AMX sums the even and the odd elements apart.
    EXPECT_EQ(sum({{0, kBig}, {256, 1}, {511, 1}}), gain_on(Family::fma));
    EXPECT_EQ(sum({{0, 1}, {2, kBig}, {3, 1}}), kBig);
    EXPECT_EQ(sum({{0, kBig}, {3, 1}, {31, 1}}), gain_on(Family::amx));
    EXPECT_EQ(sum({{0, 0x1p-130}}), 0);
  });
}

/// Whether this processor, or its emulator, flushes a result that rounds up to 2^-126.
bool x86_flushes_too_soon() {
#if defined(__x86_64__)
  volatile float nearly = 0x1p-126F * (1 + 0x1p-23F);
  const cpu::FlushDenormals mode;
  nearly = nearly * (1 - 0x1p-23F);
  return nearly == 0;
#else
  return false;
#endif
}

// Arm's own mode would flush the first of these sums.
TEST(SameBits, Bf16SumsAreFlushedAfterRounding) {
  if (x86_flushes_too_soon()) GTEST_SKIP() << "this emulator flushes before it rounds";
  for (const auto& [less, sum] : {std::pair{0x1p-89F, 0x1p-126F}, {0x1.8p-88F, 0.0F}}) {
    for (const int64_t rows : {1, 20}) {
      Values a(rows, 2, 0x1p-63F);
      a.paste(0, 1, Values(rows, 1, -less));
      for_each_isa([&, expected = Values(rows, 32, sum)] {
        if (family_of(info().isa) != Family::fma) return;
        EXPECT_TRUE(
            same_bits(multiply(Input(a, DType::bf16), Input(Values(2, 32, 0x1p-63F), DType::bf16)),
                      expected));
      });
    }
  }
}

// Arm starts a tile again when it meets an underflow, with some of the tile already written.
TEST(SameBits, Bf16UnderflowsAnywhereInAProduct) {
  if (x86_flushes_too_soon()) GTEST_SKIP() << "this emulator flushes before it rounds";
  for_seeds(100, [](Random& random) {
    MatmulCase product = random_matmul_case(random, random.pick({4, 60}), 700, 100);
    product.a_type = product.b_type = DType::bf16;
    if (product.m * product.k * product.n == 0 || product.alpha == 0) return;
    MatmulData data = random_data(product);
    const int64_t row = random.between(0, product.m - 1);
    const int64_t col = random.between(0, product.n - 1);
    for (int64_t k = 0; k < product.k; ++k) {
      data.a(row, k) *= 0x1p-62F;
      data.b(k, col) *= 0x1p-62F;
    }
    EXPECT_TRUE(matmul_is_exact(product, data));
  });
}

}  // namespace
}  // namespace slantile::rig
