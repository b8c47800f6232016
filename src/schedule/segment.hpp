// One schedule serves dense, masked and grouped products. A call is a list of segments, each a
// plain product over valid rows only; their tiles are numbered consecutively, and workers draw
// those numbers. A dense product is a list of one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/math.hpp"
#include "schedule/tile_order.hpp"
#include "slantile/plan.hpp"

namespace slantile {

/// Consecutive valid rows of one batch entry of `a` and `out`.
struct RowRun {
  int64_t entry;
  int64_t row;    ///< where they start in that entry
  int64_t first;  ///< where they start in the segment
  int64_t count;
};

/// Rows that meet the same `b`. They may come from several entries.
struct Segment {
  int64_t b_entry = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  std::span<const RowRun> runs;
  int64_t first_tile = 0;

  /// The leading rows of `wanted` that lie in one run.
  [[nodiscard]] RowRun first_run(Range wanted) const {
    const RowRun& run = *std::partition_point(runs.begin(), runs.end(), [&](const RowRun& each) {
      return each.first + each.count <= wanted.begin;
    });
    return {run.entry, run.row + wanted.begin - run.first, wanted.begin,
            std::min(run.first + run.count, wanted.end) - wanted.begin};
  }

  /// Calls `visit(entry, rows of that entry, offset within wanted)` for each run in `wanted`.
  template <class Visit>
  void for_each_run(Range wanted, const Visit& visit) const {
    for (int64_t at = wanted.begin; at < wanted.end;) {
      const RowRun run = first_run({at, wanted.end});
      visit(run.entry, Range{run.row, run.row + run.count}, at - wanted.begin);
      at += run.count;
    }
  }
};

struct Tile {
  const Segment* segment;
  Range rows;
  Range cols;
};

class Schedule {
 public:
  /// Numbers the tiles of `segments`, none of which is empty.
  Schedule(std::span<Segment> segments, const Plan& plan) : segments_(segments), plan_(plan) {
    for (Segment& segment : segments) {
      segment.first_tile = size_;
      const TileGrid grid = grid_of(segment);
      size_ += grid.rows * grid.cols;
    }
  }

  [[nodiscard]] int64_t size() const { return size_; }

  [[nodiscard]] Tile at(int64_t turn) const {
    const auto started = [&](const Segment& segment) { return segment.first_tile <= turn; };
    const Segment& segment = std::partition_point(segments_.begin(), segments_.end(), started)[-1];
    const TilePosition at = grid_of(segment).at(turn - segment.first_tile);
    return {&segment, Range{0, segment.rows}.piece(at.row * plan_.tile_m, plan_.tile_m),
            Range{0, segment.cols}.piece(at.col * plan_.tile_n, plan_.tile_n)};
  }

 private:
  [[nodiscard]] TileGrid grid_of(const Segment& segment) const {
    return {ceil_div(segment.rows, plan_.tile_m), ceil_div(segment.cols, plan_.tile_n), plan_.order,
            plan_.group};
  }

  std::span<const Segment> segments_;
  Plan plan_;
  int64_t size_ = 0;
};

}  // namespace slantile
