#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "slantile/dist.hpp"

namespace slantile::dist {

/// Keeps the time since a call began, and records its trace if the caller wants one. Any thread may
/// record.
class Timeline {
 public:
  explicit Timeline(std::vector<Event>* trace) : trace_(trace) {}

  [[nodiscard]] bool is_traced() const { return trace_ != nullptr; }

  [[nodiscard]] double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin_).count();
  }

  /// Records an activity that lasted from `begin` until now.
  void record(Activity activity, double begin) {
    if (!is_traced()) return;
    const std::lock_guard lock(mutex_);
    trace_->push_back({activity, begin, now()});
  }

  template <class Work>
  void run(Activity activity, const Work& work) {
    const double begin = is_traced() ? now() : 0;
    work();
    record(activity, begin);
  }

 private:
  std::vector<Event>* trace_;
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
};

}  // namespace slantile::dist
