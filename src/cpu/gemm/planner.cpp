#include "cpu/gemm/planner.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "cpu/gemm/block.hpp"
#include "cpu/gemm/direct/kernels.hpp"
#include "cpu/gemm/direct/method.hpp"
#include "runtime/cpu_info.hpp"
#include "schedule/tail.hpp"

namespace slantile::cpu {
namespace {

// Costs, in the time of one vector FMA.
constexpr double kPackCost = 1.2;       // for each element packed
constexpr double kRowStartCost = 60.0;  // for each row of a row-major `b` that a tile enters
constexpr double kGemvRowStartCost = 500.0;
constexpr double kTileCost = 2000.0;
constexpr double kLeastWorkPerThread = 40000.0;
// Cores are never equally fast. The slowest lags by a share of its work if tiles are few, and by a
// share of one tile if there are enough for the last to be cut up.
constexpr double kLag = 0.05;
constexpr double kTailLag = 0.08;

Layout transposed(Layout layout) {
  switch (layout) {
    case Layout::row:
      return Layout::col;
    case Layout::col:
      return Layout::row;
    case Layout::nz:
      return Layout::nz_transposed;
    case Layout::nz_transposed:
      return Layout::nz;
    default:
      return layout;
  }
}

/// The product as the driver sees it, with no empty side.
Problem oriented(Problem problem) {
  if (runs_transposed(problem)) {
    std::swap(problem.m, problem.n);
    problem.b_layout = transposed(problem.a_layout);
  }
  for (int64_t* size : {&problem.m, &problem.k, &problem.n, &problem.batch}) {
    *size = std::max<int64_t>(*size, 1);
  }
  return problem;
}

/// The size of `parts` equal pieces of `total`, in whole `unit`s.
int64_t share(int64_t total, int64_t parts, int64_t unit) {
  return round_up(ceil_div(total, std::max<int64_t>(parts, 1)), unit);
}

class Planner {
 public:
  Planner(const Problem& problem, const KernelShape& shape, int64_t threads)
      : problem_(oriented(problem)), shape_(shape), most_threads_(threads) {}

  [[nodiscard]] Plan model() const {
    Plan plan;
    plan.threads = static_cast<int64_t>(
        std::clamp(total_cost() / kLeastWorkPerThread, 1.0, static_cast<double>(most_threads_)));
    if (is_ragged(problem_)) {
      choose_ragged_tiles(plan);
    } else {
      choose_dense_tiles(plan);
    }
    return completed(plan);
  }

  [[nodiscard]] std::vector<Plan> candidates() const {
    const Plan base = model();
    std::vector<Plan> plans{base};
    const auto add = [&](Plan plan) {
      plan.scratch_bytes = GemmWorkspace(plan, shape_).bytes();
      const bool is_new = std::find(plans.begin(), plans.end(), plan) == plans.end();
      if (is_new && plan.scratch_bytes <= kScratchLimit) plans.push_back(plan);
    };
    const auto add_changed = [&](auto Plan::*field, auto value) {
      Plan plan = base;
      plan.*field = value;
      add(plan);
    };

    const int64_t down = ceil_div(tallest(), base.tile_m);
    const int64_t across = ceil_div(problem_.n, base.tile_n);
    add(with_grid(base, down, across * 2));
    add(with_grid(base, down, across / 2));
    add(with_grid(base, down * 2, across));
    add(with_grid(base, down / 2, across * 2));
    add(with_grid(base, down, across * 4));
    for (const int64_t block_n : {base.block_n * 2, base.block_n / 2, base.block_n * 4}) {
      add_changed(&Plan::block_n, std::min(round_up(block_n, shape_.nr), base.tile_n));
    }
    add_changed(&Plan::block_k, std::min(base.block_k * 2, full_depth()));
    add_changed(&Plan::block_k, share(base.block_k, 2, shape_.kc));
    add_changed(&Plan::block_m, std::min(share(base.block_m, 2, shape_.mr), base.tile_m));
    add_changed(&Plan::block_m, std::min(base.block_m * 2, base.tile_m));
    add_changed(&Plan::kernel, Kernel::tiled);
    add_changed(&Plan::threads, most_threads_);
    // On a large problem fewer threads win only while the machine is busy with something else.
    if (total_cost() < 8 * kLeastWorkPerThread * static_cast<double>(base.threads)) {
      add_changed(&Plan::threads, ceil_div(base.threads, 2));
    }

    // Tile orders differ only on a grid of at least one whole group.
    Plan fine = with_grid(base, std::max<int64_t>(down, 8), std::max<int64_t>(across, 8));
    for (const int64_t group : {8, 4, 6, 5, 7}) {
      fine.group = group;
      for (const TileOrder order : {TileOrder::diagonal, TileOrder::panel, TileOrder::row}) {
        fine.order = order;
        if (order != TileOrder::row || group == 8) add(fine);
      }
    }
    return plans;
  }

