#include "cpu/isa/avx2.hpp"

#include "cpu/kernels/table.hpp"

namespace slantile::cpu {

extern constinit const KernelTable kAvx2Kernels = kernels_over<Avx2>();

}  // namespace slantile::cpu
