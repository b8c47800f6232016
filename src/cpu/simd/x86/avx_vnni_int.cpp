// Products of codes for AVX2 with VNNI, where a step is one vpdpbusd.
#include "cpu/simd/int_table.hpp"
#include "cpu/simd/x86/avx2_int.hpp"

namespace slantile::cpu {
namespace {

struct AvxVnniCodes : Avx2Codes {
  static constexpr bool kNarrowSums = false;

  // Unless told, the assembler picks AVX-512's encoding, which these processors may lack.
  SLANTILE_LOCAL Ints dot(Ints sums, Ints u, Ints s) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(u), "x"(s));
    return sums;
  }
  SLANTILE_LOCAL Ints total(Ints sums) { return sums; }
};

}  // namespace

extern constinit const QuantKernels kAvxVnniQuantKernels = code_products_over<AvxVnniCodes>();

}  // namespace slantile::cpu
