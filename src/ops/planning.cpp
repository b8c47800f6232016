#include "ops/planning.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "base/environment.hpp"
#include "base/per_thread.hpp"
#include "cpu/gemm/planner.hpp"
#include "ops/checks/views.hpp"
#include "ops/tuning_operands.hpp"
#include "runtime/cpu_info.hpp"
#include "tune/plan_cache.hpp"
#include "tune/successive_halving.hpp"

namespace slantile::ops {
namespace {

constexpr int64_t kLargestPlanField = int64_t{1} << 20;

/// Everything that a plan depends on.
struct Setting {
  Problem problem;
  const cpu::Isa* isa;
  int64_t threads;

  bool operator==(const Setting&) const = default;

  [[nodiscard]] cpu::KernelShape shape() const { return cpu::kernel_shape(*isa, problem); }
};

struct HashSetting {
  size_t operator()(const Setting& setting) const { return HashProblem{}(setting.problem); }
};

Setting checked_setting(const Problem& problem) {
  check_problem(problem);
  const cpu::Context context = cpu::default_context();
  return {problem, &context.isa, context.threads};
}

Plan checked_plan(Plan plan, const Setting& setting) {
  const auto check = [](const char* field, int64_t value, int64_t unit) {
    if (value < 1 || value > kLargestPlanField) {
      fail_value("plan.", field, " is ", value, "; expected ", unit, " to ", kLargestPlanField);
    }
    if (value % unit != 0) {
      fail_value("plan.", field, " is ", value, "; expected a multiple of ", unit);
    }
  };
  check("tile_m", plan.tile_m, 1);
  check("tile_n", plan.tile_n, kBlockWidth);
  check("block_m", plan.block_m, 1);
  check("block_n", plan.block_n, kBlockWidth);
  check("block_k", plan.block_k, cpu::kSumBlock);
  check("group", plan.group, 1);
  check("threads", plan.threads, 1);
  if (plan.order > TileOrder::diagonal) fail_value("plan.order is not a TileOrder");
  if (plan.kernel > Kernel::stream) fail_value("plan.kernel is not a Kernel of the CPU");
  plan.threads = std::min(plan.threads, setting.threads);
  plan.scratch_bytes = cpu::GemmWorkspace(plan, setting.shape()).bytes();
  if (plan.scratch_bytes > cpu::kScratchLimit) {
    fail_value("plan needs ", plan.scratch_bytes, " bytes of scratch for each thread; expected at ",
               "most ", cpu::kScratchLimit, ", so use smaller tiles or blocks");
  }
  return plan;
}

uint64_t bucket_of(int64_t size) { return std::bit_ceil(static_cast<uint64_t>(size)); }

std::string cache_key(const Setting& setting) {
  const cpu::Machine& machine = cpu::machine();
  return ops::cache_key(
      concat(machine.name, " ", setting.isa->name, " caches=", machine.l1_bytes, ",",
             machine.l2_bytes, ",", machine.l3_bytes, " threads=", setting.threads),
      setting.problem);
}

std::optional<Plan> tuned_plan(const Setting& setting) {
  const std::optional<tuning::Entry> entry = tuning::find_plan(cache_key(setting));
  if (!entry || entry->m < 0 || bucket_of(entry->m) != bucket_of(setting.problem.m)) return {};
  try {
    const Plan stored = checked_plan(entry->plan, setting);
    Plan plan =
        checked_plan(cpu::rescaled(stored, entry->m, setting.problem, setting.shape()), setting);
    plan.tuned = true;
    return plan;
  } catch (const Error&) {
    return {};
  }
}

Plan modelled_plan(const Setting& setting) {
  return cpu::model_plan(setting.problem, setting.shape(), setting.threads);
}

std::vector<Plan> candidates_for(const Setting& setting) {
  return cpu::candidate_plans(setting.problem, setting.shape(), setting.threads);
}

Plan tune_and_store(const Setting& setting, const std::function<void(const Trial&)>& on_trial) {
  Rehearsal rehearsal(setting.problem);
  const auto run = [&](const Plan& plan) { rehearsal.run(plan); };
  Plan best = tuning::race(candidates_for(setting), run, on_trial);
  tuning::store_plan(cache_key(setting), {best, setting.problem.m});
  best.tuned = true;
  return best;
}

Plan first_plan(const Setting& setting) {
  const bool tunes = autotuning();
  if (const std::optional<Plan> tuned = tuned_plan(setting)) return *tuned;
  try {
    if (tunes && Rehearsal::fits(setting.problem)) return tune_and_store(setting, {});
  } catch (const Error& error) {
    // The call itself may still fit where its scratch operands did not.
    if (error.kind() != Error::Kind::memory) throw;
  }
  return modelled_plan(setting);
}

}  // namespace

void check_problem(const Problem& problem) {
  check_size("m", problem.m);
  check_size("k", problem.k);
  check_size("n", problem.n);
  check_size("batch", problem.batch);
  check_operand_type("dtype", problem.dtype);
  check_operand_type("b_dtype", problem.b_dtype.value_or(problem.dtype));
  check_type_pair(problem.dtype, problem.b_dtype.value_or(problem.dtype));
}

std::string cache_key(std::string_view hardware, const Problem& p) {
  return concat("slantile ", SLANTILE_VERSION, " | ", hardware, " | ", name_of(p.op),
                " a=", name_of(p.dtype), ",", name_of(p.a_layout),
                " b=", name_of(p.b_dtype.value_or(p.dtype)), ",", name_of(p.b_layout),
                " batch<=", bucket_of(p.batch), " m<=", bucket_of(p.m), " k=", p.k, " n=", p.n);
}

bool autotuning() { return is_switched_on("SLANTILE_AUTOTUNE"); }

Layout layout_of(const ConstMatrix& matrix) {
  if (matrix.blocked == Blocked::cols) return Layout::nz;
  if (matrix.blocked == Blocked::rows) return Layout::nz_transposed;
  if (matrix.col_stride == size_of(matrix.dtype)) return Layout::row;
  return matrix.row_stride == size_of(matrix.dtype) ? Layout::col : Layout::strided;
}

Problem problem_like(Operator op, const ConstMatrix& a, const ConstMatrix& b) {
  return {.dtype = a.dtype,
          .b_dtype = b.dtype,
          .a_layout = layout_of(a),
          .b_layout = layout_of(b),
          .op = op};
}

Plan plan_for(const Problem& problem, const cpu::Context& context,
              const std::optional<Plan>& requested) {
  const Setting setting{problem, &context.isa, context.threads};
  if (requested) return checked_plan(*requested, setting);

  // Each thread remembers its plans, so a repeated call takes no lock and opens no file.
  constexpr size_t kMostRemembered = 4096;
  auto& remembered = per_thread<std::unordered_map<Setting, Plan, HashSetting>>();
  thread_local int64_t generation = 0;
  if (generation != tuning::cache_generation() || remembered.size() >= kMostRemembered) {
    generation = tuning::cache_generation();
    remembered.clear();
  }
  if (const auto found = remembered.find(setting); found != remembered.end()) return found->second;
  return remembered.emplace(setting, first_plan(setting)).first->second;
}

}  // namespace slantile::ops

namespace slantile {

Plan plan(const Problem& problem) {
  const ops::Setting setting = ops::checked_setting(problem);
  return ops::tuned_plan(setting).value_or(ops::modelled_plan(setting));
}

std::vector<Plan> candidates(const Problem& problem) {
  return ops::candidates_for(ops::checked_setting(problem));
}

Plan tune(const Problem& problem, const std::function<void(const Trial&)>& on_trial) {
  return reporting_bad_alloc(
      [&] { return ops::tune_and_store(ops::checked_setting(problem), on_trial); });
}

}  // namespace slantile
