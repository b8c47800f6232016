#include "cpu/isa/amx.hpp"
#include "cpu/isa/avx512_quant.hpp"
#include "cpu/kernels/tile_codes.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAmxQuantKernels = tile_code_kernels_over<VnniCodes, Amx>();

}  // namespace slantile::cpu
