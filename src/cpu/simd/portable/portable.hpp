// The vector trait of any processor, in the compiler's generic vectors.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {
namespace {

struct Portable {
  using Vec = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kMr = 4;
  static constexpr int kNrVectors = 4;
  static constexpr int kStridedAcc = 8;
  static constexpr int kStridedVectors = 2;
  static constexpr int kGemvRows = 2;
  static constexpr int64_t kRunBytes = 16;
  static constexpr bool kPrefetchPanel = false;

  static Vec zero() { return Vec{}; }
  static Vec broadcast(float value) { return Vec{value, value, value, value}; }
  static Vec add(Vec x, Vec y) { return x + y; }
  static Vec reverse(Vec v) { return Vec{v[3], v[2], v[1], v[0]}; }

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  static Vec fma(Vec x, Vec y, Vec z) {
    for (int lane = 0; lane < kLanes; ++lane) z[lane] = __builtin_fmaf(x[lane], y[lane], z[lane]);
    return z;
  }
#else
  // An exact FMA without the instruction. The product is exact in f64; the sum is rounded to odd
  // there, after which rounding to f32 gives what one rounding would have.
  [[gnu::noinline]] static Vec fma(Vec x, Vec y, Vec z) {
    using Pair = double __attribute__((vector_size(16)));
    using Bits = uint64_t __attribute__((vector_size(16)));
    const auto to_odd = [&](int lane) SLANTILE_INLINE_LAMBDA {
      const Pair product = Pair{x[lane], x[lane + 1]} * Pair{y[lane], y[lane + 1]};
      const Pair addend{z[lane], z[lane + 1]};
      const Pair sum = product + addend;
      const Pair from_addend = sum - product;
      const Pair error = (product - (sum - from_addend)) + (addend - from_addend);
      const Bits bits = __builtin_bit_cast(Bits, sum);
      // False when the sum is not finite, since the error is then NaN.
      const Bits inexact = __builtin_bit_cast(Bits, error * error > 0) >> 63;
      const Bits overshot = ((bits ^ __builtin_bit_cast(Bits, error)) >> 63) & inexact;
      return __builtin_bit_cast(Pair, (bits - overshot) | inexact);
    };
    const Pair low = to_odd(0);
    const Pair high = to_odd(2);
    return Vec{static_cast<float>(low[0]), static_cast<float>(low[1]), static_cast<float>(high[0]),
               static_cast<float>(high[1])};
  }
#endif

  static Vec accumulate(Vec sum, Vec x, Vec y) { return fma(x, y, sum); }

  static void add_widened(double* to, Vec v) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] += v[lane];
  }

  static Vec load(const float* from) {
    return load_unaligned<Vec>(reinterpret_cast<const std::byte*>(from));
  }
  static void store(float* to, Vec v) { store_unaligned(reinterpret_cast<std::byte*>(to), v); }
  static void store_first(float* to, Vec v, int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane) to[lane] = v[lane];
  }

  template <class Format>
  static Vec load_strided(Format format, const std::byte* from, int64_t stride) {
    return Vec{read(format, from), read(format, from + stride), read(format, from + 2 * stride),
               read(format, from + 3 * stride)};
  }

  template <class Format>
  static Vec load(Format format, const std::byte* from) {
    return load_strided(format, from, Format::kSize);
  }

  static Vec load_alternate(const std::byte* from) { return load_strided(F32{}, from, 8); }

  template <class Format>
  static void store(Format format, std::byte* to, Vec v) {
    for (int64_t lane = 0; lane < kLanes; ++lane) write(format, to + lane * Format::kSize, v[lane]);
  }

  template <class Format, class Take>
  static void transpose(Format format, const std::byte* from, int64_t stride, const Take& take) {
    SLANTILE_NO_UNROLL
    for (int64_t i = 0; i < kRunBytes / Format::kSize; ++i) {
      take(i, load_strided(format, from + i * Format::kSize, stride));
    }
  }
};

}  // namespace

}  // namespace slantile::cpu
