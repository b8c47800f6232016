// Conversions, special values and the floating-point mode.
#include <array>
#include <bit>
#include <cmath>
#include <thread>
#include <vector>

#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

constexpr std::array k16BitTypes{DType::bf16, DType::f16};

// Every number of a 16-bit type. Scaled down: a sample, and those next to a change of regime.
std::vector<float> numbers_of(DType dtype) {
  const int infinity = dtype == DType::f16 ? 0x7c00 : 0x7f80;
  const int smallest_normal = dtype == DType::f16 ? 0x400 : 0x80;
  std::vector<float> numbers;
  for (int index = 0; index < 0x10000; ++index) {
    const int magnitude = index & 0x7fff;
    const auto near = [&](int edge) { return std::abs(magnitude - edge) <= 2; };
    if (near(0) || near(smallest_normal) || near(infinity) || near(0x7fff) || in_sample()) {
      const auto code = static_cast<uint16_t>(index);
      numbers.push_back(load(dtype, &code));
    }
  }
  return numbers;
}

Values row_of(const std::vector<float>& numbers) {
  Values row(1, std::ssize(numbers));
  row.data = numbers;
  return row;
}

TEST(Numerics, EveryRoundingCaseOfTheOutput) {
  for (const DType dtype : k16BitTypes) {
    // NaNs whose payload would round to Inf or carry into the sign, and the ends of f32.
    std::vector<float> cases;
    for (const uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU, 0x7f7fffffU, 0x80000001U}) {
      cases.push_back(std::bit_cast<float>(bits));
    }
    for (const float number : numbers_of(dtype)) {
      const auto tie =
          static_cast<float>(number + std::copysign(spacing(dtype, number) / 2, number));
      cases.insert(cases.end(),
                   {number, std::nextafter(tie, -kInf), tie, std::nextafter(tie, kInf)});
    }
    const int64_t n = std::ssize(cases);
    for (const Kernel kernel : kKernels) {
      for (const Storage storage : {Storage::row, Storage::odd}) {
        ASSERT_TRUE(
            matmul_is_exact({.n = n,
                             .a_type = DType::f32,
                             .b_type = DType::f32,
                             .out_type = dtype,
                             .out_storage = storage,
                             .plan = plan_with(kernel)},
                            {.a = Values(1, 1, 1), .b = row_of(cases), .out = Values(1, n)}));
      }
    }
  }
}

TEST(Numerics, EveryNumberIsWidenedExactly) {
  for (const DType dtype : k16BitTypes) {
    const Values all = row_of(numbers_of(dtype));
    const int64_t n = all.cols;
    const Values one(1, 1, 1);
    const Values zeros(1, n);
    for (const Kernel kernel : kKernels) {
      MatmulCase p{.n = n, .a_type = dtype, .b_type = dtype, .plan = plan_with(kernel)};
      for (const Storage storage : {Storage::row, Storage::padded_col, Storage::odd}) {
        p.b_storage = storage;
        ASSERT_TRUE(matmul_is_exact(p, {.a = one, .b = all, .out = zeros}));
      }
      p.bias_type = dtype;
      ASSERT_TRUE(matmul_is_exact(p, {.a = one, .b = zeros, .bias = all, .out = zeros}));
      p.out_type = dtype;
      p.beta = 1;
      ASSERT_TRUE(matmul_is_exact(p, {.a = one, .b = zeros, .bias = zeros, .out = all}));
      ASSERT_TRUE(matmul_is_exact({.m = n, .a_type = dtype, .b_type = dtype, .plan = p.plan},
                                  {.a = all.transposed(), .b = one, .out = Values(n, 1)}));
    }
  }
}

// Kernels may widen the two halves of a 32-bit word differently, and at full vector width only.
TEST(Numerics, DenormalsAtEveryPosition) {
  for (const DType dtype : kFloatTypes) {
    for (const Storage storage : {Storage::row, Storage::col, Storage::packed}) {
      for (const Kernel kernel : kKernels) {
        if (!in_sample()) continue;
        const MatmulCase p{.m = 3,
                           .k = 35,
                           .n = 35,
                           .a_type = dtype,
                           .b_type = dtype,
                           .b_storage = storage,
                           .plan = plan_with(kernel)};
        MatmulData data = random_data(p);
        for (float& value : data.b.data) value = round_to(dtype, value * spacing(dtype, 0) * 128);
        ASSERT_TRUE(matmul_is_exact(p, data));
      }
    }
  }
}

TEST(Numerics, SumsAreWiderThanTheOperands) {
  Values column(4096, 1, 256);
  column.paste(2048, 0, Values(2048, 1, -256));
  const Input a(Values(1, 4096, 256), DType::f16);
  const Input b(column, DType::f16);
  for_each_isa([&] {
    const Output out(1, 1, DType::f16);
    matmul(a, b, out);
    EXPECT_TRUE(out.holds(Values(1, 1, 0)));
  });
}

// Padding K with +0 * +0 would turn a sum of -0 into +0, and a bias of -0 lets that show.
TEST(Numerics, SumsThatUnderflowKeepTheirSign) {
  for (const int64_t k : {1, 3, 17, 257}) {
    for (const Storage storage : {Storage::row, Storage::col, Storage::packed}) {
      for (const Kernel kernel : kKernels) {
        if (!in_sample()) continue;
        ASSERT_TRUE(matmul_is_exact({.k = k,
                                     .n = 17,
                                     .b_storage = storage,
                                     .bias_type = DType::f32,
                                     .plan = plan_with(kernel)},
                                    {Values(1, k, -0x1p-100), Values(k, 17, 0x1p-100),
                                     Values(1, 17, -0.0F), Values(1, 17)}));
      }
    }
  }
}

