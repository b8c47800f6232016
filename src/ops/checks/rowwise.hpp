// Checks of the row-wise operators' arguments.
#pragma once

#include <cstdint>

#include "slantile/rowwise.hpp"

namespace slantile::ops {

/// Checks `x` and `out`. `out` may be `x` itself.
void check_rows(const ConstBatch& x, const Batch& out);

void check_rms_norm(const ConstBatch& x, const Batch& out, const RmsNormOptions& options);
void check_layer_norm(const ConstBatch& x, const Batch& out, const LayerNormOptions& options);
/// `up` may be null.
void check_activate(Activation function, const ConstBatch& x, const ConstBatch* up,
                    const Batch& out);
void check_rope(const ConstBatch& x, const ConstBatch& cos, const ConstBatch& sin,
                const Batch& out);
void check_rope_table(const ConstVector& positions, const ConstVector& frequencies,
                      const Matrix& cos, const Matrix& sin, double scale);

/// An element of the positions or frequencies, whose type has been checked.
double number_at(const ConstVector& numbers, int64_t index);

}  // namespace slantile::ops
