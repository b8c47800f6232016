// Views describe memory that the caller owns. Their strides count bytes, so that any array can be
// described: transposed, sliced, reversed, broadcast or unaligned. The factory functions take
// BLAS-style leading dimensions, which count elements.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "slantile/dtype.hpp"

namespace slantile {

/// How many consecutive rows or columns a blocked (NZ or packed) matrix keeps together.
inline constexpr int64_t kBlockWidth = 16;

/// The axis of a matrix that is cut into blocks of kBlockWidth, if any.
enum class Blocked : uint8_t { none, rows, cols };

namespace detail {
template <class Byte>
using VoidLike = std::conditional_t<std::is_const_v<Byte>, const void, void>;
}

template <class Byte>
struct BasicVector {
  Byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t size = 0;
  int64_t stride = 0;

  static BasicVector contiguous(detail::VoidLike<Byte>* data, DType dtype, int64_t size) {
    return {static_cast<Byte*>(data), dtype, size, size_of(dtype)};
  }

  [[nodiscard]] Byte* at(int64_t index) const { return data + index * stride; }

  [[nodiscard]] BasicVector slice(int64_t first, int64_t count) const {
    return {count > 0 ? at(first) : data, dtype, count, stride};
  }

  operator BasicVector<const std::byte>() const { return {data, dtype, size, stride}; }
};

template <class Byte>
struct BasicMatrix {
  using Data = detail::VoidLike<Byte>*;

  Byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  /// Along the blocked axis, index i lies at (i / 16) * block_stride + (i % 16) * stride.
  Blocked blocked = Blocked::none;
  int64_t block_stride = 0;

  static BasicMatrix row_major(Data data, DType dtype, int64_t rows, int64_t cols, int64_t ld) {
    return {static_cast<Byte*>(data), dtype, rows, cols, ld * size_of(dtype), size_of(dtype)};
  }
  static BasicMatrix row_major(Data data, DType dtype, int64_t rows, int64_t cols) {
    return row_major(data, dtype, rows, cols, cols);
  }
  static BasicMatrix col_major(Data data, DType dtype, int64_t rows, int64_t cols, int64_t ld) {
    return {static_cast<Byte*>(data), dtype, rows, cols, size_of(dtype), ld * size_of(dtype)};
  }
  static BasicMatrix col_major(Data data, DType dtype, int64_t rows, int64_t cols) {
    return col_major(data, dtype, rows, cols, rows);
  }
  /// The NZ layout: a contiguous array [ceil(cols / 16), roundup(rows, 16), 16].
  static BasicMatrix nz(Data data, DType dtype, int64_t rows, int64_t cols) {
    BasicMatrix view = row_major(data, dtype, rows, cols, kBlockWidth);
    view.blocked = Blocked::cols;
    view.block_stride = (rows + kBlockWidth - 1) / kBlockWidth * kBlockWidth * view.row_stride;
    return view;
  }

  [[nodiscard]] bool empty() const { return rows == 0 || cols == 0; }

  [[nodiscard]] int64_t row_offset(int64_t row) const {
    return blocked == Blocked::rows ? blocked_offset(row, row_stride) : row * row_stride;
  }
  [[nodiscard]] int64_t col_offset(int64_t col) const {
    return blocked == Blocked::cols ? blocked_offset(col, col_stride) : col * col_stride;
  }
  [[nodiscard]] Byte* at(int64_t row, int64_t col) const {
    return data + (row_offset(row) + col_offset(col));
  }

  [[nodiscard]] BasicMatrix transposed() const {
    BasicMatrix view = *this;
    std::swap(view.rows, view.cols);
    std::swap(view.row_stride, view.col_stride);
    if (blocked != Blocked::none) {
      view.blocked = blocked == Blocked::rows ? Blocked::cols : Blocked::rows;
    }
    return view;
  }

  /// A sub-matrix. Along a blocked axis it must start at a multiple of 16, or end in the block
  /// where it starts.
  [[nodiscard]] BasicMatrix block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    BasicMatrix view = *this;
    view.rows = height;
    view.cols = width;
    if (!view.empty()) view.data = at(row, col);
    return view;
  }

  operator BasicMatrix<const std::byte>() const {
    return {data, dtype, rows, cols, row_stride, col_stride, blocked, block_stride};
  }

 private:
  [[nodiscard]] int64_t blocked_offset(int64_t index, int64_t stride) const {
    return index / kBlockWidth * block_stride + index % kBlockWidth * stride;
  }
};

struct BatchAxis {
  int64_t size = 0;
  int64_t stride = 0;
};

/// One matrix, a strided array of matrices, or a list of separate ones. It keeps no copy of a list.
template <class Byte>
class BasicBatch {
 public:
  using Entry = BasicMatrix<Byte>;

  /// A single matrix, which serves every entry of the other operands.
  template <class View>
  requires std::convertible_to<View, Entry> BasicBatch(const View& matrix) : first_(matrix) {}

  /// `first` repeated along `axes`, outermost first.
  BasicBatch(const Entry& first, std::vector<BatchAxis> axes)
      : first_(first), axes_(std::move(axes)) {}

  /// Matrices of one type, each with its own shape and strides.
  static BasicBatch list(std::span<const Entry> entries) {
    BasicBatch batch(entries.empty() ? Entry{} : entries.front(), {{std::ssize(entries), 0}});
    batch.entries_ = entries;
    return batch;
  }

  /// Matrices with the type, shape and strides of `like`, at the given addresses.
  static BasicBatch pointers(std::span<const typename Entry::Data> addresses, const Entry& like) {
    BasicBatch batch(like, {{std::ssize(addresses), 0}});
    batch.addresses_ = addresses;
    if (!addresses.empty()) batch.first_ = batch[0];
    return batch;
  }

  [[nodiscard]] const Entry& first() const { return first_; }
  [[nodiscard]] std::span<const BatchAxis> axes() const { return axes_; }
  [[nodiscard]] bool is_strided() const { return entries_.empty() && addresses_.empty(); }

  [[nodiscard]] int64_t size() const {
    int64_t count = 1;
    for (const BatchAxis& axis : axes_) count *= axis.size;
    return count;
  }

  /// The entry at a row-major index over the axes.
  Entry operator[](int64_t index) const {
    if (!entries_.empty()) return entries_[static_cast<size_t>(index)];
    Entry entry = first_;
    if (!addresses_.empty()) {
      entry.data = static_cast<Byte*>(addresses_[static_cast<size_t>(index)]);
    } else if (!entry.empty()) {
      for (auto axis = axes_.rbegin(); axis != axes_.rend(); index /= axis->size, ++axis) {
        entry.data += index % axis->size * axis->stride;
      }
    }
    return entry;
  }

 private:
  Entry first_;
  std::vector<BatchAxis> axes_;
  std::span<const Entry> entries_;
  std::span<const typename Entry::Data> addresses_;
};

using Vector = BasicVector<std::byte>;
using ConstVector = BasicVector<const std::byte>;
using Matrix = BasicMatrix<std::byte>;
using ConstMatrix = BasicMatrix<const std::byte>;
using Batch = BasicBatch<std::byte>;
using ConstBatch = BasicBatch<const std::byte>;

}  // namespace slantile
