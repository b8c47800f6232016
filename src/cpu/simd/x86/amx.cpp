#include "cpu/simd/x86/amx.hpp"

#include "cpu/gemm/amx/bf16.hpp"
#include "cpu/simd/x86/avx512_bf16.hpp"

namespace slantile::cpu {

extern constinit const PairKernels kAmxPairKernels = tile_pair_kernels_over<Avx512Pairs, Amx>();

}  // namespace slantile::cpu
