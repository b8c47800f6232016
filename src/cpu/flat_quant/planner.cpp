// Chooses how `flat_quant` goes through its tokens, from their shape and the machine's caches.
#include <algorithm>

#include "base/math.hpp"
#include "cpu/flat_quant/flat_quant.hpp"
#include "runtime/cpu_info.hpp"

namespace slantile::cpu {
namespace {

/// In multiply-adds: several times what waking a thread costs.
constexpr double kLeastWorkPerThread = 100000;
/// What packing and encoding a value cost, and starting a token, in the same unit.
constexpr int64_t kValueCost = 32;
constexpr int64_t kTokenCost = 2000;

/// The rows that a pass should have for its register tiles to be full.
constexpr int64_t kRowsPerPass = 48;

}  // namespace

FlatPlan plan_flat(const FlatProblem& problem, const Context& context) {
  const int64_t m = problem.m;
  const int64_t n = problem.n;
  const int64_t tokens = std::max<int64_t>(problem.tokens, 1);
  const int64_t each = m * n * (m + (problem.has_p2 ? n : 0) + kValueCost) + kTokenCost;
  const double worth =
      static_cast<double>(tokens) * static_cast<double>(each) / kLeastWorkPerThread;
  const auto threads =
      static_cast<int64_t>(std::clamp(worth, 1.0, static_cast<double>(context.threads)));

  const BlockGemm f32(context.isa, DType::f32);
  FlatPlan plan{.strip_cols = n};
  const int64_t whole_bytes = flat_scratch_bytes(problem, plan, f32);
  const int64_t parts = std::min(threads / tokens, ceil_div(n, kBlockWidth));
  if (problem.strategy) {
    plan.strategy = *problem.strategy;
  } else if (m == 1) {
    plan.strategy = FlatStrategy::scalar;
  } else if (parts > 1 || whole_bytes > cpu_info().l2_bytes / 2) {
    plan.strategy = FlatStrategy::split;
  } else if (problem.has_p2 && 2 * m <= kRowsPerPass && whole_bytes <= cpu_info().l1_bytes) {
    plan.strategy = FlatStrategy::batched;
  }

  if (plan.strategy == FlatStrategy::split) {
    // Each thread of a token takes as many strips, and a strip is at most one register tile wide.
    plan.threads_per_token = std::max<int64_t>(parts, 1);
    const int64_t share = round_up(ceil_div(n, plan.threads_per_token), kBlockWidth);
    plan.strip_cols = std::min({share, f32.kernels().strided_nr, n});
    plan.threads_per_token = std::min(plan.threads_per_token, ceil_div(n, plan.strip_cols));
  } else if (plan.strategy != FlatStrategy::resident) {
    plan.tokens_per_pass =
        std::min(std::max<int64_t>(kRowsPerPass / m, 2), ceil_div(tokens, threads));
  }
  plan.threads = std::min(threads, ceil_div(tokens, plan.tokens_per_pass) * plan.threads_per_token);
  // The problem has no type, so this is the most that any needs.
  plan.scratch_bytes =
      std::max(flat_scratch_bytes(problem, plan, f32),
               flat_scratch_bytes(problem, plan, BlockGemm(context.isa, DType::bf16)));
  return plan;
}

}  // namespace slantile::cpu
