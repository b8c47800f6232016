#include "cuda/gemm/planner.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"

namespace slantile::cuda {
namespace {

struct Choice {
  Kernel kernel;
  TileShape shape;
  bool for_f32;
  /// A multiprocessor's speed on this tile, relative to the other tiles. Those of the Hopper kernel
  /// and of the wide tile were measured on an H100; the others follow from traffic in shared
  /// memory.
  double speed;
  int multiprocessors = 1;  ///< that share a tile
};

constexpr Choice hopper_choice(size_t index, double speed) {
  const HopperTile& tile = kHopperTiles[index];
  return {Kernel::hopper,
          {tile.rows, tile.cols, 16, tile.cols, tile.stages, tile.resident_blocks()},
          false,
          speed,
          tile.blocks};
}

constexpr std::array kChoices{hopper_choice(0, 1.82),
                              hopper_choice(1, 1.78),
                              hopper_choice(2, 1.43),
                              hopper_choice(3, 0.85),
                              hopper_choice(4, 0.65),
                              Choice{Kernel::tiled, kWideTile, false, 1},
                              Choice{Kernel::tiled, kSquareTile, false, 0.93},
                              Choice{Kernel::tiled, kSmallTile, false, 0.55},
                              Choice{Kernel::tiled, kFloatTile, true, 1}};

bool can_run(const Gpu& gpu, DType dtype, const Choice& choice) {
  if (choice.for_f32 != (dtype == DType::f32)) return false;
  if (choice.kernel == Kernel::hopper) return can_run_hopper(gpu);
  return choice.shape.shared_bytes() <= gpu.shared_per_block;
}

bool suits(const Gpu& gpu, const Problem& p, bool with_hopper, const Choice& choice) {
  const bool is_plain =
      p.a_layout == Layout::row && (p.b_layout == Layout::row || p.b_layout == Layout::col);
  return can_run(gpu, p.dtype, choice) &&
         (choice.kernel != Kernel::hopper || (with_hopper && is_plain));
}

/// Estimates the work of the busiest multiprocessor. A tile's prologue and epilogue count as extra
/// depth, and as more where neither a second resident block nor the next tile hides them.
double cost_of(const Gpu& gpu, const Problem& p, const Choice& choice) {
  const TileShape& shape = choice.shape;
  const auto down = [&](double rows) { return std::ceil(rows / shape.rows); };
  const auto m = static_cast<double>(p.m);
  // The entries of a ragged batch have heights on both sides of the mean.
  const double strips = p.op == Operator::matmul ? down(m) : (down(m / 2) + down(1.5 * m)) / 2;
  const double tiles =
      strips * static_cast<double>(ceil_div(p.n, shape.cols)) * static_cast<double>(p.batch);
  const double rounds =
      std::ceil(tiles * choice.multiprocessors / static_cast<double>(gpu.multiprocessors));
  const int exposed = choice.kernel == Kernel::hopper ? 96 + 32 * choice.multiprocessors : 256;
  const double depth = static_cast<double>(p.k) + (shape.resident_blocks == 1 ? exposed : 64);
  return rounds * shape.rows * shape.cols / choice.multiprocessors * depth / choice.speed;
}

Plan plan_of(const Choice& choice, TileOrder order, int64_t group) {
  const TileShape& shape = choice.shape;
  const int loaders = choice.kernel == Kernel::hopper ? 128 * choice.multiprocessors : 0;
  return {.kernel = choice.kernel,
          .tile_m = shape.rows,
          .tile_n = shape.cols,
          .block_m = shape.warp_rows,
          .block_n = shape.warp_cols,
          .block_k = TileShape::kLineBytes / (choice.for_f32 ? 4 : 2),
          .order = order,
          .group = group,
          .threads = shape.threads() + loaders};
}

/// Orders the tiles in panels. A panel holds at least the tiles that run together, and more while
/// its operands fit in half of L2.
Plan modelled(const Gpu& gpu, const Problem& p, const Choice& choice) {
  const TileShape& shape = choice.shape;
  const int64_t together = gpu.multiprocessors * shape.resident_blocks / choice.multiprocessors;
  const int64_t cached =
      gpu.l2_bytes / 2 / (shape.rows + shape.cols) / size_of(p.dtype) / (p.k + 1);
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(together)));
  return plan_of(choice, TileOrder::panel, std::clamp<int64_t>(std::max(side, cached), 1, 32));
}

}  // namespace

Plan model_plan(const Gpu& gpu, const Problem& problem, bool with_hopper) {
  const Choice* best = nullptr;
  for (const Choice& choice : kChoices) {
    if (!suits(gpu, problem, with_hopper, choice)) continue;
    if (best == nullptr || cost_of(gpu, problem, choice) < cost_of(gpu, problem, *best))
      best = &choice;
  }
  if (best == nullptr) fail_value(gpu.name, " has too little shared memory for any tile");
  return modelled(gpu, problem, *best);
}

std::vector<Plan> candidate_plans(const Gpu& gpu, const Problem& problem, bool with_hopper) {
  std::vector<Plan> plans{model_plan(gpu, problem, with_hopper)};
  const auto add = [&](const Plan& plan) {
    if (std::find(plans.begin(), plans.end(), plan) == plans.end()) plans.push_back(plan);
  };
  for (const Choice& choice : kChoices) {
    if (!suits(gpu, problem, with_hopper, choice)) continue;
    add(modelled(gpu, problem, choice));
    if (problem.m <= choice.shape.rows || problem.n <= choice.shape.cols) continue;
    add(plan_of(choice, TileOrder::row, 8));
    for (const TileOrder order : {TileOrder::panel, TileOrder::diagonal}) {
      for (const int64_t group : {4, 8, 16}) add(plan_of(choice, order, group));
    }
  }
  return plans;
}

Plan checked_plan(const Gpu& gpu, DType dtype, const Plan& plan) {
  for (const Choice& choice : kChoices) {
    if (choice.kernel == plan.kernel && choice.shape.rows == plan.tile_m &&
        choice.shape.cols == plan.tile_n && can_run(gpu, dtype, choice)) {
      return plan_of(choice, plan.order, plan.group);
    }
  }
  std::string known;
  for (const Choice& choice : kChoices) {
    if (!can_run(gpu, dtype, choice)) continue;
    known += concat(known.empty() ? "" : ", ", name_of(choice.kernel), " ", choice.shape.rows, "x",
                    choice.shape.cols);
  }
  fail_value("plan is ", name_of(plan.kernel), " ", plan.tile_m, "x", plan.tile_n, "; for ",
             name_of(dtype), " on ", gpu.name, ", expected one of ", known);
}

}  // namespace slantile::cuda
