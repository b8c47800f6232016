#pragma once

#include <initializer_list>
#include <string_view>

#include "slantile/view.hpp"

namespace slantile::ops {

struct NamedInput {
  std::string_view name;
  const ConstBatch& batch;
};

/// Fails if a byte of `out` belongs to two of its elements or to an input. The test is exact, so
/// interleaved slices of one buffer pass. The views have been checked.
void check_no_aliasing(const Batch& out, std::initializer_list<NamedInput> inputs);

}  // namespace slantile::ops
