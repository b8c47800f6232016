#include "cpu/simd/x86/avx512_bf16.hpp"

#include "cpu/gemm/bf16/ukernel.hpp"

namespace slantile::cpu {

extern constinit const GemmKernels kAvx512Bf16Kernels = bf16_kernels_over<Avx512Bf16>();

}  // namespace slantile::cpu
