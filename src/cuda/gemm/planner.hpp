// The cost model that chooses the kernel, tile and order of a floating-point GEMM on a GPU.
#pragma once

#include <vector>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

/// Every plan worth trying, the model's first. `with_hopper` allows that kernel where the GPU and
/// the problem do.
std::vector<Plan> candidate_plans(const Gpu& gpu, const Problem& problem, bool with_hopper);
Plan model_plan(const Gpu& gpu, const Problem& problem, bool with_hopper);

/// Returns `plan` with its reported fields filled in, and throws unless this GPU can run it on this
/// type.
Plan checked_plan(const Gpu& gpu, DType dtype, const Plan& plan);

}  // namespace slantile::cuda
