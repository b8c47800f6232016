// The checks of the quantised operators' arguments, for every back end. None reads an element.
#pragma once

#include "slantile/quant.hpp"

namespace slantile::ops {

inline bool skips_p2(const ConstMatrix& p2) { return p2.rows == 0 && p2.cols == 0; }

void check_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options);
/// These check how many `rows` there are, but not their values.
void check_dequantize(const ConstQuantized& q, const Matrix& out,
                      const std::optional<ConstVector>& rows = {});
void check_dequantize(const PackedQuantizedView& q, const Matrix& out,
                      const std::optional<ConstVector>& rows);

void check_flat_problem(const FlatProblem& problem);

/// Returns the problem that the arguments pose.
FlatProblem check_flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                             const Quantized& out, const FlatQuantOptions& options);

/// Throws unless `quant_matmul` takes activations in `x` with weights in `w`.
void check_format_pair(std::string_view x_name, QuantFormat x, std::string_view w_name,
                       QuantFormat w);

/// Throws if a sum over `cols` products of codes could overflow its 32-bit accumulator.
void check_exact_depth(std::string_view x_name, int64_t cols, QuantFormat x, QuantFormat w);

/// The Problem that a call of `quant_matmul` poses. Plain weights are stored [N, K], which is
/// `col`.
inline Problem quant_problem(int64_t m, int64_t k, int64_t n, QuantFormat x, QuantFormat w,
                             bool packed, Operator op = Operator::quant_matmul, int64_t batch = 1) {
  return {.m = m,
          .k = k,
          .n = n,
          .b_layout = packed ? Layout::nz : Layout::col,
          .op = op,
          .batch = batch,
          .a_format = x,
          .b_format = w};
}

/// Checks the views of `w`, and that weights may have its format.
void check_weights(const ConstQuantized& w);
void check_pack_into(const ConstQuantized& w, void* codes, void* scales);

void check_quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                        const QuantMatmulOptions& options);
void check_quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                        const QuantMatmulOptions& options);

/// Checks `x`, `out`, and the formats and shapes of the weights, which are ConstQuantized or
/// PackedQuantizedView. `rows` is the height of the product.
template <class Weights>
void check_grouped_quant_matmul(const ConstQuantized& x, std::span<const Weights> w, int64_t rows,
                                const Matrix& out);

/// Checks the memory of the weights of a group that has rows.
void check_group_weights(const ConstQuantized& w, const Matrix& out);
void check_group_weights(const PackedQuantizedView& w, const Matrix& out);

}  // namespace slantile::ops
