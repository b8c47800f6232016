#pragma once

#include <cstdint>

#include "schedule/segment.hpp"

namespace slantile {

/// A schedule whose last round of tiles is drawn as halves, then quarters, then eighths, so that
/// large tiles do not leave workers idle at the end.
class Tail {
 public:
  /// With fewer rounds, packing the pieces costs more than the waiting that it saves.
  static constexpr int64_t kFewestRounds = 3;

  /// Tiles are cut at multiples of `row_unit` and `col_unit`.
  Tail(const Schedule& schedule, int64_t workers, int64_t row_unit, int64_t col_unit)
      : schedule_(schedule),
        cut_(workers > 1 && schedule.size() >= kFewestRounds * workers ? workers : 0),
        row_unit_(row_unit),
        col_unit_(col_unit) {}

  [[nodiscard]] int64_t size() const { return schedule_.size() + cut_ * kCuts; }

  /// Has no rows where a tile was too small to cut.
  [[nodiscard]] Tile at(int64_t turn) const {
    const int64_t whole = schedule_.size() - cut_;
    if (turn < whole) return schedule_.at(turn);
    const int64_t piece = (turn - whole) / cut_;
    Tile rest = schedule_.at(whole + (turn - whole) % cut_);
    for (int64_t done = 0; done < piece; ++done) take_half(rest);
    return piece < kCuts ? take_half(rest) : rest;
  }

 private:
  static constexpr int64_t kCuts = 3;
  static constexpr int64_t kShortestSide = 64;

  /// Removes the first half of the longer side from `tile`, or all of a small tile.
  Tile take_half(Tile& tile) const {
    Tile half = tile;
    if (tile.rows.size() > tile.cols.size() && tile.rows.size() >= 2 * kShortestSide) {
      half.rows.end = tile.rows.begin += round_up(tile.rows.size() / 2, row_unit_);
    } else if (tile.cols.size() >= 2 * std::max(kShortestSide, col_unit_)) {
      half.cols.end = tile.cols.begin += round_up(tile.cols.size() / 2, col_unit_);
    } else {
      tile.rows.begin = tile.rows.end;
    }
    return half;
  }

  Schedule schedule_;
  int64_t cut_;  ///< how many tiles are cut up
  int64_t row_unit_;
  int64_t col_unit_;
};

}  // namespace slantile
