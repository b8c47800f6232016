#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernel_table.hpp"
#include "cpu/quant_table.hpp"

namespace slantile::cpu {

struct Isa {
  std::string_view name;
  const KernelTable* kernels;  ///< null if this build has none under that name
  const QuantKernels* quant;
  bool (*runs_here)();
};

/// The widest instruction set that runs here and is within the cap. An operator asks once a call.
const Isa& active_isa();

void cap_isa(std::string_view name);

/// Narrowest first.
std::vector<std::string> runnable_isas();

}  // namespace slantile::cpu
