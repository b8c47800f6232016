#pragma once

#include <functional>
#include <vector>

#include "base/function_ref.hpp"
#include "slantile/plan.hpp"

namespace slantile::tuning {

/// The fastest of `plans` at `run`. Rounds time the plans in turn, so that drift in the machine's
/// speed meets them all alike, and the slower half drops out after each. The first plan stays to
/// the end and wins unless it is clearly beaten. The last plans are left out if time is short.
Plan race(const std::vector<Plan>& plans, FunctionRef<void(const Plan&)> run,
          const std::function<void(const Trial&)>& on_trial);

}  // namespace slantile::tuning
