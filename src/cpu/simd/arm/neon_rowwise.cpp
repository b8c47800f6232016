#include "cpu/simd/arm/neon.hpp"

#include "cpu/rowwise/table.hpp"

namespace slantile::cpu {

extern constinit const RowwiseKernels kNeonRowwiseKernels = rowwise_kernels_over<Neon>();

}  // namespace slantile::cpu
