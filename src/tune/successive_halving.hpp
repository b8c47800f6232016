#pragma once

#include <functional>
#include <vector>

#include "base/function_ref.hpp"
#include "slantile/plan.hpp"

namespace slantile::tuning {

/// Finds the plan with which `run` is fastest, by successive halving. Each round times the plans in
/// turn, so that drift in the machine's speed affects them all alike, and then drops the slower
/// half. The first plan is the baseline: it stays to the end, and is returned unless another is
/// clearly faster. The last plans are left out if the time budget is short.
Plan fastest_plan(const std::vector<Plan>& plans, FunctionRef<void(const Plan&)> run,
                  const std::function<void(const Trial&)>& on_trial);

}  // namespace slantile::tuning
