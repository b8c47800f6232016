// FlatQuant's transform and quantisation, in one pass for each token.
//
// A column of z = p1 @ t needs only the same column of t = x @ p2. So a strip of columns goes
// through both products on its own: that keeps t in L1 when the factors are large, and lets threads
// share a token with no barrier between the products. Both products are the GEMM's (block.hpp).
#pragma once

#include <cstdint>
#include <optional>

#include "cpu/gemm/block.hpp"
#include "runtime/context.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

struct FlatOperands {
  /// Gives a token to the worker that is about to pack it, so the caller may compute it just then.
  FunctionRef<ConstMatrix(int64_t worker, int64_t token)> x;
  std::optional<ConstMatrix> layout;  ///< that all the tokens have, if they share one
  const ConstMatrix& p1;
  const ConstMatrix& p2;
  const Quantized& out;
  QuantizeOptions options;
};

FlatPlan plan_flat(const FlatProblem& problem, const Context& context);

int64_t flat_scratch_bytes(const FlatProblem& problem, const FlatPlan& plan, const BlockGemm& gemm);

/// The arguments have been checked.
void flat_quant(const Context& context, const FlatOperands& operands, const FlatProblem& problem,
                const FlatPlan& plan);

}  // namespace slantile::cpu
