#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/function_ref.hpp"
#include "schedule/segment.hpp"

namespace slantile {

/// Collects valid rows into segments and hands them over a wave at a time, so that the schedule's
/// memory stays bounded however large the batch.
class Waves {
 public:
  using Run = FunctionRef<void(std::span<Segment>)>;

  /// `most_runs` is an upper bound on the calls to `add`. All memory is taken here.
  Waves(int64_t most_runs, Run run);

  /// Adds `rows` of `entry`, to meet the leading `depth` x `cols` of b[b_entry].
  void add(int64_t entry, Range rows, int64_t b_entry, int64_t cols, int64_t depth);

  /// Hands over what has been added since the last wave.
  void flush();

 private:
  Run run_;
  std::vector<RowRun> runs_;
  std::vector<Segment> segments_;
};

}  // namespace slantile
