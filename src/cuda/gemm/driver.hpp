// Turns the checked arguments of a GEMM and its plan into kernel launches.
#pragma once

#include "cuda/gemm/batch.hpp"

namespace slantile::cuda {

/// One call of `matmul`, `masked_bmm` or `grouped_matmul`. Each operand has `count` entries, or no
/// axes if one matrix serves them all.
struct GemmCall {
  const ConstBatch& a;
  const ConstBatch& b;
  const Batch& out;
  int64_t count;
  Epilogue epilogue;

  // A view without data sets no limit.
  ConstMatrix mask;
  ConstVector lengths;
  ConstVector n_lengths;
  ConstVector k_lengths;
  bool grouped = false;  ///< `lengths` holds the sizes of groups
  bool zero_invalid = false;
};

/// Whether the Hopper kernel can take the call: TMA can describe its operands, and only its
/// rows are ragged.
bool suits_hopper(const GemmCall& call);

/// A plan for the Hopper kernel needs a call that suits it.
void run_gemm(Device& device, const GemmCall& call, const Plan& plan);

}  // namespace slantile::cuda
