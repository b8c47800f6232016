// The quantised kernels extend the vector trait of vector.hpp with integer lanes. Plain arithmetic
// is written with the compiler's vector operators; V provides the rest:
//   Shorts, Halved                  a register of i16, and a byte for each i16
//   kIntMr, kIntNrVectors           the register tile of the integer microkernel
//   kIntGemvRows, kIntGemvAcc       the most rows, and accumulators, in a pass of the integer gemv
//   kIntGemvPasses                  the most passes, beyond which the microkernel is faster
//   kAcc16                          whether `dot` keeps two 16-bit accumulators in each lane
//   dot(acc, u, s)                 adds the products of u's unsigned bytes and s's signed ones
//   total(acc)                     the sum in each lane, in 32 bits
//   lookup(table, indices)          each byte from 16 bytes at `table`
//   load_bytes(p)                   kLanes unsigned bytes
//   round(v)                        to the nearest even integer
//   narrow(a, b, c, d)              their lanes in order as signed bytes, saturating
//   largest(v)                      the largest i32 lane
// It may provide:
//   kDotsSignedBytes                `dot` reads u as signed too
// and with four lanes:
//   high_nibbles(v)                 each byte shifted down by four
//   kDotsByElement, dot_lane<i>(acc, u, s)   dot with lane i of s in every lane
//   kDotsSquares, dot_square(acc, u, s)      each half of u and of s is eight bytes; adds the
//                                   product of s's half i and u's half j to lane 2i + j
#pragma once

#include "cpu/gemm/int/kernels.hpp"
#include "cpu/simd/vector.hpp"
#include "format/codes.hpp"

namespace slantile::cpu {

template <class V>
concept DotsSignedBytes = V::kDotsSignedBytes;

template <class V>
concept DotsByElement = V::kDotsByElement;

template <class V>
concept DotsSquares = V::kDotsSquares;

template <class V>
inline constexpr int64_t kVectorBytes = int64_t{V::kLanes} * 4;

template <class V>
SLANTILE_LOCAL typename V::Ints splat(int32_t value) {
  return typename V::Ints{} + value;
}

template <class V>
SLANTILE_LOCAL typename V::Ints load_ints(const void* from) {
  return load_unaligned<typename V::Ints>(static_cast<const std::byte*>(from));
}

template <class Lanes>
SLANTILE_LOCAL void store_lanes(void* to, Lanes lanes) {
  store_unaligned(static_cast<std::byte*>(to), lanes);
}

template <class Lanes>
SLANTILE_LOCAL Lanes lesser(Lanes x, Lanes y) {
  return x < y ? x : y;
}

template <class Lanes>
SLANTILE_LOCAL Lanes greater(Lanes x, Lanes y) {
  return x > y ? x : y;
}

}  // namespace slantile::cpu
