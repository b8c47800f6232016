#include "cpu/simd/portable/portable.hpp"

#include "cpu/rowwise/table.hpp"

namespace slantile::cpu {

extern constinit const RowwiseKernels kPortableRowwiseKernels = rowwise_kernels_over<Portable>();

}  // namespace slantile::cpu
