#pragma once

#include <optional>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

/// The plan for a call: the caller's, checked; else the tuned one; else the model's.
/// `suits_hopper` says whether that kernel can take the call's operands.
Plan plan_for(Device& device, const Problem& problem, bool suits_hopper,
              const std::optional<Plan>& requested);

}  // namespace slantile::cuda