  [[nodiscard]] Plan rescale(Plan plan, const Problem& tuned_for) const {
    const Problem before = oriented(tuned_for);
    if (!is_ragged(problem_) && before.m != problem_.m) {
      const int64_t blocks = ceil_div(plan.tile_m, plan.block_m);
      plan.tile_m = rows_for(ceil_div(before.m, plan.tile_m));
      plan.block_m = std::min(share(plan.tile_m, blocks, shape_.mr), plan.tile_m);
    }
    if (before.n != problem_.n) plan.tile_n = cols_for(ceil_div(before.n, plan.tile_n));
    return plan;
  }

 private:
  [[nodiscard]] int64_t full_depth() const { return round_up(problem_.k, shape_.kc); }

  /// The most rows that a tile may need.
  [[nodiscard]] int64_t tallest() const {
    constexpr int64_t kEnough = 1024;
    if (!is_ragged(problem_)) return problem_.m;
    return std::min(std::min(problem_.m, kEnough) * std::min(problem_.batch, kEnough), kEnough);
  }

  [[nodiscard]] int64_t rows_for(int64_t tiles_down) const {
    return std::min(share(tallest(), tiles_down, shape_.mr), tallest());
  }
  [[nodiscard]] int64_t cols_for(int64_t tiles_across) const {
    return share(problem_.n, tiles_across, std::max(shape_.nr, kGemvCols));
  }

  /// The most accumulators in a tile. They are revisited at every pass over K, and should stay in
  /// cache.
  static int64_t most_accumulators() {
    return std::clamp(cpu_info().l3_share_bytes + cpu_info().l2_bytes, kMiB, 8 * kMiB) / 4;
  }

  /// The rows of `b`, as the driver sees them.
  [[nodiscard]] double depth() const {
    return static_cast<double>(ceil_div(problem_.k, 1 << shape_.k_shift));
  }

  [[nodiscard]] double tile_cost(int64_t rows, int64_t cols) const {
    const auto height = static_cast<double>(rows);
    const auto width = static_cast<double>(cols);
    const double lanes = static_cast<double>(shape_.nr) / 2 * shape_.speedup;
    const double row_start = rows <= shape_.gemv_rows ? kGemvRowStartCost : kRowStartCost;
    const double each_k = height * width / lanes + kPackCost * (height + width) +
                          (problem_.b_layout == Layout::row ? row_start : 0.0);
    return kTileCost + each_k * depth();
  }

  /// How long `tiles` equal tiles take.
  [[nodiscard]] double time_for(double tiles, double threads, int64_t rows, int64_t cols) const {
    const double each = tile_cost(rows, cols);
    if (threads == 1) return tiles * each;
    if (tiles < Tail::kFewestRounds * threads)
      return std::ceil(tiles / threads) * (1 + kLag) * each;
    // The pieces of a last tile pack its shorter side about twice more. With a short K or a
    // row-major `b`, the accumulators of larger tiles would cost more than that.
    const bool counts = problem_.k >= 2048 && problem_.b_layout != Layout::row;
    const double repacking = 2 * kPackCost * static_cast<double>(std::min(rows, cols)) * depth();
    return (tiles / threads + kTailLag) * each + (counts ? repacking : 0);
  }

  [[nodiscard]] double total_cost() const {
    return tile_cost(problem_.m, problem_.n) * static_cast<double>(problem_.batch);
  }

