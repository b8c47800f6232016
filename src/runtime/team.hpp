#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/function_ref.hpp"

namespace slantile::cpu {

/// Worker threads for a caller that runs hundreds of short parallel loops in a row.
///
/// An OpenMP region waits for all its threads, even for one that has not been given a core. Here
/// the caller offers each worker its part, and takes back any part that has not been started by the
/// time its own is done. Workers spin for a millisecond before they sleep, each on a cache line of
/// its own. A team serves one calling thread.
class Team {
 public:
  using Work = FunctionRef<void(int64_t worker)>;

  Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  /// Makes room for `threads`, the caller included. If the system refuses a thread, the caller does
  /// that worker's part.
  void reserve(int64_t threads);

  /// Calls `work(worker)` once for each worker below `workers`, which are at most those reserved.
  void run(int64_t workers, Work work);

  /// Addresses at which work is soon to start reading, side by side. They need not be valid.
  using Streams = std::array<const void*, 2>;

  /// Until its next work, `worker` prefetches up to `bytes` of each stream. So memory is not idle
  /// while the caller works alone.
  void suggest(int64_t worker, const Streams& streams, int32_t bytes);

 private:
  class Worker;

  void forget_parents_threads();

  std::vector<std::unique_ptr<Worker>> workers_;
  pid_t process_;
};

}  // namespace slantile::cpu
