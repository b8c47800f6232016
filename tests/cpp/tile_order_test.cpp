#include <algorithm>
#include <numeric>
#include <vector>

#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

using Grid = std::vector<int64_t>;

// Walks the grid tile by tile, as the manual describes each order.
Grid walk(int64_t rows, int64_t cols, TileOrder order, int64_t group) {
  Grid starts(rows * cols, -1);
  if (order == TileOrder::row || (order == TileOrder::diagonal && std::min(rows, cols) < group)) {
    std::iota(starts.begin(), starts.end(), 0);
    return starts;
  }
  const int64_t blocks = (cols + group - 1) / group;
  int64_t time = 0;
  for (int64_t top = 0; top < rows; top += group) {
    const bool backwards = order == TileOrder::panel && top / group % 2 == 1;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t left = (backwards ? blocks - 1 - block : block) * group;
      const int64_t h = std::min(group, rows - top);
      const int64_t w = std::min(group, cols - left);
      for (int64_t i = 0; i < h * w; ++i) {
        const int64_t row = order == TileOrder::panel ? i / w : i % h;
        const int64_t col = order == TileOrder::panel ? i % w : (i + i / std::lcm(h, w)) % w;
        starts[(top + row) * cols + left + col] = time++;
      }
    }
  }
  return starts;
}

TEST(TileOrder, KnownGrids) {
  EXPECT_EQ(tile_order(4, 4, TileOrder::diagonal, 4),
            (Grid{0, 4, 8, 12, 13, 1, 5, 9, 10, 14, 2, 6, 7, 11, 15, 3}));
  EXPECT_EQ(tile_order(3, 3, TileOrder::panel, 2), (Grid{0, 1, 4, 2, 3, 5, 7, 8, 6}));
  EXPECT_EQ(tile_order(2, 3, TileOrder::diagonal, 3), (Grid{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(tile_order(2, 2, TileOrder::panel, INT64_MAX), (Grid{0, 1, 2, 3}));
}

TEST(TileOrder, EveryOrderIsTheDescribedPermutation) {
  for_seeds(2000, [](Random& random) {
    const int64_t rows = random.between(0, 25);
    const int64_t cols = random.between(0, 25);
    const int64_t group = random.between(1, 10);
    const TileOrder order = random.pick({TileOrder::row, TileOrder::panel, TileOrder::diagonal});
    Grid starts = tile_order(rows, cols, order, group);
    ASSERT_EQ(starts, walk(rows, cols, order, group))
        << rows << " x " << cols << ' ' << name_of(order) << ' ' << group;
    std::sort(starts.begin(), starts.end());
    ASSERT_EQ(starts, walk(rows, cols, TileOrder::row, 1));
  });
}

TEST(TileOrder, RefusesBadGrids) {
  EXPECT_TRUE(refuses(Error::Kind::value, {"rows", "-1"}, [] { tile_order(-1, 4); }));
  EXPECT_TRUE(
      refuses(Error::Kind::value, {"group", "0"}, [] { tile_order(4, 4, TileOrder::panel, 0); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {}, [] { tile_order(1 << 14, (1 << 14) + 1); }));
  EXPECT_TRUE(
      refuses(Error::Kind::value, {}, [] { tile_order(int64_t{1} << 32, int64_t{1} << 32); }));
  EXPECT_TRUE(
      refuses(Error::Kind::value, {"spiral", "diagonal"}, [] { parse_tile_order("spiral"); }));
}

}  // namespace
}  // namespace slantile::rig
