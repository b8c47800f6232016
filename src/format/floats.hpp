// The three operand formats, one value at a time. Every vector conversion gives these same bits,
// NaN payloads aside. Addresses need no alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/inline.hpp"
#include "slantile/dtype.hpp"

namespace slantile {

template <class T>
SLANTILE_LOCAL T load_unaligned(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
SLANTILE_LOCAL void store_unaligned(std::byte* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

SLANTILE_LOCAL uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
SLANTILE_LOCAL float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

/// Unlike `value == 0`, false for a denormal even when the thread treats those as zero.
SLANTILE_LOCAL bool is_zero(float value) { return bits_of(value) << 1 == 0; }

struct Bf16 {
  static constexpr int64_t kSize = 2;
};
struct F16 {
  static constexpr int64_t kSize = 2;
};
struct F32 {
  static constexpr int64_t kSize = 4;
};

/// Calls `body` with the tag of an operand type.
template <class Body>
SLANTILE_LOCAL void with_format(DType dtype, const Body& body) {
  if (dtype == DType::bf16) {
    body(Bf16{});
  } else if (dtype == DType::f16) {
    body(F16{});
  } else {
    body(F32{});
  }
}

SLANTILE_LOCAL float read(F32 /*format*/, const std::byte* from) {
  return load_unaligned<float>(from);
}

SLANTILE_LOCAL float read(Bf16 /*format*/, const std::byte* from) {
  return float_of(uint32_t{load_unaligned<uint16_t>(from)} << 16);
}

SLANTILE_LOCAL float read(F16 /*format*/, const std::byte* from) {
  const uint32_t half = load_unaligned<uint16_t>(from);
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7fffU;
  if (magnitude >= 0x7c00U) return float_of(sign | 0x7f800000U | (magnitude << 13));
  if (magnitude >= 0x0400U) return float_of(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
  return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
}

/// `bits >> shift`, rounded to nearest even.
SLANTILE_LOCAL uint32_t shift_to_even(uint32_t bits, uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

SLANTILE_LOCAL void write(F32 /*format*/, std::byte* to, float value) {
  store_unaligned(to, value);
}

SLANTILE_LOCAL void write(Bf16 /*format*/, std::byte* to, float value) {
  const uint32_t bits = bits_of(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  store_unaligned(to, static_cast<uint16_t>(is_nan ? bits >> 16 | 0x40U : shift_to_even(bits, 16)));
}

SLANTILE_LOCAL void write(F16 /*format*/, std::byte* to, float value) {
  const uint32_t magnitude = bits_of(value) & 0x7fffffffU;
  const uint32_t exponent = magnitude >> 23;
  uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00U;
  } else if (exponent > 127 + 15) {
    half = 0x7c00U;
  } else if (exponent >= 127 - 14) {
    half = shift_to_even(magnitude - ((127U - 15U) << 23), 13);
  } else if (exponent >= 127 - 25) {
    half = shift_to_even((magnitude & 0x7fffffU) | 0x800000U, 126 - exponent);
  }
  store_unaligned(to, static_cast<uint16_t>((bits_of(value) >> 16 & 0x8000U) | half));
}

}  // namespace slantile
