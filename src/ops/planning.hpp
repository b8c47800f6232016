// Describes a call of a product as a Problem, and finds the plan for it on the CPU.
#pragma once

#include <optional>

#include "cpu/context.hpp"
#include "slantile/plan.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

Layout layout_of(const ConstMatrix& matrix);

/// A Problem with the types and layouts of these operands. The caller fills in the sizes.
Problem problem_like(Operator op, const ConstMatrix& a, const ConstMatrix& b);

/// `tuning::plan_for_call` with the CPU as the back end.
Plan plan_for(const Problem& problem, const cpu::Context& context,
              const std::optional<Plan>& requested);

}  // namespace slantile::ops
