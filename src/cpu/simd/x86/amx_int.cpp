#include "cpu/gemm/amx/int.hpp"
#include "cpu/simd/x86/amx.hpp"
#include "cpu/simd/x86/avx512_int.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAmxQuantKernels = tile_code_kernels_over<VnniCodes, Amx>();

}  // namespace slantile::cpu
