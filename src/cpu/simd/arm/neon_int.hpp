// The integer lanes of AArch64. Weights with their zero point fit signed bytes, so signed products
// serve.
#pragma once

#include "cpu/simd/arm/neon.hpp"
#include "cpu/simd/integers.hpp"

namespace slantile::cpu {
namespace {

struct NeonInt : Neon {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Halved = uint8_t __attribute__((vector_size(8)));
  static constexpr int kIntMr = 6;
  static constexpr int kIntNrVectors = 4;
  static constexpr int kIntGemvRows = 4;
  static constexpr int kIntGemvPasses = 1;
  static constexpr int kIntGemvAcc = 16;

  SLANTILE_LOCAL int32x4_t raw(Ints v) { return cast<int32x4_t>(v); }

  SLANTILE_LOCAL Ints high_nibbles(Ints v) {
    return cast<Ints>(vshrq_n_u8(cast<uint8x16_t>(v), 4));
  }
  SLANTILE_LOCAL Ints lookup(const int8_t* table, Ints indices) {
    return cast<Ints>(
        vqtbl1q_s8(load_unaligned<int8x16_t>(reinterpret_cast<const std::byte*>(table)),
                   cast<uint8x16_t>(indices)));
  }
  SLANTILE_LOCAL Ints load_bytes(const std::byte* from) {
    // An index past the table gives zero.
    const Ints spread = Ints{0, 1, 2, 3} - 256;
    const auto bytes = cast<uint8x16_t>(vdupq_n_u32(load_unaligned<uint32_t>(from)));
    return cast<Ints>(vqtbl1q_u8(bytes, cast<uint8x16_t>(spread)));
  }

  SLANTILE_LOCAL Ints round(Vec v) { return cast<Ints>(vcvtnq_s32_f32(v)); }
  SLANTILE_LOCAL Ints narrow(Ints a, Ints b, Ints c, Ints d) {
    const int16x8_t early = vqmovn_high_s32(vqmovn_s32(raw(a)), raw(b));
    const int16x8_t late = vqmovn_high_s32(vqmovn_s32(raw(c)), raw(d));
    return cast<Ints>(vqmovn_high_s16(vqmovn_s16(early), late));
  }

  SLANTILE_LOCAL int32_t largest(Ints v) { return vmaxvq_s32(raw(v)); }
};

#if defined(__ARM_FEATURE_DOTPROD)

/// A step is one sdot.
struct NeonDotprod : NeonInt {
  static constexpr bool kAcc16 = false;
  static constexpr bool kDotsSignedBytes = true;
  static constexpr bool kDotsByElement = true;

  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(u), "w"(s));
    return acc;
  }
  template <int kLane>
  SLANTILE_LOCAL Ints dot_lane(Ints acc, Ints u, Ints s) {
    asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(acc) : "w"(u), "w"(s), "i"(kLane));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) { return acc; }
};

#endif

}  // namespace
}  // namespace slantile::cpu
