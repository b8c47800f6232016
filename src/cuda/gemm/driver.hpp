// From checked arguments and a plan to launches.
#pragma once

#include "cuda/gemm/batch.hpp"

namespace slantile::cuda {

/// Each operand has `count` entries, or no axes if one matrix serves them all.
struct Call {
  const ConstBatch& a;
  const ConstBatch& b;
  const Batch& out;
  int64_t count;
  Epilogue epilogue;

  // None of these limits anything if it has no data.
  ConstMatrix mask;
  ConstVector lengths;
  ConstVector n_lengths;
  ConstVector k_lengths;
  bool grouped = false;  ///< `lengths` holds the sizes of groups
  bool zero_invalid = false;
};

/// Whether the Hopper kernel can take it: a dense product whose operands TMA can describe.
bool suits_hopper(const Call& call);

void run_products(Device& device, const Call& call, const Plan& plan);

}  // namespace slantile::cuda
