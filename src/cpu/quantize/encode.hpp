// From f32 values to codes: the vector forms of format/codes.hpp.
#pragma once

#include "cpu/simd/integers.hpp"

namespace slantile::cpu {

template <class V>
SLANTILE_LOCAL typename V::Ints load_magnitudes(const float* from) {
  return load_ints<V>(from) & 0x7fffffff;
}

template <class V>
static uint32_t peak(const float* values, int64_t count) {
  typename V::Ints peaks[4] = {};
  for (int64_t at = 0; at < count; at += 4 * V::kLanes) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < 4; ++v) {
      peaks[v] = greater(peaks[v], load_magnitudes<V>(values + at + v * V::kLanes));
    }
  }
  const auto all = greater(greater(peaks[0], peaks[1]), greater(peaks[2], peaks[3]));
  return static_cast<uint32_t>(V::largest(all));
}

/// Stores the low nibble of each byte, two to a byte.
template <class V>
SLANTILE_LOCAL void store_nibbles(std::byte* to, typename V::Ints bytes) {
  const auto pairs = cast<typename V::Shorts>(bytes);
  store_lanes(to, __builtin_convertvector((pairs & 0xf) | (pairs >> 4 & 0xf0), typename V::Halved));
}

/// Calls store(index of the first value, codes as bytes) for each four vectors of values.
template <class V, class Store>
SLANTILE_LOCAL void for_each_int_code(const float* values, int64_t count, float scale, int32_t qmax,
                                      const Store& store) {
  using Vec = typename V::Vec;
  // Rare scales: zero, NaN, and those at which the remainder below could leave f32's range.
  if (!(scale >= 0x1p-90F && scale <= 0x1p90F)) {
    for (int64_t at = 0; at < count; at += kVectorBytes<V>) {
      int8_t codes[kVectorBytes<V>] = {};
      for (int64_t i = 0; scale > 0 && i < kVectorBytes<V>; ++i) {
        codes[i] = static_cast<int8_t>(int_code(values[at + i], scale, qmax));
      }
      store(at, load_ints<V>(codes));
    }
    return;
  }
  const Vec reciprocal = V::broadcast(1 / scale);
  const Vec negated = V::broadcast(-scale);
  const Vec highest = V::broadcast(static_cast<float>(qmax) * scale);
  const Vec lowest = V::broadcast(static_cast<float>(-qmax - 1) * scale);
  const auto code = [&](int64_t at) SLANTILE_INLINE_LAMBDA {
    // A product with the reciprocal, corrected once by its remainder, has the quotient's code.
    const Vec value = greater(lesser(V::load(values + at), highest), lowest);
    const Vec estimate = value * reciprocal;
    return V::round(V::fma(V::fma(estimate, negated, value), reciprocal, estimate));
  };
  for (int64_t at = 0; at < count; at += kVectorBytes<V>) {
    store(at, V::narrow(code(at), code(at + V::kLanes), code(at + 2 * V::kLanes),
                        code(at + 3 * V::kLanes)));
  }
}

template <class V>
static void encode_int(const float* values, int64_t count, int bits, float scale,
                       std::byte* codes) {
  using Ints = typename V::Ints;
  if (bits > 4) {
    for_each_int_code<V>(values, count, scale, (1 << (bits - 1)) - 1,
                         [&](int64_t at, Ints bytes)
                             SLANTILE_INLINE_LAMBDA { store_lanes(codes + at, bytes); });
  } else {
    for_each_int_code<V>(values, count, scale, 7,
                         [&](int64_t at, Ints bytes)
                             SLANTILE_INLINE_LAMBDA { store_nibbles<V>(codes + at / 2, bytes); });
  }
}

/// The code of each magnitude times `inverse`, without the sign.
///
/// E2M1's values lie on three grids, with steps of 1/2, 1 and 2. Adding a number whose last place
/// is that step rounds to the grid, ties to even, and leaves a count of steps in the low bits. With
/// offsets of 0, 2 and 4 steps the counts are codes, and the right one is the least.
template <class V>
SLANTILE_LOCAL typename V::Ints e2m1_codes(typename V::Ints magnitudes, typename V::Vec inverse) {
  using Shorts = typename V::Shorts;
  const auto on_grid = [&](float origin) SLANTILE_INLINE_LAMBDA {
    return cast<Shorts>(V::fma(cast<typename V::Vec>(magnitudes), inverse, V::broadcast(origin)));
  };
  const Shorts least = lesser(lesser(on_grid(0x1p22F), on_grid(0x1p23F + 2)), on_grid(0x1p24F + 8));
  // Saturates the low half of each lane, and clears the high half.
  return cast<typename V::Ints>(lesser(least, cast<Shorts>(splat<V>(7))));
}

template <class V>
static void encode_mx(const float* values, int64_t count, int32_t offset, std::byte* codes,
                      std::byte* scales) {
  using Ints = typename V::Ints;
  constexpr int64_t kVectors = kMxBlock / V::kLanes;
  // The exponents come first. Each is a long chain of dependent steps, and this way they overlap.
  for (int64_t at = 0; at < count; at += kMxBlock) {
    Ints peaks = load_magnitudes<V>(values + at);
    SLANTILE_UNROLL
    for (int64_t v = 1; v < kVectors; ++v) {
      peaks = greater(peaks, load_magnitudes<V>(values + at + v * V::kLanes));
    }
    const auto block_peak = static_cast<uint32_t>(V::largest(peaks));
    scales[at / kMxBlock] = static_cast<std::byte>(mx_exponent(block_peak, offset));
  }

  for (int64_t at = 0; at < count; at += kVectorBytes<V>) {
    const auto signed_bits = [&](int64_t v) SLANTILE_INLINE_LAMBDA {
      return load_ints<V>(values + at + v * V::kLanes);
    };
    const auto code = [&](int64_t v) SLANTILE_INLINE_LAMBDA {
      const auto exponent = static_cast<uint32_t>(scales[at / kMxBlock + v / kVectors]);
      return e2m1_codes<V>(signed_bits(v) & 0x7fffffff,
                           V::broadcast(float_of((254 - exponent) << 23)));
    };
    // Saturation keeps the sign bit, also that of -0.
    const Ints signs = V::narrow(signed_bits(0), signed_bits(1), signed_bits(2), signed_bits(3));
    store_nibbles<V>(codes + at / 2,
                     V::narrow(code(0), code(1), code(2), code(3)) | (signs >> 4 & 0x08080808));
  }

  for (int64_t block = 0; block < count / kMxBlock; ++block) {
    if (static_cast<uint32_t>(scales[block]) != kMxNan) continue;
    __builtin_memset(codes + block * kMxBlock / 2, 0, kMxBlock / 2);
  }
}

template <class V>
static consteval EncodeKernels encode_kernels_over() {
  return {peak<V>, encode_int<V>, encode_mx<V>};
}

}  // namespace slantile::cpu
