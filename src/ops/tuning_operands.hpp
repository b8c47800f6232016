// The operands that the tuner times its candidates on, so that it never touches a caller's arrays.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "slantile/plan.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

/// Returns the view of a matrix in this layout, with a null address, and the bytes that it takes.
std::pair<Matrix, int64_t> laid_out(DType dtype, Layout layout, int64_t rows, int64_t cols);

/// An upper bound on the bytes of a problem's two inputs and its output, on any back end.
double operand_bytes(const Problem& problem);

/// Operands in the CPU's memory. A large problem is cut down to a part that behaves like the whole.
class TuningOperands {
 public:
  /// The bytes that `make` allocates, without the spare copies of small weights.
  static double bytes_for(const Problem& problem);

  static std::unique_ptr<TuningOperands> make(const Problem& problem);

  virtual ~TuningOperands() = default;

  /// Runs the problem's operator once.
  virtual void multiply(const Plan& plan) = 0;
};

}  // namespace slantile::ops
