#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace slantile {

/// The order in which workers draw output tiles. It never changes a result.
enum class TileOrder : uint8_t {
  row,       ///< row-major
  panel,     ///< square panels, each finished before the next; odd bands run right to left
  diagonal,  ///< square blocks walked along diagonals, so that neighbours share no operand
};

std::string_view name_of(TileOrder order);
TileOrder parse_tile_order(std::string_view name);

/// When each tile of a rows x cols grid starts, row-major. At most 2^28 tiles.
std::vector<int64_t> tile_order(int64_t rows, int64_t cols, TileOrder order = TileOrder::diagonal,
                                int64_t group = 8);

}  // namespace slantile
#pragma GCC visibility pop
