#pragma once

#include <cstring>
#include <utility>

#include "base/math.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

/// Clears a block of a plain matrix of any strides.
inline void write_zeros(const Matrix& out, Range rows, Range cols) {
  if (rows.empty() || cols.empty()) return;
  Matrix part = out.block(rows.begin, cols.begin, rows.size(), cols.size());
  const int64_t size = size_of(part.dtype);
  if (part.col_stride != size) part = part.transposed();
  int64_t run = part.col_stride == size ? part.cols : 1;
  if (run == part.cols && part.row_stride == run * size) run *= std::exchange(part.rows, 1);
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int64_t col = 0; col < part.cols; col += run) {
      std::memset(part.at(row, col), 0, static_cast<size_t>(run * size));
    }
  }
}

}  // namespace slantile::ops
