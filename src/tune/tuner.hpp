// The tuner's front end, for every operator and every back end. It decides which plan a call runs
// with: the caller's own, a stored one, a newly measured one, or that of the back end's cost model.
//
// A back end describes one device by implementing `Backend`, and passes it to the functions below
// with a problem that `ops::checked_problem` would accept.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "slantile/plan.hpp"
#include "tune/plan_cache.hpp"

namespace slantile::tuning {

using OnTrial = std::function<void(const Trial&)>;

/// A Backend is made anew for each call of an operator, so making one must cost next to nothing.
class Backend {
 public:
  /// Two back ends with equal identities give equal answers. Unlike `hardware`, an identity is
  /// cheap to compare, and holds only within one process.
  struct Identity {
    const void* device;
    int64_t setting;

    bool operator==(const Identity&) const = default;
  };

  virtual ~Backend() = default;

  [[nodiscard]] virtual Identity identity() const = 0;

  /// The part of a cache key that names the device and its settings.
  [[nodiscard]] virtual std::string hardware() const = 0;

  /// The plan that the cost model chooses, without measuring.
  [[nodiscard]] virtual Plan model_plan(const Problem& problem) const = 0;

  /// The plans that are worth measuring. The first is the cost model's.
  [[nodiscard]] virtual std::vector<Plan> candidates(const Problem& problem) const = 0;

  /// Returns `plan` with its reported fields filled in, and throws if it cannot run the problem.
  /// The front end has checked `order` and `group`.
  [[nodiscard]] virtual Plan checked(const Problem& problem, const Plan& plan) const = 0;

  /// Fits a checked plan that was tuned for nearly as many rows to this problem. It returns none if
  /// the plan is not to be used.
  [[nodiscard]] virtual std::optional<Plan> adapted(const Problem& problem,
                                                    const Entry& entry) const = 0;

  /// The memory that `measure` would allocate for one set of operands.
  [[nodiscard]] virtual double operand_bytes(const Problem& problem) const = 0;

  /// Whether the device can be timed at this moment. A CUDA stream cannot during graph capture.
  [[nodiscard]] virtual bool can_measure() const { return true; }

  /// Returns the fastest candidate, timed by `fastest_plan` on operands of the back end's own.
  [[nodiscard]] virtual Plan measure(const Problem& problem, const OnTrial& on_trial) const = 0;
};

/// Throws unless a field of a plan is a multiple of `unit`, from `unit` to 2^20.
void check_plan_field(const char* name, int64_t value, int64_t unit = 1);

/// The stored plan if there is one, and otherwise the cost model's. It never measures.
Plan current_plan(const Backend& backend, const Problem& problem);

/// Measures the candidates, then stores and returns the fastest.
Plan tune(const Backend& backend, const Problem& problem, const OnTrial& on_trial);

/// The plan for a call of an operator: `requested` once it is checked, or else `current_plan`. With
/// SLANTILE_AUTOTUNE=1, a problem without a stored plan is tuned first. Each thread remembers the
/// answers, so a repeated call takes no lock and opens no file.
Plan plan_for_call(const Backend& backend, const Problem& problem,
                   const std::optional<Plan>& requested);

}  // namespace slantile::tuning
