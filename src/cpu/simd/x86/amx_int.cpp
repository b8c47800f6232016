#include "cpu/gemm/amx/int.hpp"
#include "cpu/simd/x86/amx.hpp"
#include "cpu/simd/x86/avx512_int.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kAmxQuantKernels = amx_int_kernels_over<Avx512Vnni, Amx>();

}  // namespace slantile::cpu
