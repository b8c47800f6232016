#pragma once

#include <cstdint>

#include "base/function_ref.hpp"
#include "runtime/arena.hpp"

namespace slantile::cpu {

struct Isa;
class Team;

/// What a CPU operator runs with. Everything below src/ops takes a context and reads no global
/// setting. Code that is already on a worker can run an operator on a context of its own, with one
/// thread and its own arena.
struct Context {
  const Isa& isa;
  int64_t threads;
  Arena& arena;
  Team* team = nullptr;  ///< has room for `threads`; without one, the workers are OpenMP's

  /// Calls `task(worker, index)` for each index below `count`, in the default floating-point mode.
  /// At most `workers` threads draw the indices in order; a single worker is the calling thread.
  /// `task` must not throw.
  void parallel_for(int64_t count, int64_t workers, FunctionRef<void(int64_t, int64_t)> task) const;
};

}  // namespace slantile::cpu