  /// Chooses the grid that should end soonest. Large tiles pack less, and small ones balance
  /// better.
  void choose_dense_tiles(Plan& plan) const {
    constexpr int64_t kLongestSide = 8192;
    const auto threads = static_cast<double>(plan.threads);
    double soonest = std::numeric_limits<double>::infinity();
    const int64_t fewest_down = ceil_div(problem_.m, kLongestSide);
    for (int64_t down = fewest_down; down <= fewest_down * 8 + plan.threads; down += 1 + down / 6) {
      const int64_t rows = rows_for(down);
      const double strips =
          static_cast<double>(ceil_div(problem_.m, rows)) * static_cast<double>(problem_.batch);
      const int64_t fewest_across =
          ceil_div(problem_.n, std::min(most_accumulators() / rows, kLongestSide));
      const double fewest_rounds = std::ceil(strips * static_cast<double>(fewest_across) / threads);
      for (const double extra : {0, 1, 2, 3, 5, 7, 15}) {
        const auto across = static_cast<int64_t>((fewest_rounds + extra) * threads / strips);
        const int64_t cols = cols_for(std::max(across, fewest_across));
        const double tiles = strips * static_cast<double>(ceil_div(problem_.n, cols));
        const double time = time_for(tiles, threads, rows, cols);
        if (time < soonest) {
          soonest = time;
          plan.tile_m = rows;
          plan.tile_n = cols;
        }
      }
      if (rows <= shape_.mr) break;
    }
  }

  /// The entries' heights are unknown, so no tile may hold more than a small part of one thread's
  /// work.
  void choose_ragged_tiles(Plan& plan) const {
    constexpr double kTilesPerThread = 4;
    // Reading `b` takes as long as multiplying it by this many rows.
    constexpr int64_t kRowsOfRead = 8;
    const auto work = [](int64_t rows, int64_t cols) {
      return (static_cast<double>(rows) + kRowsOfRead) * static_cast<double>(cols);
    };
    const double most = work(problem_.m, problem_.n) * static_cast<double>(problem_.batch) /
                        (kTilesPerThread * static_cast<double>(plan.threads));
    for (int64_t down = 1, across = 1;;) {
      plan.tile_m = rows_for(down);
      plan.tile_n = cols_for(across);
      const bool fits = work(plan.tile_m, plan.tile_n) <= most &&
                        plan.tile_n <= most_accumulators() / plan.tile_m;
      if (fits || std::max(plan.tile_m, plan.tile_n) <= 2 * kGemvCols) break;
      // Most entries are far shorter than the tallest, and lose nothing by a lower tile.
      const bool lower =
          plan.tile_m > std::max(std::min(4 * problem_.m, plan.tile_n), 2 * kGemvCols);
      (lower || plan.tile_n <= 2 * kGemvCols ? down : across) *= 2;
    }
  }

  [[nodiscard]] Plan with_grid(Plan plan, int64_t down, int64_t across) const {
    plan.tile_m = rows_for(down);
    plan.tile_n = cols_for(across);
    return completed(plan);
  }

  /// Derives the rest of a plan from its tiles.
  [[nodiscard]] Plan completed(Plan plan) const {
    const bool few_rows = plan.tile_m <= shape_.gemv_rows;
    plan.kernel = few_rows || is_ragged(problem_) ? Kernel::stream : Kernel::tiled;

    // Packed `a` takes a third of L2: as many rows as fit, then as much depth, unless
    // that would walk across the rows of `b`.
    const int64_t room =
        std::clamp<int64_t>(cpu_info().l2_bytes / 3 / shape_.a_row_bytes, 48, 1024);
    const int64_t blocks = ceil_div(plan.tile_m, room + room / 8);
    plan.block_m = std::min(share(plan.tile_m, blocks, shape_.mr), plan.tile_m);
    const bool by_rows = problem_.b_layout == Layout::row;
    const int64_t deepest = (by_rows ? 1 : std::max<int64_t>(room / plan.block_m, 1)) * shape_.kc;
    plan.block_k = share(problem_.k, ceil_div(problem_.k, deepest), shape_.kc);

    // One panel at a time stays in L1, but rows of `b` and of `out` need whole cache lines.
    // Integer panels are half as large, and their epilogue is a larger share of the work.
    const int64_t wide = shape_.k_shift > 0 ? 2 * shape_.nr : 32;
    const int64_t block_n =
        by_rows ? (problem_.m <= 24 ? 128 : 64) : (plan.tile_m > 32 ? wide : shape_.nr);
    plan.block_n = std::min(block_n, plan.tile_n);

    // Tiles that run at the same time share their operands through L3. A square group shares most.
    const int64_t edge_bytes = (plan.tile_m + plan.tile_n) * (plan.block_k >> shape_.k_shift) * 4;
    const auto side = std::bit_floor(static_cast<uint64_t>(std::sqrt(plan.threads)));
    plan.order = TileOrder::panel;
    plan.group = std::clamp<int64_t>(cpu_info().l3_bytes / edge_bytes, 2,
                                     std::max<int64_t>(static_cast<int64_t>(side), 4));
    plan.scratch_bytes = GemmWorkspace(plan, shape_).bytes();
    return plan;
  }

