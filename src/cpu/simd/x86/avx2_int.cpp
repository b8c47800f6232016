#include "cpu/simd/x86/avx2_int.hpp"

#include "cpu/simd/int_table.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAvx2QuantKernels = quant_kernels_over<Avx2Int>();

}  // namespace slantile::cpu
