// The elementary functions, against formulas in f64 on the C library's functions.
#include <bit>
#include <numbers>

#include "cpu/simd/math.hpp"
#include "cpu/simd/portable/portable.hpp"
#include "rig/rowwise.hpp"

namespace slantile::rig {
namespace {

double exact(Activation function, double x) {
  const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
  switch (function) {
    case Activation::none:
      return x;
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    case Activation::quick_gelu:
      return x * sigmoid(1.702 * x);
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:
      return std::tanh(x);
  }
  return 0;
}

Values activated(Activation function, const Values& x) {
  return result_of(x, [&](auto from, auto to) { activate(function, from, to); });
}

TEST(Exp, IsWithinAnUlpAndExactAtItsEnds) {
  using V = cpu::Portable;
  const auto whole = [](float x) { return cpu::math::exp<V>(V::broadcast(x))[0]; };
  const auto half = [](float x) { return cpu::math::exp_nonpositive<V>(V::broadcast(x))[0]; };
  Random random(1);
  for (int round = 0; round < 2000; ++round) {
    const float x = static_cast<float>(random.between(-11000000, 8870000)) * 1e-5F;
    ASSERT_TRUE(near(whole(x), std::exp(double{x}), 1)) << x;
    ASSERT_EQ(half(-std::abs(x)), std::abs(x) > 87.3F ? 0 : whole(-std::abs(x))) << x;
  }
  EXPECT_TRUE(same_bits(row_of({whole(-kInf), whole(0), whole(88.8F), whole(kInf), whole(kNaN)}),
                        row_of({0, 1, kInf, kInf, kNaN})));
  EXPECT_TRUE(same_bits(row_of({half(-kInf), half(0), half(kNaN)}), row_of({0, 1, kNaN})));
}

TEST(Activations, AreWithinFourUlpEverywhere) {
  for_seeds(2, [](Random& random) {
    // Row 0 has any finite bits. The others cover the curved parts, and the tails to their ends.
    Values x(4, 2000);
    for (int64_t col = 0; col < x.cols; ++col) {
      x(0, col) = std::bit_cast<float>(static_cast<uint32_t>(random.bits()));
      if (!std::isfinite(x(0, col))) x(0, col) = 0;
      for (int64_t row = 1; const float reach : {1.0F, 16.0F, 128.0F}) {
        x(row++, col) = static_cast<float>(random.between(-(1 << 24), 1 << 24)) * 0x1p-24F * reach;
      }
    }
    for_each_isa([&] {
      for (const Activation function : kActivations) {
        const Values got = activated(function, x);
        for (size_t i = 0; i < x.data.size(); ++i) {
          ASSERT_TRUE(near(got.data[i], exact(function, x.data[i]), 4))
              << "function " << static_cast<int>(function) << " of " << x.data[i];
        }
      }
    });
  });
}

TEST(Activations, TakeTheirLimitsAndKeepNaN) {
  const Values x = row_of({-kInf, -0.0F, 0, kInf, kNaN});
  for_each_isa([&] {
    for (const Activation function :
         {Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::quick_gelu}) {
      EXPECT_TRUE(same_bits(activated(function, x), row_of({-0.0F, -0.0F, 0, kInf, kNaN})));
    }
    EXPECT_TRUE(same_bits(activated(Activation::relu, x), row_of({0, -0.0F, 0, kInf, kNaN})));
    EXPECT_TRUE(same_bits(activated(Activation::sigmoid, x), row_of({0, 0.5F, 0.5F, 1, kNaN})));
    EXPECT_TRUE(same_bits(activated(Activation::tanh, x), row_of({-1, -0.0F, 0, 1, kNaN})));
  });
}

}  // namespace
}  // namespace slantile::rig