  Problem problem_;
  KernelShape shape_;
  int64_t most_threads_;
};

}  // namespace

KernelShape kernel_shape(const Isa& isa, const Problem& problem) {
  return is_quantized(problem.op) ? isa.quant->shape
                                  : BlockGemm(isa, problem.dtype).kernels().shape;
}

bool is_ragged(const Problem& problem) {
  return problem.op != Operator::matmul && problem.batch > 1;
}

bool runs_transposed(const Problem& problem) {
  return problem.op == Operator::matmul && problem.n <= 8 && problem.m > kGemvCols;
}

bool can_run_direct(const Isa& isa, const Problem& problem) {
  const auto is_plain = [](Layout of) { return of != Layout::nz && of != Layout::nz_transposed; };
  // AMX takes more than a pair of values in a step, and sums those in an order of its own.
  return problem.op == Operator::matmul && is_plain(problem.a_layout) &&
         is_plain(problem.b_layout) &&
         std::min({problem.batch, problem.m, problem.k, problem.n}) > 0 &&
         BlockGemm(isa, problem.dtype).kernels().k_step <= 2;
}

bool prefers_direct(const Isa& isa, const Problem& problem) {
  if (!can_run_direct(isa, problem)) return false;
  // The tiles are made to fetch a large `b` from memory, and are slow on a last, partial panel.
  const Problem p = oriented(problem);
  const double weights = static_cast<double>(p.k) * static_cast<double>(p.n);
  const double products = weights * static_cast<double>(p.m);
  const bool has_edge = p.n % kGemvCols != 0;
  const bool few_rows = std::min(p.m, p.n) <= kTransposingRows;
  if (p.b_dtype.value_or(p.dtype) != DType::f32) {
    // The direct kernels convert most 16-bit values in a pass of their own.
    return p.k < 16 || (few_rows ? weights < 0x1p14 || (has_edge && p.n < 256) : products < 0x1p18);
  }
  if (p.k < 32 || (weights < (few_rows ? 0x1p16 : 0x1p18) && products < 0x1p25)) return true;
  const bool one_row_by_columns = p.m == 1 && p.b_layout != Layout::row && weights < 0x1p23;
  return has_edge && (p.n < (few_rows ? 512 : 128) || one_row_by_columns);
}

Plan as_direct(Plan plan, const Isa& isa, const Problem& p, int64_t threads) {
  constexpr double kCyclesPerValue = 0.16;  // from L2
  constexpr double kLeastCyclesPerThread = 8000;
  const auto storage = [](Layout layout, int64_t rows, int64_t cols, DType dtype) {
    return Storage{layout == Layout::row || cols == 1, layout == Layout::col || rows == 1,
                   dtype == DType::f32};
  };
  const DirectShape shape{p.batch,
                          p.batch,
                          p.m,
                          p.k,
                          p.n,
                          storage(p.a_layout, p.m, p.k, p.dtype),
                          storage(p.b_layout, p.k, p.n, p.b_dtype.value_or(p.dtype)),
                          storage(Layout::row, p.m, p.n, p.dtype)};
  const auto m = static_cast<double>(p.m);
  const auto n = static_cast<double>(p.n);
  const double moving = ((m + n) * static_cast<double>(p.k) + m * n) * kCyclesPerValue;
  const double cycles = std::max(fastest_method(shape, isa.kernels->direct->lanes).cycles, moving) *
                        static_cast<double>(p.batch);
  plan.kernel = Kernel::direct;
  plan.threads = static_cast<int64_t>(
      std::clamp(cycles / kLeastCyclesPerThread, 1.0, static_cast<double>(threads)));
  plan.scratch_bytes = kDirectScratch;
  return plan;
}

Plan model_plan(const Problem& problem, const KernelShape& shape, int64_t threads) {
  return Planner(problem, shape, threads).model();
}

std::vector<Plan> candidate_plans(const Problem& problem, const KernelShape& shape,
                                  int64_t threads) {
  return Planner(problem, shape, threads).candidates();
}

Plan rescaled(Plan plan, int64_t tuned_m, const Problem& problem, const KernelShape& shape) {
  Problem tuned_for = problem;
  tuned_for.m = tuned_m;
  return Planner(problem, shape, plan.threads).rescale(plan, tuned_for);
}

}  // namespace slantile::cpu
