#include "cpu/simd/x86/avx512.hpp"

#include "cpu/rowwise/table.hpp"

namespace slantile::cpu {

extern constinit const RowwiseKernels kAvx512RowwiseKernels = rowwise_kernels_over<Avx512>();

}  // namespace slantile::cpu
