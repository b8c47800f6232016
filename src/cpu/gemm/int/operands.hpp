// Products of quantised operands, on the one driver.
#pragma once

#include <optional>

#include "cpu/dispatch.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

// The arguments have been checked.
void pack_weights(const Isa& isa, const ConstQuantized& w, std::byte* codes, std::byte* scales);

void quant_matmul(const Isa& isa, const ConstQuantized& x, const ConstQuantized& w,
                  const Matrix& out, const std::optional<ConstVector>& bias);
void quant_matmul(const Isa& isa, const ConstQuantized& x, const PackedQuantizedView& w,
                  const Matrix& out, const std::optional<ConstVector>& bias);

}  // namespace slantile::cpu
