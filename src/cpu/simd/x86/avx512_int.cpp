#include "cpu/simd/x86/avx512_int.hpp"

#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAvx512QuantKernels = quant_kernels_over<Avx512Int>();

}  // namespace slantile::cpu
