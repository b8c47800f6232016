// The functions that make views. They cannot fail, so a stride that overflows becomes one that
// every operator refuses.
#include <limits>
#include <utility>

#include "slantile/quant.hpp"
#include "slantile/slantile.h"

using namespace slantile;

namespace {

int64_t times(int64_t x, int64_t y) {
  int64_t product = 0;
  return __builtin_mul_overflow(x, y, &product) ? std::numeric_limits<int64_t>::max() : product;
}

int64_t groups(int64_t count, int64_t each) { return count / each + (count % each > 0 ? 1 : 0); }

int64_t element_bytes(int dtype) {
  return size_of(static_cast<DType>(static_cast<unsigned>(dtype) - SLANTILE_BF16));
}

}  // namespace

slantile_vector slantile_contiguous(const void* data, int dtype, int64_t size) {
  return {data, dtype, size, element_bytes(dtype)};
}

slantile_matrix slantile_row_major(const void* data, int dtype, int64_t rows, int64_t cols,
                                   int64_t ld) {
  return {data, dtype, rows, cols, times(ld, element_bytes(dtype)), element_bytes(dtype)};
}

slantile_matrix slantile_col_major(const void* data, int dtype, int64_t rows, int64_t cols,
                                   int64_t ld) {
  return slantile_transposed(slantile_row_major(data, dtype, cols, rows, ld));
}

slantile_matrix slantile_nz(const void* data, int dtype, int64_t rows, int64_t cols) {
  slantile_matrix view = slantile_row_major(data, dtype, rows, cols, kBlockWidth);
  view.blocked = SLANTILE_BLOCKED_COLS;
  view.block_stride = times(groups(rows, kBlockWidth), kBlockWidth * view.row_stride);
  return view;
}

slantile_matrix slantile_transposed(slantile_matrix matrix) {
  std::swap(matrix.rows, matrix.cols);
  std::swap(matrix.row_stride, matrix.col_stride);
  if (matrix.blocked == SLANTILE_BLOCKED_ROWS || matrix.blocked == SLANTILE_BLOCKED_COLS) {
    matrix.blocked ^= SLANTILE_BLOCKED_ROWS ^ SLANTILE_BLOCKED_COLS;
  }
  return matrix;
}

slantile_quantized slantile_quantized_rows(const void* codes, const void* scales, int format,
                                           int64_t rows, int64_t cols) {
  const auto array = [&](const void* data, DType dtype, int64_t width) {
    return slantile_row_major(data, SLANTILE_BF16 + static_cast<int>(dtype), rows, width, width);
  };
  // `scale_cols` would overflow on sizes that no operator has checked yet.
  const auto known = static_cast<QuantFormat>(format);
  const FormatTraits& traits = traits_of(known);
  return {format, cols, array(codes, code_dtype(known), code_cols(known, cols)),
          array(scales, scale_dtype(known), traits.group != 0 ? groups(cols, traits.group) : 1)};
}
