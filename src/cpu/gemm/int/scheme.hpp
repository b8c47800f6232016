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

template <QuantFormat kFormat>
inline constexpr int kBits = traits_of(kFormat).bits;

/// A byte for each 4-bit code, for V::lookup.
struct CodeBytes {
  int8_t of[16];
};

static constexpr int32_t least_integer(QuantFormat format) {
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

/// Where `dot` reads both sides as signed, weights that span a whole byte become `-1 - w`.
template <class V, QuantFormat kW>
inline constexpr int32_t kZeroPoint =
    kGrouped<kW>                                                              ? -least_integer(kW)
    : DotsSignedBytes<V>&& largest_integer(kW) - least_integer(kW) > INT8_MAX ? -1
                                                                              : largest_integer(kW);

static constexpr CodeBytes code_bytes(QuantFormat format, int32_t zero_point, int32_t sign) {
  CodeBytes bytes{};
  for (uint32_t code = 0; code < 16; ++code) {
    bytes.of[code] = static_cast<int8_t>(zero_point + sign * integer_of(format, code));
  }
  return bytes;
}

template <QuantFormat kFormat>
static constexpr CodeBytes kSignedBytes = code_bytes(kFormat, 0, 1);

template <class V, QuantFormat kW>
static constexpr CodeBytes kUnsignedBytes = code_bytes(kW, kZeroPoint<V, kW>, kWeightSign<kW>);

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

/// How a group becomes two chains, when its sum would overflow 16-bit accumulators.
enum class Split : uint8_t {
  none,
  by_words,    ///< its first two words, then its last two
  by_nibbles,  ///< the low nibbles of the weights' bytes, then the high ones, which count 16 times
};

/// A chain is the products that are summed in registers before they join the accumulators.
struct IntChain {
  int64_t words;  ///< from one chain to the next, or from one split group to the next
  Split split = Split::none;
};

template <class V, QuantFormat kX, QuantFormat kW>
consteval IntChain chain_of() {
  // Wide weights have the chains of int8 activations with any activations, to share their kernels.
  constexpr QuantFormat kWorst = has_byte_codes(kW) ? QuantFormat::int8 : kX;
  constexpr int64_t kMost = V::kAcc16 ? words_in_16_bits(kWorst, kW, kWeightSign<kW>) : kKcWords;
  static_assert(!kGrouped<kW> || (kMost >= kGroupWords && kBits<kW> == 4),
                "a group with a scale must be one chain of 4-bit codes");
  if (kMost >= kGroupWords) return {kGrouped<kW> ? kGroupWords : kMost};
  return {kGroupWords, kMost == kGroupWords / 2 ? Split::by_words : Split::by_nibbles};
}

/// The words of a group that one of its chains takes.
template <IntChain kChain>
inline constexpr int64_t kPartWords = kGroupWords / (kChain.split == Split::by_words ? 2 : 1);

SLANTILE_LOCAL int32_t in_each_byte(int64_t value) {
  return static_cast<int32_t>(static_cast<uint32_t>(value & 0xff) * 0x01010101U);
}

/// The even (0) or the odd (1) elements of each word, a byte each.
template <class V>
SLANTILE_LOCAL typename V::Ints nibbles(typename V::Ints words, int64_t half) {
  if constexpr (requires { V::high_nibbles(words); }) {
    if (half != 0) return V::high_nibbles(words);
  }
  return (half == 0 ? words : words >> 4) & 0x0f0f0f0f;
}

/// The codes of one step of a group of a strip, a byte each, XORed with `flip`. `lines` points to
/// a vector in the group's first line. The caller's loops are unrolled, so the shifts are constant.
template <class V, int kCodeBits>
SLANTILE_LOCAL typename V::Ints step_codes(const std::byte* lines, int64_t step, int32_t flip) {
  constexpr int64_t kMask = (1 << kCodeBits) - 1;
  // A line holds parts of several steps, so flipping whole lines takes fewer instructions.
  constexpr uint64_t kEachCode = (~uint64_t{0} >> (64 - kGroupSteps * kCodeBits)) / kMask;
  const auto line = [&](int64_t index) SLANTILE_INLINE_LAMBDA {
    const uint64_t flips = kEachCode * static_cast<uint64_t>(flip & kMask) >> 8 * index;
    return load_ints<V>(lines + index * kStripLineBytes) ^ in_each_byte(flips & 0xff);
  };
  if constexpr (kCodeBits == 8) return line(step);
  if constexpr (kCodeBits == 4) return nibbles<V>(line(step / 2), step % 2);
  const int64_t first = step * kCodeBits / 8;
  const auto shift = static_cast<int32_t>(step * kCodeBits % 8);
  const int64_t low_bits = kMask & 0xff >> shift;
  const typename V::Ints low = line(first) >> shift & in_each_byte(low_bits);
  if (low_bits == kMask) return low;
  return low | (line(first + 1) << (8 - shift) & in_each_byte(kMask - low_bits));
}

/// The weights of that step, as the unsigned side.
template <class V, QuantFormat kW>
SLANTILE_LOCAL typename V::Ints weight_bytes(const std::byte* lines, int64_t step) {
  if constexpr (has_codebook(kW) || kGrouped<kW>) {
    return V::lookup(kUnsignedBytes<V, kW>.of, step_codes<V, 4>(lines, step, 0));
  }
  // The zero point is a run of ones, so subtracting a two's complement code from it is an XOR.
  return step_codes<V, kBits<kW>>(lines, step, kZeroPoint<V, kW>);
}

/// What one chain of a group takes of such bytes.
template <class V>
SLANTILE_LOCAL typename V::Ints bytes_of_part(typename V::Ints bytes, IntChain chain,
                                              int64_t part) {
  return chain.split == Split::by_nibbles ? nibbles<V>(bytes, part) : bytes;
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
