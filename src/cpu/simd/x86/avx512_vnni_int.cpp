#include "cpu/simd/int_table.hpp"
#include "cpu/simd/x86/avx512_int.hpp"

namespace slantile::cpu {

extern constinit const QuantKernels kVnniQuantKernels = int_kernels_over<Avx512Vnni>();

}  // namespace slantile::cpu
