// Elementary functions of f32 vectors, over the trait V of vector.hpp.
//
// They use only IEEE addition, multiplication, division and FMA, comparisons and bit operations, so
// every instruction set gives the same bits, NaN payloads aside. NaN gives NaN, and an infinity
// gives the function's limit. Each result is within 4 ulp of the true value, denormal ones too.
//
// The coefficients are minimax fits, found by Lawson's reweighted least squares on Chebyshev nodes.
// They were rounded to f32 one at a time, lowest power first, and the rest were fitted again.
#pragma once

#include "cpu/simd/vector.hpp"
#include "slantile/activation.hpp"

namespace slantile::cpu::math {

template <class V>
struct BitsOf {
  // g++ ignores this attribute in a `using` that depends on a template parameter.
  typedef uint32_t Type __attribute__((vector_size(V::kLanes * sizeof(uint32_t))));
};

template <class V>
SLANTILE_LOCAL typename BitsOf<V>::Type to_bits(typename V::Vec x) {
  return __builtin_bit_cast(typename BitsOf<V>::Type, x);
}

template <class V>
SLANTILE_LOCAL typename V::Vec from_bits(typename BitsOf<V>::Type bits) {
  return __builtin_bit_cast(typename V::Vec, bits);
}

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr int kFractionBits = 23;

template <class V>
SLANTILE_LOCAL typename V::Vec abs(typename V::Vec x) {
  return from_bits<V>(to_bits<V>(x) & ~kSignBit);
}

/// Gives `magnitude`, which is not negative, the sign of x.
template <class V>
SLANTILE_LOCAL typename V::Vec with_sign_of(typename V::Vec x, typename V::Vec magnitude) {
  return from_bits<V>(to_bits<V>(magnitude) | (to_bits<V>(x) & kSignBit));
}

/// A NaN passes through this clamp and the next.
template <class V>
SLANTILE_LOCAL typename V::Vec at_least(typename V::Vec x, float least) {
  const auto bound = V::broadcast(least);
  return x < bound ? bound : x;
}

template <class V>
SLANTILE_LOCAL typename V::Vec at_most(typename V::Vec x, float most) {
  const auto bound = V::broadcast(most);
  return bound < x ? bound : x;
}

/// x * factor + addend, rounded once.
template <class V>
SLANTILE_LOCAL typename V::Vec scale_add(typename V::Vec x, float factor, typename V::Vec addend) {
  return V::fma(x, V::broadcast(factor), addend);
}

/// The coefficients start with the constant term.
template <class V, int kTerms>
SLANTILE_LOCAL typename V::Vec polynomial(typename V::Vec x, const float (&coefficients)[kTerms]) {
  auto sum = V::broadcast(coefficients[kTerms - 1]);
  SLANTILE_UNROLL
  for (int i = kTerms - 2; i >= 0; --i) sum = V::fma(sum, x, V::broadcast(coefficients[i]));
  return sum;
}

/// An argument of exp, written as k * ln(2) + r with k an integer and |r| <= ln(2) / 2.
template <class V>
struct Reduced {
  typename V::Vec r;
  /// k + 127 in the place of an f32's exponent. For k from -126 to 127 these are the bits of 2^k.
  typename BitsOf<V>::Type power;
};

/// Adding this rounds to an integer k, and leaves k + 127 in the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23F + 127;
inline constexpr float kLog2E = 1.44269504F;
/// The first part of ln(2) is short enough for its product with k to be exact.
inline constexpr float kLn2High = 0x1.62e4p-1F;
inline constexpr float kLn2Low = 1.4286068e-06F;

template <class V>
SLANTILE_LOCAL Reduced<V> reduce(typename V::Vec x) {
  const auto rounded = scale_add<V>(x, kLog2E, V::broadcast(kRounder));
  const auto k = rounded - kRounder;
  return {scale_add<V>(k, -kLn2Low, scale_add<V>(k, -kLn2High, x)), to_bits<V>(rounded)
                                                                        << kFractionBits};
}

/// Reduces x * (high + low). Rounding that product first would cost exp up to 64 ulp.
template <class V>
SLANTILE_LOCAL Reduced<V> reduce_product(typename V::Vec x, typename V::Vec high,
                                         typename V::Vec low) {
  const auto rounded = scale_add<V>(x * high, kLog2E, V::broadcast(kRounder));
  const auto k = rounded - kRounder;
  return {V::fma(x, high, k * -kLn2High) + V::fma(x, low, k * -kLn2Low), to_bits<V>(rounded)
                                                                             << kFractionBits};
}

/// (exp(r) - 1 - r) / r^2, for a reduced argument.
template <class V>
SLANTILE_LOCAL typename V::Vec exp_curvature(typename V::Vec r) {
  return polynomial<V>(
      r, {4.9999994e-01F, 1.6666521e-01F, 4.1668262e-02F, 8.368673e-03F, 1.3820995e-03F});
}

template <class V>
SLANTILE_LOCAL typename V::Vec exp_of_reduced(typename V::Vec r) {
  const auto one = V::broadcast(1);
  return V::fma(V::fma(exp_curvature<V>(r), r, one), r, one);
}

/// exp for x <= 0, as softmax needs it. It is exactly 1 at 0. Below -87.3, where the result would
/// soon be a denormal, which is slow, it is exactly 0.
template <class V>
SLANTILE_LOCAL typename V::Vec exp_nonpositive(typename V::Vec x) {
  // At -88, k is -127, whose `power` has the bits of zero.
  const auto [r, power] = reduce<V>(x < -87.3F ? V::broadcast(-88) : x);
  return exp_of_reduced<V>(r) * from_bits<V>(power);
}

template <class V>
SLANTILE_LOCAL typename V::Vec exp(typename V::Vec x) {
  const auto [r, power] = reduce<V>(at_most<V>(at_least<V>(x, -105), 89));
  // 2^k may be out of range, so it is applied as two factors.
  const auto last = x < 0 ? V::broadcast(0x1p-64F) : V::broadcast(0x1p64F);
  return exp_of_reduced<V>(r) * from_bits<V>(power + bits_of(1) - to_bits<V>(last)) * last;
}

template <class V>
SLANTILE_LOCAL typename V::Vec tanh(typename V::Vec x) {
  const auto magnitude = at_most<V>(abs<V>(x), 10);
  const auto [r, power] = reduce<V>(magnitude + magnitude);
  const auto scale = from_bits<V>(power);
  const auto less_one = V::fma(V::fma(exp_curvature<V>(r) * r, r, r), scale, scale - 1);
  return with_sign_of<V>(x, less_one / (less_one + 2));
}

/// numerator / (1 + exp(z)), for z from -40 to 130. The lanes that are `far` include every z
/// above 88. Both sides of their quotient are scaled down, so that exp(z) does not overflow.
template <class V, class Mask>
SLANTILE_LOCAL typename V::Vec logistic(typename V::Vec numerator, Reduced<V> z, Mask far) {
  const auto scale = far ? V::broadcast(0x1p-64F) : V::broadcast(1);
  const auto power = from_bits<V>(z.power + to_bits<V>(scale) - bits_of(1));
  return numerator * scale / V::fma(exp_of_reduced<V>(z.r), power, scale);
}

template <class V>
SLANTILE_LOCAL typename V::Vec sigmoid(typename V::Vec x) {
  const auto clamped = at_most<V>(at_least<V>(x, -120), 30);
  return logistic<V>(V::broadcast(1), reduce<V>(-clamped), x < -64);
}

template <class V>
SLANTILE_LOCAL typename V::Vec silu(typename V::Vec x) {
  const auto numerator = at_least<V>(x, -120);
  return logistic<V>(numerator, reduce<V>(-at_most<V>(numerator, 30)), x < -64);
}

template <class V>
SLANTILE_LOCAL typename V::Vec quick_gelu(typename V::Vec x) {
  const auto numerator = at_least<V>(x, -70);
  const auto z = reduce_product<V>(at_most<V>(numerator, 20), V::broadcast(-1.702F),
                                   V::broadcast(2.193451e-08F));
  return logistic<V>(numerator, z, x < -32);
}

/// Computed as x * sigmoid(x * (a + b * x^2)), which has no cancellation for negative x.
template <class V>
SLANTILE_LOCAL typename V::Vec gelu_tanh(typename V::Vec x) {
  // These are -a and -b, in two parts each. kAHigh is short enough for kAHigh - high to be exact.
  constexpr float kAHigh = -0x1.98846p0F;
  constexpr float kALow = 7.6059644e-07F;
  constexpr float kBHigh = -0.071354814F;
  constexpr float kBLow = -2.3988325e-09F;
  const auto numerator = at_least<V>(x, -11.25F);
  const auto clamped = at_most<V>(numerator, 6);
  const auto square = clamped * clamped;
  const auto high = scale_add<V>(square, kBHigh, V::broadcast(kAHigh));
  auto low = scale_add<V>(square, kBHigh, kAHigh - high);
  low += scale_add<V>(square, kBLow, V::broadcast(kALow));
  low = scale_add<V>(V::fma(clamped, clamped, -square), kBHigh, low);
  return logistic<V>(numerator, reduce_product<V>(clamped, high, low), x < -8);
}

/// Computed as max(x, 0) - a * Q(a), where a = |x| and Q is the normal distribution's upper tail.
/// Q(a) = exp(-a^2 / 2) / (2 + a * slope), and the slope rises smoothly to sqrt(2 pi).
template <class V>
SLANTILE_LOCAL typename V::Vec gelu(typename V::Vec x) {
  const auto a = at_most<V>(abs<V>(x), 15);
  const auto shortfall =
      polynomial<V>(a, {9.108576e-01F, 5.599141e-01F, 1.5779607e-01F, 1.9399881e-02F}) /
      polynomial<V>(a, {1, 9.146697e-01F, 3.9505985e-01F, 9.100275e-02F, 9.701109e-03F});
  const auto denominator = V::fma(a, 2.5066283F - shortfall, V::broadcast(2));
  const auto [r, power] = reduce_product<V>(a, a * -0.5F, V::zero());
  const auto numerator = V::fma(a * r, V::fma(exp_curvature<V>(r), r, V::broadcast(1)), a);
  // The tail is kept 2^64 times too large until the last rounding, so that it is no denormal.
  const auto tail = numerator / denominator * from_bits<V>(power + (64U << kFractionBits));
  return scale_add<V>(tail, -0x1p-64F, at_least<V>(x, 0));
}

template <class V, Activation kActivation>
SLANTILE_LOCAL typename V::Vec activate(typename V::Vec x) {
  if constexpr (kActivation == Activation::silu) return silu<V>(x);
  if constexpr (kActivation == Activation::gelu) return gelu<V>(x);
  if constexpr (kActivation == Activation::gelu_tanh) return gelu_tanh<V>(x);
  if constexpr (kActivation == Activation::quick_gelu) return quick_gelu<V>(x);
  if constexpr (kActivation == Activation::relu) return at_least<V>(x, 0);
  if constexpr (kActivation == Activation::sigmoid) return sigmoid<V>(x);
  if constexpr (kActivation == Activation::tanh) return tanh<V>(x);
  return x;
}

template <Activation kValue>
struct ActivationConstant {
  static constexpr Activation value = kValue;
};

/// Calls `body` with `activation` as an ActivationConstant.
template <class Body>
SLANTILE_LOCAL void with_activation(Activation activation, const Body& body) {
  constexpr int kCount = static_cast<int>(Activation::tanh) + 1;
  with_constant<kCount>(static_cast<int>(activation) + 1, [&](auto number) SLANTILE_INLINE_LAMBDA {
    body(ActivationConstant<static_cast<Activation>(number.value - 1)>{});
  });
}

}  // namespace slantile::cpu::math
