#include "cpu/isa/amx.hpp"

#include "cpu/isa/avx512_bf16.hpp"
#include "cpu/kernels/tile_pairs.hpp"

namespace slantile::cpu {

extern constinit const PairKernels kAmxPairKernels = tile_pair_kernels_over<Avx512Pairs, Amx>();

}  // namespace slantile::cpu
