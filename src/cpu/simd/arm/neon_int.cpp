// Quantised kernels for AArch64 without dot products. A step is smlal and smlal2.
#include "cpu/simd/arm/neon_int.hpp"

#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {
namespace {

struct NeonSmlal : NeonInt {
  static constexpr bool kAcc16 = true;

  /// The first two bytes of every lane, then the last two. A tile does this once for each operand.
  SLANTILE_LOCAL int16x8_t split(Ints v) {
    const uint8x16_t order{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return cast<int16x8_t>(vqtbl1q_u8(cast<uint8x16_t>(v), order));
  }
  SLANTILE_LOCAL Ints dot(Ints acc, Ints u, Ints s) {
    asm("smlal %0.8h, %1.8b, %2.8b\n\tsmlal2 %0.8h, %1.16b, %2.16b"
        : "+&w"(acc)
        : "w"(split(u)), "w"(split(s)));
    return acc;
  }
  SLANTILE_LOCAL Ints total(Ints acc) { return cast<Ints>(vpaddlq_s16(cast<int16x8_t>(acc))); }
};

}  // namespace

extern constinit const QuantKernels kNeonQuantKernels = quant_kernels_over<NeonSmlal>();

}  // namespace slantile::cpu
