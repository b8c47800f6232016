#include "cpu/isa/neon_quant.hpp"
#include "cpu/kernels/quant_kernels.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kDotprodQuantKernels = code_products_over<DotprodCodes>();

}  // namespace slantile::cpu
