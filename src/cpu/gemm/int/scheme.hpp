// How a pair of formats meets a dot product of unsigned by signed bytes. All of it is derived from
// the table of formats, at compile time.
//
// Activations are the signed side. Weights are the unsigned side, so they carry a zero point. Each
// chain of dot products starts from a compensation, which is minus the zero point times the sum of
// its activations, and so ends free of the zero point.
#pragma once

#include "cpu/gemm/int/kernels.hpp"
#include "cpu/simd/integers.hpp"

namespace slantile::cpu {

template <QuantFormat kFormat>
inline constexpr bool kGrouped = has_group_scales(kFormat);

/// A byte for each 4-bit code, for V::lookup.
struct CodeBytes {
  int8_t of[16];
};

consteval int32_t least_integer(QuantFormat format) {
  int32_t least = 0;
  for (uint32_t code = 0; code < 1U << traits_of(format).bits; ++code) {
    least = integer_of(format, code) < least ? integer_of(format, code) : least;
  }
  return least;
}

/// With a scale for each row, a weight w becomes the byte `zero point - w`, and sums come out
/// negated. That lets sixteen products of -128 and -8 fit in 16 bits. With group scales it becomes
/// `zero point + w`.
template <QuantFormat kW>
inline constexpr int32_t kWeightSign = kGrouped<kW> ? 1 : -1;

template <QuantFormat kW>
inline constexpr int32_t kZeroPoint = kGrouped<kW> ? -least_integer(kW) : largest_integer(kW);

consteval CodeBytes code_bytes(QuantFormat format, int32_t zero_point, int32_t sign) {
  CodeBytes bytes{};
  for (uint32_t code = 0; code < 16; ++code) {
    bytes.of[code] = static_cast<int8_t>(zero_point + sign * integer_of(format, code));
  }
  return bytes;
}

template <QuantFormat kFormat>
static constexpr CodeBytes kSignedBytes = code_bytes(kFormat, 0, 1);

template <QuantFormat kW>
static constexpr CodeBytes kUnsignedBytes = code_bytes(kW, kZeroPoint<kW>, kWeightSign<kW>);

/// The most words whose sum fits a 16-bit accumulator, which takes four products from each word.
consteval int64_t words_in_16_bits(QuantFormat x, QuantFormat w, int32_t sign) {
  int64_t words = kKcWords;
  for (int corner = 0; corner < 4; ++corner) {
    const int64_t product = int64_t{sign} * (corner < 2 ? least_integer(x) : largest_integer(x)) *
                            (corner % 2 == 0 ? least_integer(w) : largest_integer(w));
    while (4 * words * product > INT16_MAX || 4 * words * product < INT16_MIN) words /= 2;
  }
  return words;
}

/// The words of one chain, which are summed in registers before they join the accumulators.
template <class V, QuantFormat kX, QuantFormat kW>
consteval int64_t chain_words() {
  constexpr int64_t kMost = V::kAcc16 ? words_in_16_bits(kX, kW, kWeightSign<kW>) : kKcWords;
  static_assert(kMost >= kGroupWords, "these integers overflow 16-bit accumulators");
  static_assert(traits_of(kW).bits == 4 && (!kGrouped<kW> || traits_of(kW).group == kMxBlock));
  return kGrouped<kW> ? kGroupWords : kMost;
}

/// The even (0) or the odd (1) elements of each word, a byte each.
template <class V>
SLANTILE_LOCAL typename V::Ints nibbles(typename V::Ints words, int64_t half) {
  if constexpr (requires { V::high_nibbles(words); }) {
    if (half != 0) return V::high_nibbles(words);
  }
  return (half == 0 ? words : words >> 4) & 0x0f0f0f0f;
}

/// The same elements of words of weights, as the unsigned side.
template <class V, QuantFormat kW>
SLANTILE_LOCAL typename V::Ints weight_bytes(typename V::Ints words, int64_t half) {
  if constexpr (has_codebook(kW) || kGrouped<kW>) {
    return V::lookup(kUnsignedBytes<kW>.of, nibbles<V>(words, half));
  }
  // For a two's complement nibble, 7 - w is the nibble with its low bits flipped.
  return nibbles<V>(words ^ 0x77777777, half);
}

/// A table with `kernels_for.operator()<x, w>()` for every pair of formats that can multiply.
template <class KernelsFor>
static consteval QuantKernels int_table(KernelShape shape, KernelsFor kernels_for,
                                        double (*count_products)(int64_t, int32_t)) {
  shape.kc = kKcWords * kWordValues;
  shape.a_row_bytes = sizeof(PackedIntRow);
  shape.b_col_bytes = kIntColBytes;
  shape.k_shift = kWordShift;
  QuantKernels table{.shape = shape, .count_products = count_products};
  for_constants<kFormatCount * kFormatCount>([&](auto pair) {
    constexpr size_t kX = decltype(pair)::value / kFormatCount;
    constexpr size_t kW = decltype(pair)::value % kFormatCount;
    if constexpr (can_multiply(QuantFormat{kX}, QuantFormat{kW})) {
      table.by_formats[kX][kW] =
          kernels_for.template operator()<QuantFormat{kX}, QuantFormat{kW}>();
    }
  });
  return table;
}

}  // namespace slantile::cpu
