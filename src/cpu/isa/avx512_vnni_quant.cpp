// Quantised kernels for AVX-512 with VNNI, where a step is one vpdpbusd.
#include "cpu/isa/avx512_quant.hpp"
#include "cpu/kernels/quant_kernels.hpp"

namespace slantile::cpu {
namespace {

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

extern constinit const QuantKernels kVnniQuantKernels = code_products_over<VnniCodes>();

}  // namespace slantile::cpu
