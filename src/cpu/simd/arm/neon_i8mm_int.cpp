// Products of codes with smmla, which does the work of two sdots. The stream kernel keeps sdot.
#include "cpu/simd/arm/neon_int.hpp"
#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {
namespace {

struct I8mmCodes : DotprodCodes {
  static constexpr bool kDotsSquares = true;

  SLANTILE_LOCAL Ints dot_square(Ints sums, Ints columns, Ints rows) {
    asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
  }
};

}  // namespace

extern constinit const QuantKernels kI8mmQuantKernels = code_products_over<I8mmCodes>();

}  // namespace slantile::cpu
