#include "cpu/isa/avx2_quant.hpp"

#include "cpu/kernels/quant_kernels.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAvx2QuantKernels = quant_kernels_over<Avx2Codes>();

}  // namespace slantile::cpu
