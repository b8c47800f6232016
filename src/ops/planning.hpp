#pragma once

#include <optional>

#include "cpu/dispatch.hpp"
#include "slantile/plan.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

Layout layout_of(const ConstMatrix& matrix);

/// A Problem with the types and layouts of these operands. The caller fills in the sizes.
Problem problem_like(Operator op, const ConstMatrix& a, const ConstMatrix& b);

/// The plan for a call: the caller's, checked; else the tuned one; else the model's.
Plan plan_for(const Problem& problem, const cpu::Isa& isa, const std::optional<Plan>& requested);

}  // namespace slantile::ops
