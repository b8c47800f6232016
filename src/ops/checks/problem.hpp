#pragma once

#include "slantile/plan.hpp"

namespace slantile::ops {

/// Checks a problem that a user passed to `plan`, `candidates` or `tune`. In the result, the fields
/// that its operator ignores have the values that a call of that operator gives them, so both find
/// the same stored plan.
Problem checked_problem(const Problem& problem);

}  // namespace slantile::ops
