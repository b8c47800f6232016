// The table of quantised formats. Checks, kernels and bindings read it, and name no format.
//
// A row of values is stored as codes and scales. A code stands for an integer, and its value is
// that integer times `unit` times the scale of its group. Products of codes are therefore exact
// integer sums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "slantile/dtype.hpp"

#pragma GCC visibility push(default)
namespace slantile {

enum class QuantFormat : uint8_t {
  int4,   ///< two's complement, the even element in the low nibble; an f32 scale for each row
  int8,   ///< an f32 scale for each row
  mxfp4,  ///< E2M1, in nibbles as int4 is; an E8M0 scale for each kMxBlock values of a row
  int5,   ///< weights only; as int8, but only the low five bits of a code count
  int6,   ///< weights only; as int8, but only the low six bits of a code count
};

inline constexpr int64_t kMxBlock = 32;

struct FormatTraits {
  const char* name;
  int bits;  ///< of one code
  /// The values that share a scale, which is then E8M0. With 0, a row has one f32 scale.
  int64_t group;
  /// The integer that each 4-bit code stands for. Without one, codes are two's complement.
  int8_t codebook[16];
  float unit;
  bool for_activations;
  bool for_weights;
};

/// In the order of QuantFormat.
inline constexpr FormatTraits kFormats[] = {
    {"int4", 4, 0, {}, 1, true, true},
    {"int8", 8, 0, {}, 1, true, true},
    {"mxfp4",
     4,
     kMxBlock,
     {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
     0.5F,
     true,
     true},
    {"int5", 5, 0, {}, 1, false, true},
    {"int6", 6, 0, {}, 1, false, true},
};

inline constexpr size_t kFormatCount = sizeof kFormats / sizeof kFormats[0];

/// A value outside the enumeration gives the first row; operators refuse such a value.
constexpr const FormatTraits& traits_of(QuantFormat format) {
  const auto index = static_cast<size_t>(format);
  return kFormats[index < kFormatCount ? index : 0];
}

std::string_view name_of(QuantFormat format);
QuantFormat parse_quant_format(std::string_view name);

/// Whether each group of a row has a scale, rather than the whole row.
constexpr bool has_group_scales(QuantFormat format) { return traits_of(format).group != 0; }

constexpr bool has_codebook(QuantFormat format) { return traits_of(format).codebook[1] != 0; }

/// The integer that a code stands for. Bits above the code's own are ignored.
constexpr int32_t integer_of(QuantFormat format, uint32_t code) {
  const uint32_t sign = 1U << (traits_of(format).bits - 1);
  code &= 2 * sign - 1;
  if (has_codebook(format)) return traits_of(format).codebook[code];
  return static_cast<int32_t>(code ^ sign) - static_cast<int32_t>(sign);
}

/// The largest such integer.
constexpr int32_t largest_integer(QuantFormat format) {
  if (!has_codebook(format)) return (1 << (traits_of(format).bits - 1)) - 1;
  int32_t largest = 0;
  for (const int32_t each : traits_of(format).codebook) largest = each > largest ? each : largest;
  return largest;
}

/// The largest magnitude of such an integer, which may be that of a negative one.
constexpr int32_t largest_magnitude(QuantFormat format) {
  if (!has_codebook(format)) return largest_integer(format) + 1;
  int32_t largest = largest_integer(format);
  for (const int32_t each : traits_of(format).codebook) largest = -each > largest ? -each : largest;
  return largest;
}

/// Whether `quant_matmul` takes activations in `x` with weights in `w`.
constexpr bool can_multiply(QuantFormat x, QuantFormat w) {
  return traits_of(x).for_activations && traits_of(w).for_weights &&
         traits_of(x).group == traits_of(w).group;
}

/// Whether each code of a plain row has a byte to itself. If not, two codes share a byte.
constexpr bool has_byte_codes(QuantFormat format) { return traits_of(format).bits > 4; }

// The types and widths of the two arrays that hold rows of `cols` values.
constexpr DType code_dtype(QuantFormat format) {
  return has_byte_codes(format) ? DType::i8 : DType::u8;
}
constexpr DType scale_dtype(QuantFormat format) {
  return has_group_scales(format) ? DType::u8 : DType::f32;
}
constexpr int64_t code_cols(QuantFormat format, int64_t cols) {
  return has_byte_codes(format) ? cols : cols / 2 + cols % 2;
}
constexpr int64_t scale_cols(QuantFormat format, int64_t cols) {
  const int64_t group = traits_of(format).group;
  return group != 0 ? (cols + group - 1) / group : 1;
}

}  // namespace slantile
#pragma GCC visibility pop
