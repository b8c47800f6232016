#include "cpu/isa/neon.hpp"

#include "cpu/kernels/table.hpp"

namespace slantile::cpu {

extern constinit const KernelTable kNeonKernels = kernels_over<Neon>();

}  // namespace slantile::cpu
