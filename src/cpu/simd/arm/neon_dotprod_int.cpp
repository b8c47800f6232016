#include "cpu/simd/arm/neon_int.hpp"
#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kDotprodQuantKernels = int_kernels_over<NeonDotprod>();

}  // namespace slantile::cpu
