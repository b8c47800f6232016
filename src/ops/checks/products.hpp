// The checks of the products' arguments, for every back end. None reads an element.
#pragma once

#include "base/function_ref.hpp"
#include "slantile/masked.hpp"
#include "slantile/matmul.hpp"

namespace slantile::ops {

/// Each input has as many entries as `out`, or no axes if one matrix serves them all.
using MultiplyBatches =
    FunctionRef<void(const ConstBatch& a, const ConstBatch& b, const Batch& out)>;

/// Checks the arguments of `matmul` and, unless `out` is empty, calls `multiply` with them
/// broadcast. A batch that shares one `b` becomes a single tall product where its strides allow.
void with_matmul_operands(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                          const MatmulOptions& options, MultiplyBatches multiply);

void check_masked_bmm(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                      const MaskedOptions& options);

/// `a` and `out` are single matrices.
void check_grouped_matmul(const ConstBatch& a, const ConstBatch& b, const ConstVector& sizes,
                          const Batch& out);

/// The vector that BLAS's (n, x, incx) describes.
ConstVector blas_vector(std::string_view name, int64_t n, const void* data, int64_t increment,
                        DType dtype);

void check_dot(const ConstVector& x, const ConstVector& y);

}  // namespace slantile::ops
