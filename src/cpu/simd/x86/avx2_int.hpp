// The integer lanes of AVX2. Without VNNI, a step is vpmaddubsw and a 16-bit add.
#pragma once

#include "cpu/simd/integers.hpp"
#include "cpu/simd/x86/avx2.hpp"

namespace slantile::cpu {
namespace {

struct Avx2Int : Avx2 {
  using Shorts = int16_t __attribute__((vector_size(32)));
  using Halved = uint8_t __attribute__((vector_size(16)));
  static constexpr int kIntMr = 6;
  static constexpr int kIntNrVectors = 2;
  static constexpr int kIntGemvRows = 4;
  static constexpr int kIntGemvPasses = 2;
  static constexpr int kIntGemvAcc = 8;
  static constexpr bool kAcc16 = true;

  SLANTILE_LOCAL __m256i raw(Ints v) { return cast<__m256i>(v); }

  // Both instructions are one statement, or the compiler would regroup the additions and spill.
  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(acc), "=&x"(products) : "x"(u), "x"(s));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) {
    return cast<Ints>(_mm256_madd_epi16(raw(acc), _mm256_set1_epi16(1)));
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
};

}  // namespace
}  // namespace slantile::cpu
