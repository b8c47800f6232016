#pragma once

#include <cstdint>
#include <span>

#include "base/math.hpp"
#include "slantile/view.hpp"

namespace slantile::cpu {

/// Lists the cache lines of `block`, as offsets from its first element, as far as `offsets` goes,
/// and returns how many. The list also fits every other block of that shape in the same matrix.
inline int64_t list_cache_lines(ConstMatrix block, std::span<int64_t> offsets) {
  const int64_t size = size_of(block.dtype);
  if (block.col_stride != size) block = block.transposed();
  if (block.col_stride != size || block.blocked == Blocked::rows) return 0;

  const bool blocked = block.blocked == Blocked::cols;
  const int64_t pieces = blocked ? ceil_div(block.cols, kBlockWidth) : block.rows;
  const int64_t stride = blocked ? block.block_stride : block.row_stride;
  const int64_t bytes = blocked ? block.rows * kBlockWidth * size : block.cols * size;
  size_t count = 0;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    for (int64_t at = 0; at < bytes && count < offsets.size(); at += kCacheLine) {
      // Last bytes: an unaligned piece shares its first line with the block before.
      offsets[count++] = piece * stride + smaller(at + kCacheLine, bytes) - 1;
    }
  }
  return static_cast<int64_t>(count);
}

}  // namespace slantile::cpu
