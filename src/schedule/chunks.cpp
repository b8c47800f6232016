#include "schedule/chunks.hpp"

#include <algorithm>
#include <numeric>

namespace slantile {

BlockChunks::BlockChunks(std::span<const int64_t> block_rows, int64_t chunks) : starts_{0} {
  for (const int64_t rows : block_rows) {
    starts_.push_back(starts_.back() + rows);
    largest_ = std::max(largest_, rows);
  }
  chunk_rows_ = std::max<int64_t>(ceil_div(starts_.back(), chunks), 1);
  pieces_ = std::max<int64_t>(ceil_div(largest_, chunk_rows_), 1);
}

int BlockChunks::ring(int64_t rank) const {
  const int64_t ranks = std::ssize(starts_) - 1;
  return static_cast<int>((rank % ranks + ranks) % ranks);
}

Range BlockChunks::block(int64_t rank) const {
  const auto index = static_cast<size_t>(ring(rank));
  return {starts_[index], starts_[index + 1]};
}

Range BlockChunks::piece(int64_t rank, int64_t index) const {
  const Range rows = block(rank);
  const int64_t each = ceil_div(largest_, pieces_);
  return rows.piece(smaller(rows.begin + index * each, rows.end), each);
}

std::vector<Range> BlockChunks::remote_pieces(int rank) const {
  std::vector<Range> pieces;
  for (int64_t distance = 1; distance < std::ssize(starts_) - 1; ++distance) {
    for (int64_t index = 0; index < pieces_; ++index) {
      pieces.push_back(piece(rank + distance, index));
    }
  }
  return pieces;
}

std::vector<Step> BlockChunks::steps(std::span<const Range> pieces) const {
  const int64_t all_rows = starts_.back();
  if (chunk_rows_ >= all_rows) return {{{0, all_rows}, std::ssize(pieces)}};
  std::vector<Step> steps(1);
  for (const Range& next : pieces) {
    const Step last = steps.back();
    if (last.rows.empty()) {
      steps.back().rows = next;
    } else if (next.begin == last.rows.end && next.end - last.rows.begin <= chunk_rows_) {
      steps.back().rows.end = next.end;
    } else if (!next.empty()) {
      steps.push_back({next, last.pieces_done});
    }
    ++steps.back().pieces_done;
  }
  return steps;
}

std::vector<Range> tapered_chunks(int64_t rows, int64_t chunks, int64_t ranks) {
  // With fewer chunks, the tail's extra products would cost more than a fast link can win back.
  constexpr int64_t kFewestToTaper = 6;
  const bool tapers = chunks >= kFewestToTaper;
  // An equal share for each rank, and if possible whole register tiles, which have up to 12 rows.
  const int64_t both = std::lcm(ranks, 12);
  const int64_t even = both <= 24 ? both : ranks;
  const int64_t unit = tapers && rows / chunks >= std::max<int64_t>(even, 96) ? even : 1;
  const int64_t full = round_up(ceil_div(rows, chunks), unit);
  const int64_t least = tapers ? ceil_div(full / unit + 1, 4) * unit : full;
  std::vector<Range> ranges;
  for (int64_t row = 0; row < rows; row = ranges.back().end) {
    const int64_t left = rows - row;
    const int64_t size = std::clamp(left * 3 / 8 / unit * unit, least, full);
    ranges.push_back(
        {row, 2 * left < 3 * least && left <= full ? rows : smaller(row + size, rows)});
  }
  return ranges;
}

Range split(Range rows, int64_t index, int64_t parts) {
  const auto start = [&](int64_t part) {
    return rows.begin + part * (rows.size() / parts) + smaller(part, rows.size() % parts);
  };
  return {start(index), start(index + 1)};
}

}  // namespace slantile
