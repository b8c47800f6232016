#include "cuda/quant/planner.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "cuda/quant/quant.hpp"

namespace slantile::cuda {
namespace {

/// Up to this many rows, reading the weights costs more than multiplying them.
constexpr int64_t kMostGemvRows = 32;
constexpr int64_t kDefaultGroup = 16;

/// The tiled kernel keeps one 32-bit integer accumulator over all of K, which must not overflow.
bool can_tile(const Problem& p) {
  return has_group_scales(p.a_format) || p.k <= kLongestChain * kQuantStepDepth;
}

Plan gemv_plan() {
  return {.kernel = Kernel::stream,
          .tile_m = kQuantGemvRows,
          .tile_n = kQuantGemvCols,
          .block_m = kQuantGemvRows,
          .block_n = kQuantGemvCols,
          .block_k = kQuantStepDepth,
          .threads = kQuantGemvThreads};
}

Plan tiled_plan(const Problem& p, TileOrder order, int64_t group) {
  const TileShape shape = quant_tile_shape(p.a_format);
  return {.kernel = Kernel::tiled,
          .tile_m = shape.rows,
          .tile_n = shape.cols,
          .block_m = shape.warp_rows,
          .block_n = shape.warp_cols,
          .block_k = kQuantStepDepth,
          .order = order,
          .group = group,
          .threads = shape.threads()};
}

std::string shape_of(const Plan& plan) {
  return concat(name_of(plan.kernel), " ", plan.tile_m, "x", plan.tile_n);
}

}  // namespace

void check_has_quant_kernel(QuantFormat x, QuantFormat w) {
  for (const FormatPair pair : kQuantKernelFormats) {
    if (pair.x == x && pair.w == w) return;
  }
  fail_value("quant_matmul has no CUDA kernel for ", name_of(x), " x ", name_of(w),
             "; run it on the CPU");
}

Plan quant_model_plan(const Problem& problem) {
  if (problem.m <= kMostGemvRows || !can_tile(problem)) return gemv_plan();
  return tiled_plan(problem, TileOrder::panel, kDefaultGroup);
}

std::vector<Plan> quant_candidate_plans(const Problem& problem) {
  std::vector<Plan> plans{quant_model_plan(problem)};
  if (!can_tile(problem)) return plans;
  const auto add = [&](const Plan& plan) {
    if (std::find(plans.begin(), plans.end(), plan) == plans.end()) plans.push_back(plan);
  };
  const Plan tiled = tiled_plan(problem, TileOrder::panel, kDefaultGroup);
  add(tiled);
  add(gemv_plan());
  // Orders differ only on a grid of several tiles each way.
  if (problem.m <= tiled.tile_m || problem.n <= tiled.tile_n) return plans;
  add(tiled_plan(problem, TileOrder::row, 8));
  for (const TileOrder order : {TileOrder::panel, TileOrder::diagonal}) {
    for (const int64_t group : {4, 8, 16}) add(tiled_plan(problem, order, group));
  }
  return plans;
}

Plan checked_quant_plan(const Problem& problem, const Plan& plan) {
  const auto matches = [&](const Plan& known) {
    return plan.kernel == known.kernel && plan.tile_m == known.tile_m &&
           plan.tile_n == known.tile_n;
  };
  if (matches(gemv_plan())) return gemv_plan();
  const Plan tiled = tiled_plan(problem, plan.order, plan.group);
  if (can_tile(problem) && matches(tiled)) return tiled;
  fail_value("plan is ", shape_of(plan), "; for quant_matmul with k = ", problem.k,
             " on CUDA, expected ", shape_of(gemv_plan()),
             can_tile(problem) ? " or " + shape_of(tiled) : "");
}

}  // namespace slantile::cuda
