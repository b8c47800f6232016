#include "cpu/isa/avx512.hpp"

#include "cpu/kernels/table.hpp"

namespace slantile::cpu {

extern constinit const KernelTable kAvx512Kernels = kernels_over<Avx512>();

}  // namespace slantile::cpu
