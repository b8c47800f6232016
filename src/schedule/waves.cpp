#include "schedule/waves.hpp"

#include <algorithm>

namespace slantile {
namespace {

constexpr int64_t kRunsPerWave = int64_t{1} << 15;

double work_of(const Segment& segment) {
  return static_cast<double>(segment.rows * segment.cols) * static_cast<double>(segment.depth + 1);
}

}  // namespace

Waves::Waves(int64_t most_runs, Run run) : run_(run) {
  const auto capacity = static_cast<size_t>(std::clamp<int64_t>(most_runs, 1, kRunsPerWave));
  runs_.reserve(capacity);
  segments_.reserve(capacity);
}

void Waves::add(int64_t entry, Range rows, int64_t b_entry, int64_t cols, int64_t depth) {
  if (rows.empty() || cols == 0) return;
  // Segments point into `runs_`, so it must never grow.
  if (runs_.size() == runs_.capacity()) flush();

  const bool continues = !segments_.empty() && segments_.back().b_entry == b_entry &&
                         segments_.back().cols == cols && segments_.back().depth == depth;
  if (!continues) segments_.push_back({.b_entry = b_entry, .cols = cols, .depth = depth});
  Segment& segment = segments_.back();
  runs_.push_back({entry, rows.begin, segment.rows, rows.size()});
  segment.rows += rows.size();
  segment.runs = std::span(runs_).last(segment.runs.size() + 1);
}

void Waves::flush() {
  if (segments_.empty()) return;
  // The largest segments go first, so that small ones fill the gaps at the end. Segments of equal
  // size stay in the order of memory.
  std::sort(segments_.begin(), segments_.end(), [](const Segment& x, const Segment& y) {
    return work_of(x) != work_of(y) ? work_of(x) > work_of(y) : x.runs.data() < y.runs.data();
  });
  run_(segments_);
  segments_.clear();
  runs_.clear();
}

}  // namespace slantile
