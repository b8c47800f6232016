#include "cpu/simd/x86/avx2.hpp"

#include "cpu/rowwise/table.hpp"

namespace slantile::cpu {

extern constinit const RowwiseKernels kAvx2RowwiseKernels = rowwise_kernels_over<Avx2>();

}  // namespace slantile::cpu
