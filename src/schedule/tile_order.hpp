// Which tile of a grid is drawn at each turn. It is arithmetic on the index alone, with no table,
// so that any worker on any device can evaluate it.
#pragma once

#include <cstdint>

#include "base/math.hpp"
#include "slantile/tile_order.hpp"

namespace slantile {

/// std::lcm, whose built-ins device code cannot call.
constexpr int64_t least_multiple(int64_t x, int64_t y) {
  int64_t divisor = x;
  for (int64_t rest = y; rest != 0;) {
    const int64_t next = divisor % rest;
    divisor = rest;
    rest = next;
  }
  return x / divisor * y;
}

struct TilePosition {
  int64_t row;
  int64_t col;
};

struct TileGrid {
  int64_t rows;
  int64_t cols;
  TileOrder order;
  int64_t group;

  [[nodiscard]] constexpr TilePosition at(int64_t turn) const {
    const bool too_small = order == TileOrder::diagonal && (rows < group || cols < group);
    if (order == TileOrder::row || too_small) return {turn / cols, turn % cols};

    const int64_t band_rows = smaller(group, rows);
    const int64_t block_cols = smaller(group, cols);
    const int64_t band = turn / (band_rows * cols);
    const int64_t in_band = turn % (band_rows * cols);
    const int64_t top = band * band_rows;
    const int64_t height = smaller(band_rows, rows - top);

    const bool leftwards = order == TileOrder::panel && band % 2 == 1;
    const int64_t from_left = leftwards ? height * cols - 1 - in_band : in_band;
    const int64_t left = from_left / (height * block_cols) * block_cols;
    const int64_t width = smaller(block_cols, cols - left);
    const int64_t i = in_band - height * (leftwards ? cols - left - width : left);

    if (order == TileOrder::panel) return {top + i / width, left + i % width};
    return {top + i % height, left + (i + i / least_multiple(height, width)) % width};
  }
};

}  // namespace slantile
