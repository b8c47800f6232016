// The order in which a gemv reads a bf16 `b` with contiguous rows, plain or blocked.
#pragma once

#include "cpu/gemm/bf16/pack.hpp"

namespace slantile::cpu {

/// A few rows of one panel of columns.
struct Patch {
  const std::byte* data;
  int64_t row_stride;
  int64_t vector_stride;
  int64_t ahead;  ///< from here to the patch that is worth fetching now
  int64_t top;    ///< in pairs, as `depth` is
  int64_t depth;
  int64_t col;
  int64_t col_in_strip;
};

template <class V>
SLANTILE_LOCAL typename V::Vec load_pairs(const Patch& patch, int64_t pair, int64_t v) {
  const std::byte* even = patch.data + (2 * pair * patch.row_stride + v * patch.vector_stride);
  // Each of the two vectors prefetches for one row of the pair, which covers both in any layout.
  prefetch_to_l2(reinterpret_cast<uintptr_t>(even) +
                 static_cast<uintptr_t>(v * patch.row_stride + patch.ahead));
  return V::pair(even, even + patch.row_stride);
}

/// Visits every patch of `sweep` pairs, those of one column in order of K. A blocked matrix is
/// sequential down its columns. A plain one is sequential along its rows, so each sweep crosses a
/// wide strip.
template <class Visit>
SLANTILE_LOCAL void for_each_patch(const ConstMatrix b, int64_t widest_strip, int64_t sweep,
                                   const Visit& visit) {
  const bool blocked = b.blocked == Blocked::cols;
  const int64_t vector_stride = blocked ? b.block_stride : kBlockWidth * Bf16::kSize;
  const int64_t strip_cols = blocked ? 2 * kBf16Nr : widest_strip;
  for (int64_t left = 0; left < b.cols; left += strip_cols) {
    const int64_t cols = smaller(strip_cols, b.cols - left);
    const int64_t width = cols * Bf16::kSize;
    const int64_t bytes_ahead = blocked ? 1024 : smaller(width, 256);
    for (int64_t top = 0; top < b.rows / 2; top += sweep) {
      for (int64_t col = 0; col < cols; col += kBf16Nr) {
        // Near the end of a sweep, the lines to fetch are at the start of the next.
        const bool wraps = !blocked && (cols - col) * Bf16::kSize <= bytes_ahead;
        const int64_t offset = 2 * top * b.row_stride + (left + col) / kBlockWidth * vector_stride;
        visit(Patch{b.data + offset, b.row_stride, vector_stride,
                    bytes_ahead + (wraps ? 2 * sweep * b.row_stride - width : 0), top,
                    smaller(sweep, b.rows / 2 - top), left + col, col});
      }
    }
  }
}

}  // namespace slantile::cpu
