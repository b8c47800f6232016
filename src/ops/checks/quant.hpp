// The checks of the quantised operators' arguments, for every back end. None reads an element.
#pragma once

#include "slantile/quant.hpp"

namespace slantile::ops {

inline bool skips_p2(const ConstMatrix& p2) { return p2.rows == 0 && p2.cols == 0; }

void check_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options);
void check_dequantize(const ConstQuantized& q, const Matrix& out);

void check_flat_problem(const FlatProblem& problem);

/// Returns the problem that the arguments pose.
FlatProblem check_flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                             const Quantized& out, const FlatQuantOptions& options);

/// Sound views, in a format that weights may have.
void check_weights(const ConstQuantized& w);
void check_pack_into(const ConstQuantized& w, void* codes, void* scales);

void check_quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                        const QuantMatmulOptions& options);
void check_quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                        const QuantMatmulOptions& options);

}  // namespace slantile::ops
