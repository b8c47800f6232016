// The integer lanes of AVX-512. Without VNNI, a step is vpmaddubsw and a 16-bit add.
#pragma once

#include "cpu/simd/integers.hpp"
#include "cpu/simd/x86/avx512.hpp"

namespace slantile::cpu {
namespace {

struct Avx512Codes : Avx512 {
  using Ints = int32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Halved = uint8_t __attribute__((vector_size(32)));
  static constexpr int kCodeRows = 12;
  static constexpr int kCodeVectors = 2;
  static constexpr int kCodeStreamRows = 4;
  static constexpr int kCodeStreamSums = 8;
  static constexpr int kFactorSums = 24;
  static constexpr int kFactorVectors = 4;
  static constexpr bool kNarrowSums = true;

  SLANTILE_LOCAL __m512i raw(Ints v) { return cast<__m512i>(v); }

  // One statement, or the compiler regroups the additions and spills the products.
  SLANTILE_LOCAL Ints dot(Ints sums, Ints u, Ints s) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(u), "v"(s));
    return sums;
  }
  SLANTILE_LOCAL Ints total(Ints sums) {
    return cast<Ints>(_mm512_madd_epi16(raw(sums), _mm512_set1_epi16(1)));
  }

  SLANTILE_LOCAL __m128i load_quarter(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }
  SLANTILE_LOCAL Ints lookup(const int8_t* table, Ints indices) {
    return cast<Ints>(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_quarter(table)), raw(indices)));
  }
  SLANTILE_LOCAL Ints load_bytes(const std::byte* from) {
    return cast<Ints>(_mm512_cvtepu8_epi32(load_quarter(from)));
  }

  SLANTILE_LOCAL Ints round(Vec v) { return cast<Ints>(_mm512_cvtps_epi32(v)); }
  SLANTILE_LOCAL Ints narrow(Ints a, Ints b, Ints c, Ints d) {
    const __m512i bytes =
        _mm512_packs_epi16(_mm512_packs_epi32(raw(a), raw(b)), _mm512_packs_epi32(raw(c), raw(d)));
    const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return cast<Ints>(_mm512_permutexvar_epi32(raw(order), bytes));
  }

  SLANTILE_LOCAL int32_t largest(Ints v) { return _mm512_reduce_max_epi32(raw(v)); }

  SLANTILE_LOCAL void store_first(float* to, Vec v, int64_t count) {
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), v);
  }
};

/// With VNNI, a step is one vpdpbusd.
struct VnniCodes : Avx512Codes {
  static constexpr bool kNarrowSums = false;

  // With the intrinsic, g++ 12 copies each sum to another register and back.
  SLANTILE_LOCAL Ints dot(Ints sums, Ints u, Ints s) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
    return sums;
  }
  SLANTILE_LOCAL Ints total(Ints sums) { return sums; }
};

}  // namespace
}  // namespace slantile::cpu
