#pragma once

#include <cstddef>
#include <cstdint>

#include "base/function_ref.hpp"

namespace slantile::cpu {

inline constexpr int64_t kMostThreads = 4096;

int64_t thread_count();
void set_thread_count(int64_t count);

/// Calls `task(worker, index)` for each index below `count`, in the default floating-point mode.
/// At most `workers` threads draw the indices in order. `task` must not throw.
void parallel_for(int64_t count, int64_t workers, FunctionRef<void(int64_t, int64_t)> task);

/// Working memory for the workers of one call. It is taken before they start, so that a failure
/// leaves nothing half written, and the calling thread keeps it for its next call. One thread has
/// one Scratch at a time.
class Scratch {
 public:
  Scratch(int64_t workers, int64_t bytes_each);

  /// Aligned to a cache line.
  [[nodiscard]] std::byte* of(int64_t worker) const { return memory_ + worker * stride_; }

 private:
  std::byte* memory_;
  int64_t stride_;
};

}  // namespace slantile::cpu
