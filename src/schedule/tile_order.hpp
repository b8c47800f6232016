// Which tile of a grid is drawn at each turn. It is arithmetic on the index alone, with no table,
// so that any worker on any device can evaluate it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.hpp"
#include "slantile/tile_order.hpp"

namespace slantile {

/// std::lcm, whose built-ins device code cannot call.
template <class Index>
constexpr Index least_multiple(Index x, Index y) {
  Index divisor = x;
  for (Index rest = y; rest != 0;) {
    const Index next = divisor % rest;
    divisor = rest;
    rest = next;
  }
  return x / divisor * y;
}

template <class Index>
struct BasicTilePosition {
  Index row;
  Index col;
};

/// A GPU divides 32-bit numbers several times sooner, so the type of the numbers is a parameter.
template <class Index>
struct BasicTileGrid {
  Index rows;
  Index cols;
  TileOrder order;
  Index group;

  [[nodiscard]] constexpr BasicTilePosition<Index> at(Index turn) const {
    const bool too_small = order == TileOrder::diagonal && (rows < group || cols < group);
    const bool is_one_panel = rows == 1 || (order == TileOrder::panel && cols <= group);
    if (order == TileOrder::row || too_small || is_one_panel) return {turn / cols, turn % cols};

    const Index band_rows = std::min(group, rows);
    const Index block_cols = std::min(group, cols);
    const Index band = turn / (band_rows * cols);
    const Index in_band = turn % (band_rows * cols);
    const Index top = band * band_rows;
    const Index height = std::min(band_rows, rows - top);

    const bool leftwards = order == TileOrder::panel && band % 2 == 1;
    const Index from_left = leftwards ? height * cols - 1 - in_band : in_band;
    const Index left = from_left / (height * block_cols) * block_cols;
    const Index width = std::min(block_cols, cols - left);
    const Index i = in_band - height * (leftwards ? cols - left - width : left);

    if (order == TileOrder::panel) return {top + i / width, left + i % width};
    return {top + i % height, left + (i + i / least_multiple(height, width)) % width};
  }
};

using TilePosition = BasicTilePosition<int64_t>;
using TileGrid = BasicTileGrid<int64_t>;

}  // namespace slantile
