// The row-wise kernels of one instruction set.
//
// Each runs on the calling thread, over all rows of the views that it is given. It checks nothing,
// allocates nothing and needs the default floating-point mode, so a task of `parallel_for` can call
// it on a block of rows. The views have one shape and any operand types and strides, and are not
// blocked. `out` may be the very same view as an input.
#pragma once

#include "slantile/activation.hpp"
#include "slantile/view.hpp"

namespace slantile::cpu {

struct NormArgs {
  const ConstVector* weight = nullptr;  ///< may be null
  const ConstVector* bias = nullptr;    ///< may be null
  float eps = 0;
  float weight_offset = 0;
};

struct RowwiseKernels {
  using Norm = void (*)(const ConstMatrix& x, const Matrix& out, const NormArgs& args);
  using Softmax = void (*)(const ConstMatrix& x, const Matrix& out);

  Norm rms_norm;
  Norm layer_norm;
  Softmax softmax;
  Softmax log_softmax;
  /// out = function(x), times `up` unless that is null.
  void (*activate)(Activation function, const ConstMatrix& x, const ConstMatrix* up,
                   const Matrix& out);
  /// The tables have a row for each row of x, and a column for each pair that turns. With a row
  /// stride of 0, one position serves all the heads of a token.
  void (*rope)(const ConstMatrix& x, const ConstMatrix& cos, const ConstMatrix& sin,
               const Matrix& out, bool interleaved);
  /// Writes one position's row of both tables. There are cos.size frequencies.
  void (*rope_table)(double position, const double* frequencies, double scale, const Vector& cos,
                     const Vector& sin);
};

}  // namespace slantile::cpu
