#include "cpu/simd/x86/avx512.hpp"

#include "cpu/simd/float_table.hpp"

namespace slantile::cpu {

extern constinit const KernelTable kAvx512Kernels = kernels_over<Avx512>();

}  // namespace slantile::cpu
