#include "cpu/simd/x86/amx.hpp"

#include "cpu/gemm/amx/bf16.hpp"
#include "cpu/simd/x86/avx512_bf16.hpp"

namespace slantile::cpu {

extern constinit const GemmKernels kAmxBf16Kernels = amx_bf16_kernels_over<Avx512Bf16, Amx>();

}  // namespace slantile::cpu
