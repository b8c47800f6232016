#include "ops/cuda/planning.hpp"

#include <map>
#include <unordered_map>

#include "base/fail.hpp"
#include "cuda/gemm/driver.hpp"
#include "cuda/gemm/planner.hpp"
#include "ops/planning.hpp"
#include "ops/tuning_operands.hpp"
#include "tune/plan_cache.hpp"
#include "tune/successive_halving.hpp"

namespace slantile::cuda {
namespace {

std::string cache_key(const Gpu& gpu, const Problem& problem) {
  return ops::cache_key(concat(gpu.name, " sm_", gpu.capability, " multiprocessors=",
                               gpu.multiprocessors, " hopper=", trusts_hopper()),
                        problem);
}

std::optional<Plan> tuned_plan(const Gpu& gpu, const Problem& problem) {
  const std::optional<tuning::Entry> entry = tuning::find_plan(cache_key(gpu, problem));
  if (!entry || (entry->plan.kernel == Kernel::hopper && !trusts_hopper())) return {};
  try {
    Plan plan = checked_plan(gpu, problem.dtype, entry->plan);
    plan.tuned = true;
    return plan;
  } catch (const Error&) {
    return {};
  }
}

/// Operands of the tuner's own, on the device.
class Rehearsal {
 public:
  Rehearsal(Device& device, const Problem& p)
      : a_(stack(device, p.dtype, p.a_layout, p.m, p.k, p.batch)),
        b_(stack(device, p.b_dtype.value_or(p.dtype), p.b_layout, p.k, p.n, p.batch)),
        out_(stack(device, p.dtype, Layout::row, p.m, p.n, p.batch)),
        const_a_(a_.first(), {a_.axes()[0]}),
        const_b_(b_.first(), {b_.axes()[0]}) {}

  static bool fits(const Problem& p) {
    const auto area = [](int64_t rows, int64_t cols) {
      return static_cast<double>(rows + kBlockWidth) * static_cast<double>(cols + kBlockWidth);
    };
    return static_cast<double>(p.batch * size_of(p.dtype)) *
               (area(p.m, p.k) + area(p.k, p.n) + area(p.m, p.n)) <=
           0x1p33;
  }

  [[nodiscard]] Call call() const {
    return {const_a_, const_b_, out_, out_.size(), {.out_type = out_.first().dtype}};
  }

 private:
  static Batch stack(Device& device, DType dtype, Layout layout, int64_t rows, int64_t cols,
                     int64_t count) {
    auto [first, stride] = ops::laid_out(dtype, layout, rows, cols);
    first.data = device.allocate(stride * count);
    fill_with_noise(device, first.data, stride * count, dtype);
    return {first, {{count, stride}}};
  }

  Batch a_;
  Batch b_;
  Batch out_;
  ConstBatch const_a_;
  ConstBatch const_b_;
};

Plan tune_and_store(const Stream& stream, const Problem& problem,
                    const std::function<void(const Trial&)>& on_trial) {
  // Several launches for each wait, or short kernels would be timed by their latency.
  constexpr int kLaunches = 4;
  if (!Rehearsal::fits(problem)) {
    fail_value("tuning m=", problem.m, ", k=", problem.k, ", n=", problem.n,
               " needs more than 8 GiB of operands");
  }
  Plan best;
  Device::use(stream, [&](Device& device) {
    if (device.is_capturing()) fail_value("the stream is being captured; tuning must wait for it");
    const Rehearsal rehearsal(device, problem);
    const Call call = rehearsal.call();
    const auto run = [&](const Plan& plan) {
      for (int i = 0; i < kLaunches && call.count > 0; ++i) run_products(device, call, plan);
      device.wait();
    };
    const auto report = [&](Trial trial) {
      trial.seconds /= kLaunches;
      if (on_trial) on_trial(trial);
    };
    best = tuning::race(
        candidate_plans(device.gpu(), problem, trusts_hopper() && suits_hopper(call)), run, report);
    tuning::store_plan(cache_key(device.gpu(), problem), {best, problem.m});
  });
  best.tuned = true;
  return best;
}

/// Each thread remembers what the cache holds, so a repeated call opens no file.
std::optional<Plan> remembered_plan(Device& device, const Problem& p) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::pair<const Gpu*, bool>,
                        std::unordered_map<Problem, std::optional<Plan>, ops::HashProblem>>
      by_gpu;
  thread_local int64_t generation = 0;
  if (std::exchange(generation, tuning::cache_generation()) != tuning::cache_generation())
    by_gpu.clear();
  auto& plans = by_gpu[{&device.gpu(), trusts_hopper()}];
  if (const auto found = plans.find(p); found != plans.end()) return found->second;

  std::optional<Plan> plan = tuned_plan(device.gpu(), p);
  if (!plan && ops::autotuning() && Rehearsal::fits(p)) {
    if (device.is_capturing()) return plan;
    try {
      plan = tune_and_store(device.stream(), p, {});
    } catch (const Error& error) {
      // The call itself may still fit where its scratch operands did not.
      if (error.kind() != Error::Kind::memory) throw;
    }
  }
  if (plans.size() >= kMostRemembered) plans.clear();
  return plans[p] = plan;
}

}  // namespace

Plan plan_for(Device& device, const Problem& problem, bool suits_hopper,
              const std::optional<Plan>& requested) {
  if (requested) return checked_plan(device.gpu(), problem.dtype, *requested);
  const std::optional<Plan> tuned = remembered_plan(device, problem);
  if (tuned && (suits_hopper || tuned->kernel != Kernel::hopper)) return *tuned;
  return model_plan(device.gpu(), problem, suits_hopper && trusts_hopper());
}

Plan plan(const Stream& stream, const Problem& problem) {
  ops::check_problem(problem);
  Plan chosen;
  Device::use(stream, [&](Device& device) {
    chosen = tuned_plan(device.gpu(), problem)
                 .value_or(model_plan(device.gpu(), problem, trusts_hopper()));
  });
  return chosen;
}

std::vector<Plan> candidates(const Stream& stream, const Problem& problem) {
  ops::check_problem(problem);
  std::vector<Plan> plans;
  Device::use(stream, [&](Device& device) {
    plans = candidate_plans(device.gpu(), problem, trusts_hopper());
  });
  return plans;
}

Plan tune(const Stream& stream, const Problem& problem,
          const std::function<void(const Trial&)>& on_trial) {
  ops::check_problem(problem);
  return reporting_bad_alloc([&] { return tune_and_store(stream, problem, on_trial); });
}

}  // namespace slantile::cuda
