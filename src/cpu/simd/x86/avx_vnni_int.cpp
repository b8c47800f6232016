// Integer kernels for AVX2 with VNNI, where a step is one vpdpbusd.
#include "cpu/simd/int_table.hpp"
#include "cpu/simd/x86/avx2_int.hpp"

namespace slantile::cpu {
namespace {

struct AvxVnni : Avx2Int {
  static constexpr bool kAcc16 = false;

  // Unless told, the assembler picks AVX-512's encoding, which these processors may lack.
  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(u), "x"(s));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) { return acc; }
};

}  // namespace

extern constinit const QuantKernels kAvxVnniQuantKernels = int_kernels_over<AvxVnni>();

}  // namespace slantile::cpu
