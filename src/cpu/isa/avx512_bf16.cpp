#include "cpu/isa/avx512_bf16.hpp"

#include "cpu/kernels/pair_kernels.hpp"

namespace slantile::cpu {

extern constinit const PairKernels kAvx512PairKernels = pair_kernels_over<Avx512Pairs>();

}  // namespace slantile::cpu
