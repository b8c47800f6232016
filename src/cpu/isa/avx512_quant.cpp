#include "cpu/isa/avx512_quant.hpp"

#include "cpu/kernels/quant_kernels.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAvx512QuantKernels = quant_kernels_over<Avx512Codes>();

}  // namespace slantile::cpu
