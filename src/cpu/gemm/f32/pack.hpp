// The packer: copies a block of either operand, in any format and at any strides, to f32 panels.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

template <class V>
SLANTILE_LOCAL float* panel_column(const Panels& to, int64_t col) {
  return to.data + col / kPanelCols<V> * to.panel_stride + col % kPanelCols<V>;
}

/// Rows `first_row` and below of the columns from `first_col` up to `end_col`, element by element.
template <class V, class Format>
static void widen_gathering(const ConstMatrix& from, const Panels& to, int64_t first_row,
                            int64_t first_col, int64_t end_col) {
  for (int64_t row = first_row; row < from.rows; ++row) {
    for (int64_t col = first_col; col < end_col; col += V::kLanes) {
      const std::byte* source = from.data + (row * from.row_stride + col * from.col_stride);
      V::store(panel_column<V>(to, col) + row * to.row_stride,
               gather<V>(Format{}, source, from.col_stride, smaller(V::kLanes, end_col - col)));
    }
  }
}

/// kVectors vectors of every row, from column `col` on.
template <class V, class Format, int kVectors>
SLANTILE_LOCAL void widen_narrow(const ConstMatrix from, const Panels to, int64_t col) {
  float* target = panel_column<V>(to, col);
  _Pragma("GCC unroll 4") for (int64_t row = 0; row < from.rows; ++row) {
    const std::byte* source = from.data + (row * from.row_stride + col * Format::kSize);
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      V::store(target + row * to.row_stride + v * V::kLanes,
               V::load(Format{}, source + v * V::kLanes * Format::kSize));
    }
  }
}

template <class V, class Format>
static void widen_rows(const ConstMatrix from, const Panels to, int64_t cols) {
  constexpr int64_t kRowsAhead = 4;
  const int64_t panels = cols / kPanelCols<V>;
  if (panels == 1) widen_narrow<V, Format, V::kTileVectors>(from, to, 0);
  for (int64_t row = 0; row < from.rows && panels > 1; ++row) {
    const std::byte* source = from.data + row * from.row_stride;
    float* target = to.data + row * to.row_stride;
    for (int64_t panel = 0; panel < panels; ++panel) {
      prefetch(source, kRowsAhead * from.row_stride);
      SLANTILE_UNROLL
      for (int64_t v = 0; v < V::kTileVectors; ++v) {
        V::store(target + panel * to.panel_stride + v * V::kLanes, V::load(Format{}, source));
        source += V::kLanes * Format::kSize;
      }
    }
  }
  for (int64_t col = panels * kPanelCols<V>; col < cols; col += V::kLanes) {
    widen_narrow<V, Format, 1>(from, to, col);
  }
}

template <class V, class Format>
static void widen_transposing(const ConstMatrix from, const Panels to, int64_t rows, int64_t cols) {
  constexpr int64_t kRun = V::kRunBytes / Format::kSize;
  for (int64_t col = 0; col < cols; col += V::kLanes) {
    const std::byte* source = from.data + col * from.col_stride;
    float* target = panel_column<V>(to, col);
    for (int64_t row = 0; row < rows; row += kRun) {
      V::transpose(Format{}, source + row * Format::kSize, from.col_stride,
                   [&](int64_t i, typename V::Vec values) SLANTILE_INLINE_LAMBDA {
                     V::store(target + (row + i) * to.row_stride, values);
                   });
    }
  }
}

template <class V, class Format>
static void widen_as(const ConstMatrix& from, const Panels& to) {
  int64_t vector_cols = from.cols - from.cols % V::kLanes;
  if (from.col_stride == Format::kSize) {
    widen_rows<V, Format>(from, to, vector_cols);
  } else if (from.row_stride == Format::kSize) {
    const int64_t whole_runs = from.rows - from.rows % (V::kRunBytes / Format::kSize);
    widen_transposing<V, Format>(from, to, whole_runs, vector_cols);
    widen_gathering<V, Format>(from, to, whole_runs, 0, vector_cols);
  } else {
    vector_cols = 0;
  }
  if (vector_cols < from.cols) widen_gathering<V, Format>(from, to, 0, vector_cols, from.cols);
}

template <class V>
static void widen(const ConstMatrix& from, const Panels& to) {
  with_format(from.dtype, [&]<class Format>(Format /*format*/) { widen_as<V, Format>(from, to); });
}

}  // namespace slantile::cpu
