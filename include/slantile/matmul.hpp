#pragma once

#include <optional>

#include "slantile/plan.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

struct MatmulOptions {
  std::optional<ConstVector> bias;  ///< [N], of any operand type
  float alpha = 1;                  ///< with 0, `a` and `b` are not read
  float beta = 0;                   ///< with 0, `out` is not read
  std::optional<Plan> plan;
};

/// out = alpha * (a @ b) + bias + beta * out.
///
/// Each operand is a matrix or a batch; batch axes broadcast as in NumPy, and `out` has the
/// broadcast shape. `b` has the type of `a`, or any 16-bit type if `a` is f32. `out` is bf16, f16
/// or f32, is not blocked, and overlaps neither an input nor itself.
void matmul(const ConstBatch& a, const ConstBatch& b, const Batch& out,
            const MatmulOptions& options = {});

}  // namespace slantile
#pragma GCC visibility pop
