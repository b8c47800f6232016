#pragma once

#include "slantile/attention.hpp"

namespace slantile::ops {

/// Checks everything about a call, the values of its mask included.
void check_attention(const ConstBatch& q, const ConstBatch& k, const ConstBatch& v,
                     const Batch& out, const AttentionOptions& options);

}  // namespace slantile::ops
