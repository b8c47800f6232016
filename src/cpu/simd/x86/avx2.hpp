// The vector trait of AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {
namespace {

struct Avx2 {
  using Vec = __m256;
  using Ints = int32_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  static constexpr int kMr = 6;
  static constexpr int kNrVectors = 2;
  static constexpr int kStridedAcc = 12;
  static constexpr int kStridedVectors = 2;
  static constexpr int kGemvRows = 4;
  static constexpr int kFoursRows = 2;
  static constexpr int64_t kRunBytes = 16;
  static constexpr bool kPrefetchPanel = false;

  SLANTILE_LOCAL Vec zero() { return _mm256_setzero_ps(); }
  SLANTILE_LOCAL Vec broadcast(float value) { return _mm256_set1_ps(value); }
  SLANTILE_LOCAL Vec broadcast_four(const float* from) {
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
  }
  SLANTILE_LOCAL Vec add(Vec x, Vec y) { return _mm256_add_ps(x, y); }
  SLANTILE_LOCAL Vec fma(Vec x, Vec y, Vec z) { return _mm256_fmadd_ps(x, y, z); }
  SLANTILE_LOCAL Vec accumulate(Vec sum, Vec x, Vec y) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
    return sum;
  }
  SLANTILE_LOCAL Vec load(const float* from) { return _mm256_loadu_ps(from); }
  SLANTILE_LOCAL void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
  SLANTILE_LOCAL __m256i first_lanes(int64_t count) {
    return cast<__m256i>(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count));
  }
  // AMD's manual lets a lane that is masked off fault on the next page, and under qemu it does.
  SLANTILE_LOCAL bool crosses_page(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % kPage > kPage - sizeof(Vec);
  }
  SLANTILE_LOCAL size_t first_bytes(int64_t count) {
    return sizeof(float) * static_cast<size_t>(count < 0 ? 0 : smaller(count, kLanes));
  }
  [[gnu::cold, gnu::noinline]] static void copy_first(float* to, Vec v, int64_t count) {
    __builtin_memcpy(to, &v, first_bytes(count));
  }
  [[gnu::cold, gnu::noinline]] static Vec copy_first(const std::byte* from, int64_t count) {
    Vec v = zero();
    __builtin_memcpy(&v, from, first_bytes(count));
    return v;
  }
  SLANTILE_LOCAL void store_first(float* to, Vec v, int64_t count) {
    if (crosses_page(to)) return copy_first(to, v, count);
    _mm256_maskstore_ps(to, first_lanes(count), v);
  }
  SLANTILE_LOCAL Vec load_first(F32 /*format*/, const std::byte* from, int64_t count) {
    if (crosses_page(from)) return copy_first(from, count);
    return _mm256_maskload_ps(reinterpret_cast<const float*>(from), first_lanes(count));
  }

  SLANTILE_LOCAL void add_widened(double* to, Vec v) {
    _mm256_storeu_pd(to, _mm256_loadu_pd(to) + _mm256_cvtps_pd(_mm256_castps256_ps128(v)));
    _mm256_storeu_pd(to + 4,
                     _mm256_loadu_pd(to + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)));
  }

  SLANTILE_LOCAL Vec reverse(Vec v) {
    return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0));
  }

  SLANTILE_LOCAL __m128i load_half(const std::byte* from) { return load_unaligned<__m128i>(from); }

  SLANTILE_LOCAL __m256i load_halves(const std::byte* low, const std::byte* high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_half(low)), load_half(high), 1);
  }

  SLANTILE_LOCAL Vec load(F32 /*format*/, const std::byte* from) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
  }
  SLANTILE_LOCAL Vec load(F16 /*format*/, const std::byte* from) {
    return _mm256_cvtph_ps(load_half(from));
  }
  // The broadcast is done by the load unit, which leaves one shuffle.
  SLANTILE_LOCAL Vec load(Bf16 /*format*/, const std::byte* from) {
    const __m256i spread = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                             0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(from)), spread));
  }

  SLANTILE_LOCAL Vec load_alternate(const std::byte* from) {
    const Vec mixed = _mm256_blend_ps(load(F32{}, from), load(F32{}, from + 7 * F32::kSize), 0xaa);
    return _mm256_permutevar8x32_ps(mixed, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }

  SLANTILE_LOCAL void store(F32 /*format*/, std::byte* to, Vec v) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to), v);
  }
  SLANTILE_LOCAL void store(F16 /*format*/, std::byte* to, Vec v) {
    store_unaligned(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
  SLANTILE_LOCAL void store(Bf16 /*format*/, std::byte* to, Vec v) {
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    // A NaN becomes all ones, which is still a NaN; rounding could have made it infinite.
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
    const __m256i high = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
    store_unaligned(
        to, _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
  }

  /// Register i holds the runs of lines i and i + 4.
  template <class Lines>
  SLANTILE_LOCAL void load_runs(const std::byte* from, Lines lines, __m256i (&runs)[4]) {
    SLANTILE_UNROLL
    for (int64_t i = 0; i < 4; ++i) {
      runs[i] = load_halves(from + line_offset(lines, i), from + line_offset(lines, i + 4));
    }
  }

  /// Calls take(i, 32-bit word i of every line).
  template <class Lines, class Take>
  SLANTILE_LOCAL void transpose_words(const std::byte* from, Lines lines, const Take& take) {
    __m256i runs[4];
    load_runs(from, lines, runs);
    const __m256i early01 = _mm256_unpacklo_epi32(runs[0], runs[1]);
    const __m256i early23 = _mm256_unpacklo_epi32(runs[2], runs[3]);
    take(0, _mm256_unpacklo_epi64(early01, early23));
    take(1, _mm256_unpackhi_epi64(early01, early23));
    const __m256i late01 = _mm256_unpackhi_epi32(runs[0], runs[1]);
    const __m256i late23 = _mm256_unpackhi_epi32(runs[2], runs[3]);
    take(2, _mm256_unpacklo_epi64(late01, late23));
    take(3, _mm256_unpackhi_epi64(late01, late23));
  }

  template <class Lines, class Take>
  SLANTILE_LOCAL void transpose(F32 /*format*/, const std::byte* from, Lines lines,
                                const Take& take) {
    transpose_words(from, lines, [&](int64_t i, __m256i words) SLANTILE_INLINE_LAMBDA {
      take(i, _mm256_castsi256_ps(words));
    });
  }

  template <class Lines, class Take>
  SLANTILE_LOCAL void transpose(Bf16 /*format*/, const std::byte* from, Lines lines,
                                const Take& take) {
    transpose_words(from, lines, [&](int64_t i, __m256i pairs) SLANTILE_INLINE_LAMBDA {
      take(2 * i, _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)));
      take(2 * i + 1, _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000))));
    });
  }

  template <class Lines, class Take>
  SLANTILE_LOCAL void transpose(F16 /*format*/, const std::byte* from, Lines lines,
                                const Take& take) {
    __m256i runs[4];
    load_runs(from, lines, runs);
    const auto take_two = [&](int64_t i, __m256i quarters) SLANTILE_INLINE_LAMBDA {
      const __m256i halves = _mm256_permute4x64_epi64(quarters, 0xd8);
      take(i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
      take(i + 1, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
    };
    const __m256i early01 = _mm256_unpacklo_epi16(runs[0], runs[1]);
    const __m256i early23 = _mm256_unpacklo_epi16(runs[2], runs[3]);
    take_two(0, _mm256_unpacklo_epi32(early01, early23));
    take_two(2, _mm256_unpackhi_epi32(early01, early23));
    const __m256i late01 = _mm256_unpackhi_epi16(runs[0], runs[1]);
    const __m256i late23 = _mm256_unpackhi_epi16(runs[2], runs[3]);
    take_two(4, _mm256_unpacklo_epi32(late01, late23));
    take_two(6, _mm256_unpackhi_epi32(late01, late23));
  }
};

}  // namespace

}  // namespace slantile::cpu
