#include "tune/tuner.hpp"

#include <bit>
#include <unordered_map>

#include "base/environment.hpp"
#include "base/fail.hpp"
#include "base/per_thread.hpp"

namespace slantile::tuning {
namespace {

constexpr int64_t kLargestPlanField = int64_t{1} << 20;
constexpr double kGiB = 0x1p30;
constexpr double kMostOperandBytes = 8 * kGiB;
constexpr size_t kMostRemembered = 4096;

/// Row counts and batch sizes that round up to the same power of two share a stored plan.
uint64_t bucket_of(int64_t size) { return std::bit_ceil(static_cast<uint64_t>(size)); }

std::string cache_key(const Backend& backend, const Problem& p) {
  const bool quantized = is_quantized(p.op);
  const std::string_view a = quantized ? name_of(p.a_format) : name_of(p.dtype);
  const std::string_view b = quantized ? name_of(p.b_format) : name_of(p.b_dtype.value_or(p.dtype));
  return concat("slantile ", SLANTILE_VERSION, " | ", backend.hardware(), " | ", name_of(p.op),
                " a=", a, ",", name_of(p.a_layout), " b=", b, ",", name_of(p.b_layout),
                " batch<=", bucket_of(p.batch), " m<=", bucket_of(p.m), " k=", p.k, " n=", p.n);
}

Plan checked(const Backend& backend, const Problem& problem, const Plan& plan) {
  if (plan.order > TileOrder::diagonal) fail_value("plan.order is not a TileOrder");
  check_plan_field("group", plan.group);
  return backend.checked(problem, plan);
}

/// A cache file may hold anything, so an entry that fails a check counts as missing.
std::optional<Plan> stored_plan(const Backend& backend, const Problem& problem) {
  const std::optional<Entry> entry = find_plan(cache_key(backend, problem));
  if (!entry || entry->m < 0 || bucket_of(entry->m) != bucket_of(problem.m)) return {};
  try {
    const std::optional<Plan> adapted =
        backend.adapted(problem, {checked(backend, problem, entry->plan), entry->m});
    if (!adapted) return {};
    Plan plan = checked(backend, problem, *adapted);
    plan.tuned = true;
    return plan;
  } catch (const Error&) {
    return {};
  }
}

/// The plan for a problem that this thread has not met. It returns none if the problem is to be
/// tuned, but cannot be yet.
std::optional<Plan> first_plan(const Backend& backend, const Problem& problem) {
  const bool autotunes = is_switched_on("SLANTILE_AUTOTUNE");
  if (const std::optional<Plan> stored = stored_plan(backend, problem)) return stored;
  // A call with no rows times nothing, and its winner would be stored for calls with one row.
  if (autotunes && problem.m > 0 && backend.operand_bytes(problem) <= kMostOperandBytes) {
    if (!backend.can_measure()) return {};
    try {
      return tune(backend, problem, {});
    } catch (const Error& error) {
      // The call itself may still fit in memory, although the tuner's operands did not.
      if (error.kind() != Error::Kind::memory) throw;
    }
  }
  return backend.model_plan(problem);
}

struct MemoKey {
  Backend::Identity backend;
  Problem problem;

  bool operator==(const MemoKey&) const = default;
};

struct HashMemoKey {
  size_t operator()(const MemoKey& key) const {
    const Problem& p = key.problem;
    size_t hash = 0;
    for (const int64_t size : {p.m, p.k, p.n, p.batch}) {
      hash = hash * 1000003 + static_cast<size_t>(size);
    }
    return hash;
  }
};

/// The plans that one thread has looked up since a plan was last stored.
struct Memo {
  int64_t generation = 0;
  std::unordered_map<MemoKey, Plan, HashMemoKey> plans;
};

}  // namespace

void check_plan_field(const char* name, int64_t value, int64_t unit) {
  if (value < 1 || value > kLargestPlanField) {
    fail_value("plan.", name, " is ", value, "; expected ", unit, " to ", kLargestPlanField);
  }
  if (value % unit != 0)
    fail_value("plan.", name, " is ", value, "; expected a multiple of ", unit);
}

Plan current_plan(const Backend& backend, const Problem& problem) {
  const std::optional<Plan> stored = stored_plan(backend, problem);
  return stored ? *stored : backend.model_plan(problem);
}

Plan tune(const Backend& backend, const Problem& problem, const OnTrial& on_trial) {
  if (const double bytes = backend.operand_bytes(problem); bytes > kMostOperandBytes) {
    fail_value("tuning m=", problem.m, ", k=", problem.k, ", n=", problem.n, " needs ",
               bytes / kGiB, " GiB of operands; the limit is ", kMostOperandBytes / kGiB, " GiB");
  }
  Plan best = backend.measure(problem, on_trial);
  store_plan(cache_key(backend, problem), {best, problem.m});
  best.tuned = true;
  return best;
}

Plan plan_for_call(const Backend& backend, const Problem& problem,
                   const std::optional<Plan>& requested) {
  if (requested) return checked(backend, problem, *requested);

  auto& [generation, plans] = per_thread<Memo>();
  if (const int64_t now = cache_generation();
      generation != now || plans.size() >= kMostRemembered) {
    generation = now;
    plans.clear();
  }
  const MemoKey key{backend.identity(), problem};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  const std::optional<Plan> plan = first_plan(backend, problem);
  return plan ? plans.emplace(key, *plan).first->second : backend.model_plan(problem);
}

}  // namespace slantile::tuning
