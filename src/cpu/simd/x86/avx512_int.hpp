// The integer lanes of AVX-512. Without VNNI, a step is vpmaddubsw and a 16-bit add.
#pragma once

#include "cpu/simd/integers.hpp"
#include "cpu/simd/x86/avx512.hpp"

namespace slantile::cpu {
namespace {

struct Avx512Int : Avx512 {
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Halved = uint8_t __attribute__((vector_size(32)));
  static constexpr int kIntMr = 12;
  static constexpr int kIntNrVectors = 2;
  static constexpr int kIntGemvRows = 4;
  static constexpr int kIntGemvPasses = 4;
  static constexpr int kIntGemvAcc = 8;
  static constexpr bool kAcc16 = true;

  SLANTILE_LOCAL __m512i raw(Ints v) { return cast<__m512i>(v); }

  // Both instructions are one statement, or the compiler would regroup the additions and spill.
  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(acc), "=&v"(products) : "v"(u), "v"(s));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) {
    return cast<Ints>(_mm512_madd_epi16(raw(acc), _mm512_set1_epi16(1)));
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
};

/// With VNNI, a step is one vpdpbusd.
struct Avx512Vnni : Avx512Int {
  static constexpr int kIntGemvRows = 8;
  static constexpr int kIntGemvPasses = 2;
  static constexpr int kIntGemvAcc = 16;
  static constexpr bool kAcc16 = false;

  // With the intrinsic, g++ 12 copies each sum to another register and back.
  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(u), "v"(s));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) { return acc; }
};

}  // namespace
}  // namespace slantile::cpu
