#include "cpu/simd/x86/avx512_bf16.hpp"

#include "cpu/gemm/bf16/gemv.hpp"

namespace slantile::cpu {

extern constinit const PairKernels kAvx512PairKernels = pair_kernels_over<Avx512Pairs>();

}  // namespace slantile::cpu
