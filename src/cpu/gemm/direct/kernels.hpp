// The kernels for small and narrow products. They read their operands in place, have no slow edges,
// and keep the order of summation of cpu/gemm/kernels.hpp.
//
// Each takes a *series*: evenly spaced products of one shape, at most one block of K deep. Those
// are the entries of a batch, or the blocks of one deep product. Either way their chains are
// independent, and can run side by side where one product has too few to fill the FMA pipes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "slantile/dtype.hpp"

namespace slantile::cpu {

/// Matrices that lie `step` bytes apart.
struct Series {
  const std::byte* data;
  DType dtype;
  int64_t row_stride;
  int64_t col_stride;
  int64_t step;
};

/// The same, in f32 and with contiguous rows. These strides count values.
struct FloatSeries {
  float* data;
  int64_t row_stride;
  int64_t step;
};

/// sums[p] += a[p] @ b[p], for each p below `count` in order. With a step of 0, they form one sum.
struct DirectArgs {
  Series a;
  Series b;
  FloatSeries sums;
  int64_t count;
  int64_t rows;
  int64_t depth;
  int64_t cols;
  bool first;  ///< whether the sums begin at `start`, and are not read
  float start;
  float* scratch;  ///< for `by_products`: kSumBlock + 1 vectors for each row
};

/// c = alpha * a @ b + beta * c, in f32 and with the epilogue's roundings, for one product that is
/// at most a vector wide and a block of K deep. `b` and `c` have contiguous rows; strides count
/// values.
struct TinyArgs {
  const float* a;
  int64_t a_row_stride;
  int64_t a_col_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t depth;
  int64_t cols;
  float alpha;
  float beta;
};

/// The most products that run side by side, where each has only one chain in a lane.
inline constexpr int64_t kSideBySide = 4;

/// The most rows of the two kernels that transpose.
inline constexpr int64_t kTransposingRows = 8;

struct DirectKernels {
  using Multiply = void (*)(const DirectArgs& args);

  int64_t lanes;
  /// Lanes are columns. Both operands are f32, and `b` has contiguous rows.
  Multiply by_rows;
  /// Lanes are columns. `a` is f32, and both operands are contiguous in K.
  Multiply by_columns;
  /// Lanes are products. Both operands are contiguous in K.
  Multiply by_products;
  /// Takes what any of those take, and flushes denormals in software. x86 does not need it.
  Multiply flushing;
  void (*tiny)(const TinyArgs& args);

  /// Converts `count` matrices of any layout.
  void (*copy)(const Series& from, const FloatSeries& to, int64_t count, int64_t rows,
               int64_t cols);
  /// Adds `count` arrays of `size` values, in order, to the array that lies before them.
  void (*add_blocks)(float* total, int64_t count, int64_t size, bool flushes);
};

}  // namespace slantile::cpu
