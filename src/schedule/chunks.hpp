// How the tensor-parallel operators cut up their rows. It depends on shapes alone, so every rank
// works out every other rank's messages.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/math.hpp"

namespace slantile {

/// One product, over the rows of one or more pieces.
struct Step {
  Range rows;
  int64_t pieces_done = 0;  ///< in this step and those before it
};

/// Rows that belong to the ranks in consecutive blocks. Each block is cut into the same number of
/// pieces, a message each: equal ones, then a tail, then empty ones if the block is short.
class BlockChunks {
 public:
  BlockChunks(std::span<const int64_t> block_rows, int64_t chunks);

  [[nodiscard]] int64_t pieces_per_block() const { return pieces_; }
  [[nodiscard]] int64_t largest_block() const { return largest_; }

  /// Ranks count round the ring, so any number names one.
  [[nodiscard]] int ring(int64_t rank) const;
  [[nodiscard]] Range block(int64_t rank) const;
  [[nodiscard]] Range piece(int64_t rank, int64_t index) const;

  /// The pieces of the other ranks, from the next one on.
  [[nodiscard]] std::vector<Range> remote_pieces(int rank) const;

  /// Products that cover `pieces` in order. Short neighbours share one, since each product reads
  /// all the weights.
  [[nodiscard]] std::vector<Step> steps(std::span<const Range> pieces) const;

 private:
  std::vector<int64_t> starts_;
  int64_t largest_ = 0;
  int64_t chunk_rows_;
  int64_t pieces_;
};

/// Equal chunks of `rows`, then a tail of shrinking ones, since nothing hides the last transfer.
std::vector<Range> tapered_chunks(int64_t rows, int64_t chunks, int64_t ranks);

/// Part `index` of `parts`, as numpy.array_split cuts.
Range split(Range rows, int64_t index, int64_t parts);

}  // namespace slantile
