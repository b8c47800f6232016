// Reads masks and lengths, in whatever type the caller holds them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/function_ref.hpp"
#include "base/math.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

/// Checks that `lengths` is a vector of `count` integers.
void check_lengths(std::string_view name, const ConstVector& lengths, int64_t count);

/// Returns lengths[index], and throws unless it lies in [0, most].
int64_t length_at(std::string_view name, const ConstVector& lengths, int64_t index, int64_t most);

/// Returns a copy of `indices`, and throws unless they are integers in [0, size).
std::vector<int64_t> checked_indices(std::string_view name, const ConstVector& indices,
                                     int64_t size);

/// Visits the runs of non-zero values in row `entry` of a mask. It throws at a negative value
/// or NaN.
void for_each_masked_run(const ConstMatrix& mask, int64_t entry, FunctionRef<void(Range)> visit);

}  // namespace slantile::ops
