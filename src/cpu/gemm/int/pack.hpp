// How each format meets a dot product of unsigned by signed bytes, and the packers of both sides.
//
// Weights are the unsigned side, so they carry a bias. A sum starts from minus that bias times the
// sum of the activations in its group of words, and so ends free of it.
#pragma once

#include "cpu/simd/integers.hpp"

namespace slantile::cpu {

template <QuantFormat kFormat>
inline constexpr bool kIsMx = kFormat == QuantFormat::mxfp4;

/// Integer weights w become 7 - w, so sums come out negated. That is what lets sixteen steps of
/// -128 x -8 fit in 16 bits. MXFP4 weights become 12 + 2w, and its activations 2a.
template <QuantFormat kFormat>
inline constexpr int32_t kWeightBias = kIsMx<kFormat> ? 12 : 7;

/// Words that are summed in registers at a time.
template <class V, QuantFormat kFormat>
inline constexpr int64_t kGroupWords = kIsMx<kFormat>                                  ? kMxWords
                                       : kFormat == QuantFormat::int8&& V::kNarrowSums ? 8
                                                                                       : kCodeBlock;

static constexpr int8_t kInt4Values[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
static constexpr int8_t kMxValues[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static constexpr int8_t kMxBiased[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/// The even (0) or the odd (1) elements of each word, a byte each.
template <class V>
SLANTILE_LOCAL typename V::Ints nibbles(typename V::Ints words, int64_t half) {
  if constexpr (requires { V::high_nibbles(words); }) {
    if (half != 0) return V::high_nibbles(words);
  }
  return (half == 0 ? words : words >> 4) & 0x0f0f0f0f;
}

template <class V, QuantFormat kFormat>
SLANTILE_LOCAL typename V::Ints weight_bytes(typename V::Ints words, int64_t half) {
  if constexpr (kIsMx<kFormat>) return V::lookup(kMxBiased, nibbles<V>(words, half));
  return nibbles<V>(words ^ 0x77777777, half);
}

/// Converts the E8M0 scales of `count` blocks of a strip to rows of f32, `stride` elements apart.
template <class V>
[[gnu::noinline]] static void widen_weight_scales(const std::byte* exponents,
                                                  const std::byte* codes, int64_t count, float* to,
                                                  int64_t stride) {
  using Line = uint8_t __attribute__((vector_size(kBlockWidth)));
  // Adding 1 takes the two exponents that are not f32's own, 255 and 0, to the bottom.
  Line least = Line{} + 2;
  _Pragma("GCC unroll 4") for (int64_t block = 0; block < count; ++block) {
    const std::byte* line = exponents + block * kBlockWidth;
    least = lesser(least, load_unaligned<Line>(line) + 1);
    SLANTILE_UNROLL
    for (int64_t lane = 0; lane < kBlockWidth; lane += V::kLanes) {
      store_lanes(to + block * stride + lane, V::load_bytes(line + lane) << 23);
    }
  }
  for (int64_t at = 0; at < kMxPerBlock * kBlockWidth; at += kCacheLine) {
    prefetch(exponents, 2 * kMxPerBlock * kBlockWidth + at);
  }
  if (cast<__int128_t>(least < 2) == 0) return;

  // A block of zeros keeps 0 for its 2^-127: some processors are slow to multiply by a denormal.
  for (int64_t block = 0; block < count; ++block) {
    for (int64_t lane = 0; lane < kBlockWidth; lane += V::kLanes) {
      const typename V::Ints exponent = V::load_bytes(exponents + block * kBlockWidth + lane);
      typename V::Ints used{};
      for (int64_t word = block * kMxWords; word < (block + 1) * kMxWords; ++word) {
        used |= load_ints<V>(codes + (word * kBlockWidth + lane) * kWordBytes) & 0x77777777;
      }
      const auto has_fraction = (exponent == 255) | ((exponent == 0) & (used != 0));
      store_lanes(to + block * stride + lane, exponent << 23 | (has_fraction & 0x00400000));
    }
  }
}

/// A quarter of the E8M0 scale, since both sides' values are doubled. Zeros get 0, as above.
SLANTILE_LOCAL float activation_scale(uint32_t exponent, const std::byte* codes) {
  if (exponent >= 3 && exponent != kMxNan) return float_of((exponent - 2) << 23);
  if (exponent == kMxNan) return float_of(kNanBits);
  const uint64_t used = load_unaligned<uint64_t>(codes) | load_unaligned<uint64_t>(codes + 8);
  return (used & 0x7777777777777777U) == 0 ? 0 : float_of(0x00100000U << exponent);
}

/// Minus the sum of `count` lanes of `dot`'s sums, in the form of such a lane.
template <class V>
SLANTILE_LOCAL int32_t negated_sum(const int32_t* lanes, int64_t count) {
  uint32_t whole = 0;
  uint32_t high = 0;
  for (int64_t i = 0; i < count; ++i) {
    whole -= static_cast<uint32_t>(lanes[i]);
    high -= static_cast<uint32_t>(lanes[i]) & 0xffff0000U;
  }
  return static_cast<int32_t>(V::kNarrowSums ? high | (whole & 0xffffU) : whole);
}

template <class V, QuantFormat kFormat>
static void pack_code_row(const std::byte* codes, const std::byte* scales, CodeRow& to) {
  using Ints = typename V::Ints;
  const auto half_of = [&](int64_t word, int64_t half) SLANTILE_INLINE_LAMBDA {
    if constexpr (kFormat == QuantFormat::int8) {
      typename V::Halved bytes[2];
      SLANTILE_UNROLL
      for (int64_t v = 0; v < 2; ++v) {
        const std::byte* from = codes + word * kWordValues + v * kVectorBytes<V>;
        const auto pairs = load_unaligned<typename V::Shorts>(from);
        bytes[v] = __builtin_convertvector(half == 0 ? pairs : pairs >> 8, typename V::Halved);
      }
      return load_ints<V>(bytes);
    } else {
      return V::lookup(kIsMx<kFormat> ? kMxValues : kInt4Values,
                       nibbles<V>(load_ints<V>(codes + word * kWordBytes), half));
    }
  };
  int32_t biases[kCodeBlock];
  for (int64_t word = 0; word < kCodeBlock; word += V::kLanes) {
    Ints bias{};
    SLANTILE_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      const Ints values = half_of(word, half);
      store_lanes(&to.values[half][word], values);
      bias = V::dot(bias, splat<V>(kWeightBias<kFormat> * 0x01010101), values);
    }
    store_lanes(biases + word, bias);
  }
  constexpr int64_t kGroup = kGroupWords<V, kFormat>;
  for (int64_t group = 0; group < kCodeBlock / kGroup; ++group) {
    to.starts[group] = negated_sum<V>(biases + group * kGroup, kGroup);
  }
  for (int64_t block = 0; kIsMx<kFormat> && block < kMxPerBlock; ++block) {
    to.scales[block] =
        activation_scale(static_cast<uint32_t>(scales[block]), codes + block * kMxBlock / 2);
  }
}

template <class V>
inline constexpr int64_t kCodePanelCols = int64_t{V::kLanes} * V::kCodeVectors;

/// A vector of a strip, as the panel has it. For `dot_square`, an even word's place holds that word
/// and the next of the first two columns, and an odd word's place the same of the last two.
template <class V>
SLANTILE_LOCAL typename V::Ints panel_words(const std::byte* codes, int64_t word) {
  constexpr int64_t kLine = kBlockWidth * kWordBytes;
  if constexpr (DotsSquares<V>) {
    const typename V::Ints even = load_ints<V>(codes + (word & ~1) * kLine);
    const typename V::Ints odd = load_ints<V>(codes + (word | 1) * kLine);
    return word % 2 == 0 ? __builtin_shufflevector(even, odd, 0, 4, 1, 5)
                         : __builtin_shufflevector(even, odd, 2, 6, 3, 7);
  }
  return load_ints<V>(codes + word * kLine);
}

template <class V, QuantFormat kFormat>
static void pack_code_strip(const Strips& from, int64_t depth, int64_t col, std::byte* to) {
  constexpr int64_t kPanel = kCodePanelCols<V>;
  constexpr int64_t kLine = kBlockWidth * kWordBytes;
  static_assert(kPanel % kBlockWidth == 0);
  to += col / kPanel * kPanel * kCodeColBytes + col % kPanel * kWordBytes;
  const std::byte* const codes = from.codes;
  _Pragma("GCC unroll 2") for (int64_t word = 0; word < depth; ++word) {
    SLANTILE_UNROLL
    for (int64_t at = 0; at < kLine; at += kVectorBytes<V>) {
      const typename V::Ints words = panel_words<V>(codes + at, word);
      store_lanes(to + 2 * word * kPanel * kWordBytes + at, weight_bytes<V, kFormat>(words, 0));
      store_lanes(to + (2 * word + 1) * kPanel * kWordBytes + at,
                  weight_bytes<V, kFormat>(words, 1));
    }
  }
  if constexpr (kIsMx<kFormat>) {
    widen_weight_scales<V>(from.scales, codes, depth / kMxWords,
                           reinterpret_cast<float*>(to + kPanel * kCodeColScales), kPanel);
  }
}

}  // namespace slantile::cpu
