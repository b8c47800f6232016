// The trait of AVX512-BF16, whose lanes hold pairs.
#pragma once

#include "cpu/simd/x86/avx512.hpp"

namespace slantile::cpu {
namespace {

struct Avx512Bf16 : Avx512 {
  SLANTILE_LOCAL Vec accumulate(Vec sum, Vec x, Vec y) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
  }

  SLANTILE_LOCAL Vec zip(__m256i even, __m256i odd) {
    const __m512i halves = _mm512_inserti64x4(_mm512_castsi256_si512(even), odd, 1);
    const __m512i order =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves));
  }
  SLANTILE_LOCAL Vec pair(const std::byte* even, const std::byte* odd) {
    return zip(load_half(even), load_half(odd));
  }
  // vcvtne2ps2bf16 would save little, and Bochs 3.0, on which this is tested, gets it wrong.
  SLANTILE_LOCAL Vec round_pair(Vec even, Vec odd) {
    return zip(cast<__m256i>(_mm512_cvtneps_pbh(even)), cast<__m256i>(_mm512_cvtneps_pbh(odd)));
  }
  /// `transpose` with the halves of each word swapped, which its last shuffles do at no cost.
  template <class Lines, class Take>
  SLANTILE_LOCAL void transpose_swapping(const std::byte* from, Lines lines, const Take& take) {
    __m512i upper[4];
    __m512i lower[4];
    transpose_lanes(from, lines, upper);
    transpose_lanes(from + line_offset(lines, 8), lines, lower);
    const Ints words{0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27};
    SLANTILE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto order = cast<__m512i>((words + i / 4 * 4) * 0x20002 + 1);
      take(i, cast<Vec>(_mm512_permutex2var_epi16(upper[i % 4], order, lower[i % 4])));
    }
  }
  SLANTILE_LOCAL Vec load_first(const std::byte* from, int64_t count) {
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1U << count) - 1, from));
  }
};

}  // namespace
}  // namespace slantile::cpu
