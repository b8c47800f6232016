#pragma once

#include <optional>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

/// `tuning::plan_for_call` with a GPU as the back end. `suits_hopper` says whether the Hopper
/// kernel can take the call's operands, which a Problem does not describe fully. If not, even a
/// requested plan for it gives way to a general one, since `plan` may have made it.
Plan plan_for(const Device& device, const Problem& problem, bool suits_hopper,
              const std::optional<Plan>& requested);

}  // namespace slantile::cuda
