#pragma once

#include <optional>

#include "cpu/context.hpp"
#include "slantile/plan.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

struct HashProblem {
  size_t operator()(const Problem& p) const {
    size_t hash = 0;
    for (const int64_t size : {p.m, p.k, p.n, p.batch})
      hash = hash * 1000003 + static_cast<size_t>(size);
    return hash;
  }
};

void check_problem(const Problem& problem);

/// What a tuned plan is stored under. `hardware` names all else that it depends on.
std::string cache_key(std::string_view hardware, const Problem& problem);

/// Whether each new shape is tuned on first use.
bool autotuning();

Layout layout_of(const ConstMatrix& matrix);

/// A Problem with the types and layouts of these operands. The caller fills in the sizes.
Problem problem_like(Operator op, const ConstMatrix& a, const ConstMatrix& b);

/// The plan for a call: the caller's, checked; else the tuned one; else the model's.
Plan plan_for(const Problem& problem, const cpu::Context& context,
              const std::optional<Plan>& requested);

}  // namespace slantile::ops
