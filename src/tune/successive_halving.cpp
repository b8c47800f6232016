#include "tune/successive_halving.hpp"

#include <algorithm>
#include <chrono>

namespace slantile::tuning {
namespace {

constexpr double kBudgetSeconds = 7.5;
constexpr double kShortestTrialSeconds = 0.002;
constexpr double kClearWin = 0.99;
constexpr int64_t kFinalists = 3;
constexpr int64_t kFewestFinalRounds = 3;
constexpr int64_t kMostFinalRounds = 9;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[(values.size() - 1) / 2];
}

double seconds_per_run(const Plan& plan, FunctionRef<void(const Plan&)> run) {
  const double start = now();
  for (int runs = 1;; ++runs) {
    run(plan);
    if (const double taken = now() - start; taken >= kShortestTrialSeconds) return taken / runs;
  }
}

/// How many plans run in each round, for at most `affordable` trials if that can be done.
std::vector<int64_t> rounds_within(int64_t plans, double affordable) {
  for (;; --plans) {
    std::vector<int64_t> rounds;
    int64_t trials = 0;
    for (int64_t left = plans; left > kFinalists; left = (left + 1) / 2) {
      rounds.push_back(left);
      trials += left;
    }
    const int64_t finalists = std::min(plans, kFinalists);
    const auto finals = static_cast<int64_t>(affordable - static_cast<double>(trials)) / finalists;
    if (finals < kFewestFinalRounds && plans > kFinalists) continue;
    const int64_t count = std::clamp<int64_t>(finals, 1, kMostFinalRounds);
    rounds.insert(rounds.end(), static_cast<size_t>(count), finalists);
    return rounds;
  }
}

struct Runner {
  Plan plan;
  std::vector<double> seconds;
  std::vector<double> against_first;  ///< its time over the first plan's, in the same round
};

}  // namespace

Plan race(const std::vector<Plan>& plans, FunctionRef<void(const Plan&)> run,
          const std::function<void(const Trial&)>& on_trial) {
  const double start = now();
  const double warm_up = std::max(seconds_per_run(plans.front(), run), kShortestTrialSeconds);
  const std::vector<int64_t> rounds =
      rounds_within(std::ssize(plans), kBudgetSeconds / warm_up - 1);

  std::vector<Runner> runners;
  runners.reserve(plans.size());
  for (const Plan& plan : plans) runners.push_back({plan, {}, {}});
  Trial trial;
  for (const int64_t size : rounds) trial.total += size;

  for (const int64_t size : rounds) {
    runners.resize(static_cast<size_t>(size));
    for (Runner& runner : runners) {
      runner.seconds.push_back(seconds_per_run(runner.plan, run));
      runner.against_first.push_back(runner.seconds.back() / runners.front().seconds.back());
      trial = {runner.plan, median(runner.seconds), trial.done + 1, trial.total};
      if (on_trial) on_trial(trial);
    }
    std::sort(runners.begin() + 1, runners.end(), [](const Runner& x, const Runner& y) {
      return median(x.against_first) < median(y.against_first);
    });
    if (now() - start > kBudgetSeconds) break;
  }
  const bool beaten = runners.size() > 1 && median(runners[1].against_first) < kClearWin;
  return runners[beaten ? 1 : 0].plan;
}

}  // namespace slantile::tuning
