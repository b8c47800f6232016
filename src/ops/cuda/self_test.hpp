// No kernel runs on a user's data until its family has computed known answers on that device.
#pragma once

#include <optional>
#include <string>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

/// `matmul` includes the masked and grouped forms, `copy` and `add`. `quantize` includes
/// `dequantize` and `flat_quant`. `hopper` is last, so that a crash in it hides no other verdict.
enum class Family : uint8_t { matmul, dot, quantize, quant_matmul, hopper };

/// Returns the family's first wrong answer, if any. Only the first call for a device computes them.
std::optional<std::string> fault_of(const Device& device, Family family);

/// Whether the Hopper kernels may be chosen unasked.
bool offers_hopper(const Device& device);

/// Throws if the family has a fault.
void require_right(const Device& device, Family family);

/// `Device::use`, for a body that runs kernels of `family`.
void use_checked(const Stream& stream, Family family, FunctionRef<void(Device&)> body);

}  // namespace slantile::cuda
