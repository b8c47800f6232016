// The schedule on the device. Tiles are numbered as on the CPU, entry after entry over valid rows
// only. Either block i takes number i, or persistent blocks draw numbers from a counter. A block's
// first warp finds each tile by walking the lengths, 32 entries at a time and never backwards, so
// no table has to be built.
#pragma once

#include <algorithm>

#include "cuda/gemm/epilogue.hpp"

namespace slantile::cuda {

struct Tile {
  Operand a;
  Operand b;
  Target target;  ///< with no rows when the block's work is done
  int64_t depth;
};

SLANTILE_DEVICE Entry entry_at(const GemmBatch& batch, int64_t index) {
  if (batch.list != nullptr) return load_global<Entry>(batch.list + index);
  Entry entry = batch.first;
  entry.a.data += batch.a_strides.offset(batch.origin + index);
  entry.b.data += batch.b_strides.offset(batch.origin + index);
  entry.out.data += batch.out_strides.offset(batch.origin + index);
  return entry;
}

/// The rows that the first `groups` groups take. A whole warp calls it.
SLANTILE_DEVICE int64_t rows_of_groups(const GemmBatch& batch, int64_t groups) {
  const int64_t most = batch.first.rows;
  int64_t rows = 0;
  SLANTILE_ROLLED
  for (int64_t group = lane_index(); group < groups; group += kWarpLanes) {
    rows = smaller(rows + length_at(batch.lengths, group, most), most);
  }
  return smaller(across_lanes(rows, [](int64_t x, int64_t y) { return x + y; }), most);
}

/// How far a walk over the entries has come. `Index` holds the number of any tile, and 32 times
/// that of any row.
template <class Index>
struct TileCursor {
  Index passed;  ///< the tiles before `entry`
  Index entry;
  Index row;  ///< where that entry's group starts
};

/// A tile's corner in its entry's output, and how much of the tile is valid.
template <class Index>
struct TilePlace {
  Index row;
  Index col;
  int rows;
  int cols;
};

/// Finds the tile with this number, and leaves the cursor at its entry. Past the last tile, the
/// result has no rows. A whole warp calls it, with numbers that rise.
template <int kRows, int kCols, class Index>
SLANTILE_DEVICE TilePlace<Index> find_tile(const GemmBatch& p, Index number,
                                           TileCursor<Index>& cursor) {
  const auto all_rows = static_cast<Index>(p.first.rows);
  Index rows = all_rows;
  auto cols = static_cast<Index>(p.first.cols);
  const auto down = [&] { return (rows + kRows - 1) / kRows; };
  const auto across = [&] { return (cols + kCols - 1) / kCols; };
  if (p.is_uniform()) {
    cursor.entry = number / (down() * across());
    cursor.passed = cursor.entry * down() * across();
  }
  SLANTILE_ROLLED
  for (; !p.is_uniform() && cursor.entry < p.count; cursor.entry += kWarpLanes) {
    const Index index = cursor.entry + lane_index();
    rows = cols = 0;
    if (index < p.count) {
      const Entry entry = p.list != nullptr ? load_global<Entry>(p.list + index) : p.first;
      rows =
          static_cast<Index>(length_at(p.lengths, (p.grouped ? p.origin : 0) + index, entry.rows));
      cols = static_cast<Index>(length_at(p.n_lengths, index, entry.cols));
    }
    Index row = 0;
    if (p.grouped) {
      const Index end = cursor.row + running_sum(rows);
      row = std::min(end - rows, all_rows);
      rows = std::min(end, all_rows) - row;
    }
    const Index tiles = down() * across();
    const Index end = cursor.passed + running_sum(tiles);
    const int owner = count_bits(ballot(end <= number));
    if (owner < kWarpLanes) {
      cursor = {shuffle(end - tiles, owner), cursor.entry + owner, shuffle(row, owner)};
      rows = shuffle(rows, owner);
      cols = shuffle(cols, owner);
      break;
    }
    cursor.passed = shuffle(end, kWarpLanes - 1);
    if (p.grouped) cursor.row = shuffle(row + rows, kWarpLanes - 1);
  }
  if (cursor.entry >= p.count) return {};
  const auto at = BasicTileGrid<Index>{down(), across(), p.order, static_cast<Index>(p.group)}.at(
      number - cursor.passed);
  return {cursor.row + at.row * kRows, at.col * kCols, within(rows - at.row * kRows, kRows),
          within(cols - at.col * kCols, kCols)};
}

/// Iterates over a block's tiles. It keeps its state and the current tile in shared memory at
/// kRoom, since the accumulators need the registers.
template <int kRows, int kCols, Shared kRoom>
class TileWalk {
 public:
  SLANTILE_DEVICE explicit TileWalk(const GemmBatch& batch) : batch_(batch) {
    if (warp_index() != 0) return;
    const int64_t rows = batch.grouped ? rows_of_groups(batch, batch.origin) : 0;
    if (lane_index() == 0) store_shared(kCursor, Cursor{0, 0, rows});
  }

  /// Moves to the next tile, if there is one. Its barriers also free the last tile's shared memory.
  [[nodiscard]] SLANTILE_DEVICE bool next() const {
    sync_block();
    if (warp_index() == 0) draw();
    sync_block();
    return tile().target.rows > 0;
  }

  [[nodiscard]] SLANTILE_DEVICE static Tile tile() { return load_shared<Tile>(kRoom); }

 private:
  using Cursor = TileCursor<int64_t>;
  static constexpr Shared kCursor = kRoom + sizeof(Tile);
  static_assert(sizeof(Tile) + sizeof(Cursor) <= TileShape::kScheduleBytes);

  SLANTILE_DEVICE void draw() const {
    const GemmBatch& p = batch_;
    auto cursor = load_shared<Cursor>(kCursor);
    sync_warp();
    int64_t number = block_index();
    if (p.counter != nullptr) number = shuffle(lane_index() == 0 ? draw_ticket(p.counter) : 0, 0);
    const auto place = find_tile<kRows, kCols>(p, number, cursor);
    if (lane_index() != 0) return;
    store_shared(kRoom, place.rows > 0 ? tile_of(cursor.entry, place) : Tile{});
    store_shared(kCursor, cursor);
  }

  [[nodiscard]] SLANTILE_DEVICE Tile tile_of(int64_t index, const TilePlace<int64_t>& place) const {
    const GemmBatch& p = batch_;
    const Entry entry = entry_at(p, index);
    Target target{entry.out, place.row, place.col, nullptr, place.rows, place.cols};
    if (p.valid.rows != nullptr) {
      const auto first = load_global<int32_t>(p.valid.firsts + index);
      if (first < 0) target.row_list = p.valid.rows + (index * p.valid.pitch + target.row);
      target.row = first < 0 ? 0 : first + target.row;
    }
    return {entry.a, entry.b, target, length_at(p.k_lengths, index, entry.depth)};
  }

  const GemmBatch& batch_;
};

}  // namespace slantile::cuda
