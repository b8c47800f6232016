// The quantised formats, one value at a time. Every kernel gives these same codes and scales.
//
// A "peak" is the largest `magnitude_bits` of a row or block. As integers those order as the
// magnitudes do, with Inf and then NaN above all else.
#pragma once

#include <cstdint>

#include "base/inline.hpp"
#include "format/floats.hpp"
#include "slantile/formats.hpp"

namespace slantile {

inline constexpr uint32_t kInfinityBits = 0x7f800000U;
inline constexpr uint32_t kNanBits = 0x7fc00000U;

SLANTILE_LOCAL uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7fffffffU; }

/// Element `index` of a row, from the byte that holds it.
SLANTILE_LOCAL uint32_t nibble_of(uint32_t byte, int64_t index) {
  return (index % 2 == 0 ? byte : byte >> 4) & 0xfU;
}

/// The value of a code before it is scaled. A zero whose code has the sign bit set is -0. Only host
/// code can call this, since it reads the table of formats.
static constexpr float code_value(QuantFormat format, uint32_t code) {
  const int32_t integer = integer_of(format, code);
  if (integer == 0 && (code >> (traits_of(format).bits - 1) & 1U) != 0) return -0.0F;
  return static_cast<float>(integer) * traits_of(format).unit;
}

// --- Two's complement formats. `qmax` is the largest code, such as 7 or 127.

SLANTILE_LOCAL float int_scale(uint32_t peak, float clip_ratio, int32_t qmax) {
  if (peak >= kInfinityBits) return float_of(kNanBits);
  return float_of(peak) * clip_ratio / static_cast<float>(qmax);
}

SLANTILE_LOCAL int32_t int_code(float value, float scale, int32_t qmax) {
  if (!(scale > 0)) return 0;
  const float quotient = value / scale;
  if (quotient >= static_cast<float>(qmax)) return qmax;
  if (quotient <= static_cast<float>(-qmax - 1)) return -qmax - 1;
  // The sum has no bits below 1, so the addition rounds to the nearest even integer.
  return static_cast<int32_t>(bits_of(quotient + 0x1.8p23F) - bits_of(0x1.8p23F));
}

// --- MXFP4: E2M1 codes, and an E8M0 exponent for each block.

inline constexpr uint32_t kE8m0One = 127;
inline constexpr uint32_t kMxNan = 255;

SLANTILE_LOCAL float e8m0_value(uint32_t exponent) {
  if (exponent == kMxNan) return float_of(kNanBits);
  return float_of(exponent == 0 ? 0x00400000U : exponent << 23);
}

/// What to add to a peak so that its exponent field becomes the block's exponent. Both rules are
/// exact this way: with `dst_max`, the sum carries just when the peak's fraction exceeds its own.
SLANTILE_LOCAL int32_t mx_offset(float dst_max) {
  if (is_zero(dst_max)) return -(2 << 23);
  return (127 << 23) + 0x7fffff - static_cast<int32_t>(bits_of(dst_max));
}

SLANTILE_LOCAL uint32_t mx_exponent(uint32_t peak, int32_t offset) {
  if (peak >= kInfinityBits) return kMxNan;
  const int32_t sum = static_cast<int32_t>(peak) + offset;
  return sum < 0 ? 0 : static_cast<uint32_t>(sum) >> 23;
}

/// `exponent` is the `mx_exponent` of the value's block.
SLANTILE_LOCAL uint32_t mx_code(float value, uint32_t exponent) {
  if (exponent == kMxNan) return 0;
  const float x = float_of(magnitude_bits(value)) * float_of((254 - exponent) << 23);
  // A tie goes to the even code.
  const int passed = int{x > 0.25F} + int{x >= 0.75F} + int{x > 1.25F} + int{x >= 1.75F} +
                     int{x > 2.5F} + int{x >= 3.5F} + int{x > 5.0F};
  return static_cast<uint32_t>(passed) | (bits_of(value) >> 28 & 8U);
}

}  // namespace slantile
