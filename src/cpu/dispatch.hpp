#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/gemm/int/kernels.hpp"
#include "cpu/gemm/kernels.hpp"
#include "cpu/rowwise/kernels.hpp"

namespace slantile::cpu {

struct Isa {
  std::string_view name;
  const KernelTable* kernels;
  const RowwiseKernels* rowwise;
  const EncodeKernels* encode;
  const QuantKernels* quant;
  const GemmKernels* bf16 = nullptr;  ///< null where bf16 products are f32 FMAs
  bool only_by_name = false;  ///< whether it runs only when SLANTILE_ISA or set_isa names it
  /// Asks the operating system for the use of the set's registers, if they need that.
  bool (*ask_permission)() = nullptr;
};

/// The sets that this build can run on this processor, the best last. The first is `portable`.
std::span<const Isa> isas_here();

/// The best instruction set that runs here and is within the cap. An operator asks once a call.
const Isa& active_isa();

void cap_isa(std::string_view name);

std::vector<std::string> runnable_isas();

}  // namespace slantile::cpu
