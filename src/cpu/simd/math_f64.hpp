// Elementary functions of one f64, for values that are computed seldom or need more than f32's
// digits. Unlike libm's, they give the same bits everywhere: they use only IEEE addition,
// multiplication and division. The coefficients are those of the Taylor series.
#pragma once

#include <cstdint>

#include "base/inline.hpp"

namespace slantile::cpu::f64 {

inline constexpr double kPi = 3.141592653589793;
/// The first part of each constant is short enough for its product with an integer to be exact.
inline constexpr double kLn2High = 0x1.62e42feep-1;
inline constexpr double kLn2Low = 1.9082149292705877e-10;
inline constexpr double kHalfPiHigh = 0x1.921fb6p0;
inline constexpr double kHalfPiLow = -4.3711390001862426e-08;
/// Adding this rounds to an integer, which the low bits of the sum then hold.
inline constexpr double kRounder = 0x1.8p52;
inline constexpr int kFractionBits = 52;

SLANTILE_LOCAL uint64_t to_bits(double x) { return __builtin_bit_cast(uint64_t, x); }
SLANTILE_LOCAL double from_bits(uint64_t bits) { return __builtin_bit_cast(double, bits); }

/// For |x| below 700.
SLANTILE_LOCAL double exp(double x) {
  const double rounded = x * (1 / kLn2High) + kRounder;
  const double k = rounded - kRounder;
  const double r = (x - k * kLn2High) - k * kLn2Low;
  double sum = 1;
  for (int n = 14; n >= 1; --n) sum = 1 + sum * r / n;
  return from_bits(to_bits(sum) + (to_bits(rounded) << kFractionBits));
}

/// For a positive normal number, or NaN.
SLANTILE_LOCAL double log(double x) {
  if (__builtin_isnan(x)) return x;
  // x = 2^k * m with m between sqrt(1/2) and sqrt(2), and log(m) = 2 * atanh(s).
  const int64_t k = static_cast<int64_t>(to_bits(x) - to_bits(0.7071067811865476)) >> kFractionBits;
  const double m = from_bits(to_bits(x) - (static_cast<uint64_t>(k) << kFractionBits));
  const double s = (m - 1) / (m + 1);
  double sum = 0;
  SLANTILE_UNROLL
  for (int n = 21; n >= 3; n -= 2) sum = (sum + 2.0 / n) * (s * s);
  return static_cast<double>(k) * kLn2High + (2 * s + (s * sum + static_cast<double>(k) * kLn2Low));
}

struct SinCos {
  double sin;
  double cos;
};

/// Within 1e-12 for |x| up to 2^29. It has no branches, so that a loop over it is vectorised.
SLANTILE_LOCAL SinCos sin_cos(double x) {
  const double rounded = x * (2 / kPi) + kRounder;
  const double k = rounded - kRounder;
  const double r = (x - k * kHalfPiHigh) - k * kHalfPiLow;
  double sine = 1;
  double cosine = 1;
  SLANTILE_UNROLL
  for (int n = 12; n >= 2; n -= 2) {
    sine = 1 - sine * (r * r * (1.0 / (n * (n + 1))));
    cosine = 1 - cosine * (r * r * (1.0 / (n * (n - 1))));
  }
  // Each quarter turn exchanges the two, and changes one sign.
  const uint64_t quarters = to_bits(rounded);
  const uint64_t exchange = (to_bits(sine * r) ^ to_bits(cosine)) & (0 - (quarters & 1));
  return {from_bits(to_bits(sine * r) ^ exchange ^ (quarters >> 1 << 63)),
          from_bits(to_bits(cosine) ^ exchange ^ ((quarters + 1) >> 1 << 63))};
}

}  // namespace slantile::cpu::f64
