#include "schedule/tile_order.hpp"

#include "ops/checks/views.hpp"

namespace slantile {

std::vector<int64_t> tile_order(int64_t rows, int64_t cols, TileOrder order, int64_t group) {
  constexpr int64_t kMostTiles = int64_t{1} << 28;
  ops::check_size("rows", rows);
  ops::check_size("cols", cols);
  if (group < 1) fail_value("group is ", group, "; expected 1 or more");
  if (order > TileOrder::diagonal) fail_value("order is not a TileOrder");
  if (rows > 0 && cols > kMostTiles / rows) {
    fail_value("the grid is ", rows, " x ", cols, "; expected at most 2^28 tiles");
  }
  const TileGrid grid{rows, cols, order, group};
  auto turns =
      reporting_bad_alloc([&] { return std::vector<int64_t>(static_cast<size_t>(rows * cols)); });
  for (int64_t turn = 0; turn < rows * cols; ++turn) {
    const TilePosition at = grid.at(turn);
    turns[static_cast<size_t>(at.row * cols + at.col)] = turn;
  }
  return turns;
}

}  // namespace slantile
