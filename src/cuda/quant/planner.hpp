// Chooses among the kernels of `quant_matmul` on a GPU.
#pragma once

#include <vector>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

/// Throws unless quant_matmul.cu has kernels for this pair of formats.
void check_has_quant_kernel(QuantFormat x, QuantFormat w);

/// `with_hopper` allows that kernel where the problem does.
Plan quant_model_plan(const Gpu& gpu, const Problem& problem, bool with_hopper);

/// Every plan worth measuring. The first is `quant_model_plan`.
std::vector<Plan> quant_candidate_plans(const Gpu& gpu, const Problem& problem, bool with_hopper);

/// Returns `plan` with its reported fields filled in, and throws if it cannot run the problem.
Plan checked_quant_plan(const Gpu& gpu, const Problem& problem, const Plan& plan);

}  // namespace slantile::cuda
