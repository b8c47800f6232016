// Products of quantised operands, on the one driver.
#pragma once

#include <optional>

#include "cpu/dispatch.hpp"
#include "cpu/gemm/gemm.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

KernelShape quant_kernel_shape(const QuantKernels& table);

// The arguments have been checked.
void pack_weights(const Context& context, const ConstQuantized& w, std::byte* codes,
                  std::byte* scales);

void quant_matmul(const Context& context, const ConstQuantized& x, const ConstQuantized& w,
                  const Matrix& out, const std::optional<ConstVector>& bias, const Plan& plan);
void quant_matmul(const Context& context, const ConstQuantized& x, const PackedQuantizedView& w,
                  const Matrix& out, const std::optional<ConstVector>& bias, const Plan& plan);

}  // namespace slantile::cpu