TEST(Numerics, NanAndInfReachOnlyWhatDependsOnThem) {
  for_seeds(500, [](Random& random) {
    const MatmulCase p = random_matmul_case(random, 26, random.pick({20, 20, 300}), 50);
    MatmulData data = random_data(p);
    for (Values* values : {&data.a, &data.b, &data.bias, &data.out}) {
      for (int count = 0; count < 2 && !values->data.empty(); ++count) {
        // The last row and column are the ones that a kernel might repeat to fill a tile.
        const auto index = [&](int64_t size) {
          return random.one_in(2) ? size - 1 : random.between(0, size - 1);
        };
        const int64_t row = index(values->rows);
        const int64_t col = index(values->cols);
        (*values)(row, col) = random.pick({kNaN, kInf, -kInf, 0.0F, -0.0F});
      }
    }
    ASSERT_TRUE(matmul_is_exact(p, data));
  });
}

// The control register, without the flags that record past exceptions.
#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;  // FTZ and DAZ
constexpr uint64_t kRoundDown = 0x2000;
uint64_t get_mode() { return __builtin_ia32_stmxcsr() & ~0x3fU; }
void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;
constexpr uint64_t kRoundDown = 2 << 22;
uint64_t get_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

// Threads inherit the mode of the one that makes them, so each call starts a new team in it.
void call_in_mode(uint64_t flags, const std::function<void()>& call) {
  std::thread([&] {
    const uint64_t mode = get_mode() | flags;
    set_mode(mode);
    call();
    EXPECT_EQ(get_mode(), mode);
  }).join();
}

TEST(Numerics, TheCallersModeChangesNothingAndIsRestored) {
  const MatmulCase p{.m = 14, .k = 20, .n = 600, .a_type = DType::f32, .b_type = DType::f32};
  MatmulData data = random_data(p);
  for (int64_t k = 0; k < p.k; ++k) data.a(0, k) *= 0x1p-130F;
  const Input a(data.a, DType::f32);
  const Input b(data.b, DType::f32);
  const Input denormals(data.a.block(0, 0, 1, p.k), DType::f32);
  const Input normals(data.a.block(1, 0, 1, p.k), DType::f32);
  const Values expected = reference_matmul(data.a, data.b, {.a_type = DType::f32});
  const ConstVector all_rows = ConstVector::contiguous(&p.m, DType::i64, 1);
  for_each_isa([&] {
    for (const uint64_t flags : {kFlushDenormals, kRoundDown}) {
      const std::array<Output, 4> outs{{{p.m, p.n}, {p.m, p.n}, {p.m, p.n}, {p.m, p.n}}};
      std::array<float, 2> dots{};
      call_in_mode(flags, [&] {
        matmul(a, b, outs[0], {.plan = plan_with(Kernel::tiled)});
        matmul(a, b, outs[1], {.plan = plan_with(Kernel::stream)});
        masked_bmm(stacked(a.view(), 1), b, stacked(outs[2].view(), 1));
        grouped_matmul(a, stacked(b.view(), 1), all_rows, outs[3]);
        dots = {dot(denormals.vector(), normals.vector()), dot(normals.vector(), normals.vector())};
      });
      for (const Output& out : outs) EXPECT_TRUE(out.holds(expected));
      EXPECT_NE(dots[0], 0);
      EXPECT_TRUE(same_bits(dots[0], dot(denormals.vector(), normals.vector())));
      EXPECT_TRUE(same_bits(dots[1], dot(normals.vector(), normals.vector())));
    }
  });
}

#if defined(__aarch64__)
// That format has no infinities: it would read this one as 65536.
TEST(Numerics, ArmsOtherHalfFormatIsNotUsed) {
  constexpr uint64_t kAlternativeHalves = 1 << 26;
  const Input one(Values(1, 1, 1), DType::f16);
  const Input infinities(Values(1, 40, kInf), DType::f16);
  for_each_isa([&] {
    const Output out(1, 40);
    call_in_mode(kAlternativeHalves, [&] { matmul(one, infinities, out); });
    EXPECT_TRUE(out.holds(Values(1, 40, kInf)));
  });
}
#endif

TEST(Numerics, DenormalOptionsAreNotZeroInAnyMode) {
  const Input big(Values(1, 1, 0x1p60), DType::f32);
  const Input denormal(Values(1, 1, 0x1p-140), DType::f32);
  const Output by_alpha(1, 1);
  const Output by_beta(Values(1, 1, 0x1p120), DType::f32);
  const Output by_mask(1, 1);
  call_in_mode(kFlushDenormals, [&] {
    matmul(big, big, by_alpha, {.alpha = 0x1p-140});
    matmul(big, big, by_beta, {.alpha = 0, .beta = 0x1p-140});
    masked_bmm(stacked(big.view(), 1), big, stacked(by_mask.view(), 1), {.mask = denormal.view()});
  });
  EXPECT_TRUE(by_alpha.holds(Values(1, 1, 0x1p-20)));
  EXPECT_TRUE(by_beta.holds(Values(1, 1, 0x1p-20)));
  EXPECT_TRUE(by_mask.holds(Values(1, 1, 0x1p120)));
}

}  // namespace
}  // namespace slantile::rig
