#include "cpu/isa/avx512_quant.hpp"
#include "cpu/kernels/quant_kernels.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kVnniQuantKernels = code_products_over<VnniCodes>();

}  // namespace slantile::cpu
