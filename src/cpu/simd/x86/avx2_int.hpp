// The integer lanes of AVX2. Without VNNI, a step is vpmaddubsw and a 16-bit add.
#pragma once

#include "cpu/simd/integers.hpp"
#include "cpu/simd/x86/avx2.hpp"

namespace slantile::cpu {
namespace {

struct Avx2Codes : Avx2 {
  using Ints = int32_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(32)));
  using Halved = uint8_t __attribute__((vector_size(16)));
  static constexpr int kCodeRows = 6;
  static constexpr int kCodeVectors = 2;
  static constexpr int kCodeStreamRows = 4;
  static constexpr int kCodeStreamSums = 8;
  static constexpr int kFactorSums = 12;
  static constexpr int kFactorVectors = 2;
  static constexpr bool kNarrowSums = true;

  SLANTILE_LOCAL __m256i raw(Ints v) { return cast<__m256i>(v); }

  // One statement, or the compiler regroups the additions and spills the products.
  SLANTILE_LOCAL Ints dot(Ints sums, Ints u, Ints s) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(u), "x"(s));
    return sums;
  }
  SLANTILE_LOCAL Ints total(Ints sums) {
    return cast<Ints>(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1)));
  }

  SLANTILE_LOCAL Ints lookup(const int8_t* table, Ints indices) {
    const __m128i entries = load_half(reinterpret_cast<const std::byte*>(table));
    return cast<Ints>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), raw(indices)));
  }
  SLANTILE_LOCAL Ints load_bytes(const std::byte* from) {
    return cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_unaligned<int64_t>(from))));
  }

  SLANTILE_LOCAL Ints round(Vec v) { return cast<Ints>(_mm256_cvtps_epi32(v)); }
  SLANTILE_LOCAL Ints narrow(Ints a, Ints b, Ints c, Ints d) {
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(raw(a), raw(b)), _mm256_packs_epi32(raw(c), raw(d)));
    return cast<Ints>(
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  SLANTILE_LOCAL int32_t largest(Ints v) {
    __m128i most =
        _mm_max_epi32(_mm256_castsi256_si128(raw(v)), _mm256_extracti128_si256(raw(v), 1));
    most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xb1)));
  }

  SLANTILE_LOCAL void store_first(float* to, Vec v, int64_t count) {
    _mm256_maskstore_ps(to, raw(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count)), v);
  }
};

}  // namespace
}  // namespace slantile::cpu
