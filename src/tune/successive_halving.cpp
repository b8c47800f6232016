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

/// Returns how many plans run in each round, so as to stay within `affordable` trials if possible.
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

struct Candidate {
  Plan plan;
  std::vector<double> seconds;
  std::vector<double> ratios;  ///< of its time to the baseline's in the same round
};

}  // namespace

Plan fastest_plan(const std::vector<Plan>& plans, FunctionRef<void(const Plan&)> run,
                  const std::function<void(const Trial&)>& on_trial) {
  const double start = now();
  const double warm_up = std::max(seconds_per_run(plans.front(), run), kShortestTrialSeconds);
  const std::vector<int64_t> rounds =
      rounds_within(std::ssize(plans), kBudgetSeconds / warm_up - 1);

  std::vector<Candidate> candidates;
  candidates.reserve(plans.size());
  for (const Plan& plan : plans) candidates.push_back({plan, {}, {}});
  Trial trial;
  for (const int64_t size : rounds) trial.total += size;

  for (const int64_t size : rounds) {
    candidates.resize(static_cast<size_t>(size));
    for (Candidate& candidate : candidates) {
      candidate.seconds.push_back(seconds_per_run(candidate.plan, run));
      candidate.ratios.push_back(candidate.seconds.back() / candidates.front().seconds.back());
      trial = {candidate.plan, median(candidate.seconds), trial.done + 1, trial.total};
      if (on_trial) on_trial(trial);
    }
    std::sort(candidates.begin() + 1, candidates.end(), [](const Candidate& x, const Candidate& y) {
      return median(x.ratios) < median(y.ratios);
    });
    if (now() - start > kBudgetSeconds) break;
  }
  const bool beaten = candidates.size() > 1 && median(candidates[1].ratios) < kClearWin;
  return candidates[beaten ? 1 : 0].plan;
}

}  // namespace slantile::tuning
