// The row-wise operators on a context's threads. Their arguments have been checked. A caller that
// has threads of its own calls the kernels of kernels.hpp on its blocks of rows instead.
#pragma once

#include <span>

#include "base/function_ref.hpp"
#include "cpu/rowwise/kernels.hpp"
#include "runtime/context.hpp"

namespace slantile::cpu {

/// `kernel` is one of the context's two norms.
void norm(const Context& context, RowwiseKernels::Norm kernel, const ConstBatch& x,
          const Batch& out, const NormArgs& args);

/// `kernel` is the context's softmax or log_softmax.
void softmax(const Context& context, RowwiseKernels::Softmax kernel, const ConstBatch& x,
             const Batch& out);

/// `up` may be null.
void activate(const Context& context, Activation function, const ConstBatch& x,
              const ConstBatch* up, const Batch& out);

void rope(const Context& context, const ConstBatch& x, const ConstBatch& cos, const ConstBatch& sin,
          const Batch& out, bool interleaved);

void rope_table(const Context& context, FunctionRef<double(int64_t row)> position_of,
                std::span<const double> frequencies, double scale, const Matrix& cos,
                const Matrix& sin);

}  // namespace slantile::cpu
