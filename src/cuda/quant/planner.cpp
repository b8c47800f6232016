#include "cuda/quant/planner.hpp"

#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"

namespace slantile::cuda {
namespace {

constexpr int64_t kDefaultGroup = 16;

/// The tiled kernel keeps one 32-bit integer accumulator over all of K, which must not overflow.
bool can_tile(const Problem& p) {
  return has_group_scales(p.a_format) || p.k <= kLongestChain * kQuantStepDepth;
}

Plan gemv_plan(int rows) {
  return {.kernel = Kernel::stream,
          .tile_m = rows,
          .tile_n = kQuantGemvCols,
          .block_m = rows,
          .block_n = kQuantGemvCols,
          .block_k = kQuantStepDepth,
          .threads = kQuantGemvThreads};
}

Plan tiled_plan(const Problem& p) {
  const TileShape shape = quant_tile_shape(p.a_format);
  return {.kernel = Kernel::tiled,
          .tile_m = shape.rows,
          .tile_n = shape.cols,
          .block_m = shape.warp_rows,
          .block_n = shape.warp_cols,
          .block_k = kQuantStepDepth,
          .order = TileOrder::panel,
          .group = kDefaultGroup,
          .threads = shape.threads()};
}

Plan hopper_plan(const HopperTile& tile) {
  return {.kernel = Kernel::hopper,
          .tile_m = tile.rows,
          .tile_n = tile.cols,
          .block_m = tile.rows,
          .block_n = tile.cols / tile.groups / 4,
          .block_k = kQuantStepDepth,
          .order = TileOrder::panel,
          .group = kDefaultGroup,
          .threads = tile.threads()};
}

bool suits_hopper(const Problem& p) {
  return !has_group_scales(p.a_format) && can_tile(p) && p.k > 0 && p.k % kMxBlock == 0;
}

/// Estimates the time of the busiest multiprocessor.
double cost_of(const Gpu& gpu, const Problem& p, const HopperTile& tile) {
  const double tiles =
      static_cast<double>(ceil_div(p.m, tile.rows)) * static_cast<double>(ceil_div(p.n, tile.cols));
  return std::ceil(tiles / static_cast<double>(gpu.multiprocessors)) *
         (tile.rows * tile.cols + 64 * (tile.rows + tile.cols));
}

/// Every kernel and tile that can run the problem.
std::vector<Plan> kernels_for(const Problem& p, bool with_hopper) {
  std::vector<Plan> plans{gemv_plan(kQuantGemvRows), gemv_plan(kTallQuantGemvRows)};
  if (can_tile(p)) plans.push_back(tiled_plan(p));
  if (!with_hopper || !suits_hopper(p)) return plans;
  for (const HopperTile& tile : kHopperQuantTiles) plans.push_back(hopper_plan(tile));
  return plans;
}

Plan ordered(Plan plan, TileOrder order, int64_t group) {
  if (plan.kernel == Kernel::stream) return plan;
  plan.order = order;
  plan.group = group;
  return plan;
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

Plan quant_model_plan(const Gpu& gpu, const Problem& problem, bool with_hopper) {
  if (with_hopper && suits_hopper(problem)) {
    const auto cost = [&](const HopperTile& tile) { return cost_of(gpu, problem, tile); };
    return hopper_plan(std::ranges::min(kHopperQuantTiles, {}, cost));
  }
  if (problem.m <= 2 * int64_t{kQuantGemvRows}) return gemv_plan(kQuantGemvRows);
  const Plan tiled = tiled_plan(problem);
  // The GEMV has eight times as many tiles, so it runs wherever these would leave the GPU part
  // idle.
  const int64_t down = smaller(ceil_div(problem.m, tiled.tile_m), gpu.multiprocessors);
  const bool fills = down * ceil_div(problem.n, tiled.tile_n) >= gpu.multiprocessors;
  if (problem.m > kTallQuantGemvRows && fills && can_tile(problem)) return tiled;
  return gemv_plan(kTallQuantGemvRows);
}

std::vector<Plan> quant_candidate_plans(const Gpu& gpu, const Problem& problem, bool with_hopper) {
  const Plan model = quant_model_plan(gpu, problem, with_hopper);
  std::vector<Plan> plans{model};
  const auto add = [&](const Plan& plan) {
    if (std::find(plans.begin(), plans.end(), plan) == plans.end()) plans.push_back(plan);
  };
  for (const Plan& plan : kernels_for(problem, with_hopper)) {
    add(plan);
    // Orders differ only on a grid of several tiles each way.
    if (problem.m <= plan.tile_m || problem.n <= plan.tile_n) continue;
    if (model.kernel == Kernel::hopper && plan != model) continue;
    add(ordered(plan, TileOrder::row, 8));
    for (const TileOrder order : {TileOrder::panel, TileOrder::diagonal}) {
      for (const int64_t group : {4, 8, 16}) add(ordered(plan, order, group));
    }
  }
  return plans;
}

Plan checked_quant_plan(const Gpu& gpu, const Problem& problem, const Plan& plan) {
  const std::vector<Plan> kernels = kernels_for(problem, can_run_hopper(gpu));
  for (const Plan& known : kernels) {
    if (plan.kernel == known.kernel && plan.tile_m == known.tile_m && plan.tile_n == known.tile_n)
      return ordered(known, plan.order, plan.group);
  }
  std::string expected;
  for (const Plan& known : kernels) expected += (expected.empty() ? "" : " or ") + shape_of(known);
  fail_value("plan is ", shape_of(plan), "; for quant_matmul with k = ", problem.k,
             " on CUDA, expected ", expected);
}

}  // namespace slantile::cuda
