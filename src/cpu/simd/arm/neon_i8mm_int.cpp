// Integer kernels with smmla, which does the work of two sdots. The gemv keeps sdot.
#include "cpu/simd/arm/neon_int.hpp"
#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {
namespace {

struct NeonI8mm : NeonDotprod {
  static constexpr bool kDotsSquares = true;

  SLANTILE_LOCAL Ints dot_square(Ints acc, Ints columns, Ints rows) {
    asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(rows), "w"(columns));
    return acc;
  }
};

}  // namespace

extern constinit const QuantKernels kI8mmQuantKernels = int_kernels_over<NeonI8mm>();

}  // namespace slantile::cpu
