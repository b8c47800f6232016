#include "cpu/isa/portable.hpp"

#include "cpu/kernels/table.hpp"

namespace slantile::cpu {

extern constinit const KernelTable kPortableKernels = kernels_over<Portable>();

}  // namespace slantile::cpu
