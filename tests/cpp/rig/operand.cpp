#include "rig/operand.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace slantile::rig {
namespace {

int64_t blocks_of_16(int64_t count) { return (count + 15) / 16; }

// A view without its address.
Matrix lay_out(DType dtype, int64_t rows, int64_t cols, Storage storage) {
  const int64_t size = size_of(dtype);
  const auto strided = [&](int64_t row_stride, int64_t col_stride) {
    return Matrix{nullptr, dtype, rows, cols, row_stride, col_stride};
  };
  const auto flipped = [&](Storage other) {
    return lay_out(dtype, cols, rows, other).transposed();
  };
  switch (storage) {
    case Storage::row:
    case Storage::packed:
      return strided(cols * size, size);
    case Storage::col:
      return flipped(Storage::row);
    case Storage::padded_row:
      return strided((cols + 3) * size, size);
    case Storage::padded_col:
      return flipped(Storage::padded_row);
    case Storage::unaligned_row:
      return strided(cols * size + 1, size);
    case Storage::unaligned_col:
      return flipped(Storage::unaligned_row);
    case Storage::rows_reversed:
      return strided(-cols * size, size);
    case Storage::cols_reversed:
      return flipped(Storage::rows_reversed);
    case Storage::reversed:
      return strided(-cols * size, -size);
    case Storage::odd:
      return strided((cols * (size + 3)) | 1, size + 3);
    case Storage::same_rows:
      return strided(0, size);
    case Storage::same_cols:
      return flipped(Storage::same_rows);
    case Storage::nz:
      return {nullptr,   dtype, rows,          cols,
              16 * size, size,  Blocked::cols, blocks_of_16(rows) * 256 * size};
    case Storage::nz_transposed:
      return flipped(Storage::nz);
  }
  std::abort();
}

int64_t extent(const Matrix& view) {
  if (view.empty()) return 0;
  if (view.blocked != Blocked::none) {
    return blocks_of_16(view.rows) * blocks_of_16(view.cols) * 256 * size_of(view.dtype);
  }
  return (view.rows - 1) * std::abs(view.row_stride) + (view.cols - 1) * std::abs(view.col_stride) +
         size_of(view.dtype);
}

// Calls visit(row, col, address), without the view's own index arithmetic.
template <class Visit>
void for_each_element(const Matrix& view, Visit visit) {
  const auto offset = [&](Blocked axis, int64_t index, int64_t stride) {
    return view.blocked == axis ? (index >> 4) * view.block_stride + (index & 15) * stride
                                : index * stride;
  };
  for (int64_t i = 0; i < view.rows; ++i) {
    const int64_t row = offset(Blocked::rows, i, view.row_stride);
    for (int64_t j = 0; j < view.cols; ++j) {
      visit(i, j, view.data + (row + offset(Blocked::cols, j, view.col_stride)));
    }
  }
}

void undo_misrounded_ties(Values& got, const Values& expected) {
  for (size_t i = 0; i < std::min(got.data.size(), expected.data.size()); ++i) {
    uint16_t code = 0;
    store(DType::f16, expected.data[i], &code);
    ++code;
    if (code % 2 == 1 && got.data[i] == load(DType::f16, &code)) got.data[i] = expected.data[i];
  }
}

}  // namespace

std::string_view to_string(Storage storage) {
  constexpr std::array<std::string_view, kInputStorages.size()> kNames{"row",
                                                                       "col",
                                                                       "padded_row",
                                                                       "padded_col",
                                                                       "unaligned_row",
                                                                       "unaligned_col",
                                                                       "rows_reversed",
                                                                       "cols_reversed",
                                                                       "reversed",
                                                                       "odd",
                                                                       "same_rows",
                                                                       "same_cols",
                                                                       "nz",
                                                                       "nz_transposed",
                                                                       "packed"};
  return kNames.at(static_cast<size_t>(storage));
}

Operand::Operand(const Values& values, DType dtype, Storage storage, Flush flush, std::byte fill)
    : view_(lay_out(dtype, values.rows, values.cols, storage)),
      memory_(extent(view_), flush, fill,
              storage == Storage::unaligned_row || storage == Storage::unaligned_col ? 1 : 0) {
  view_.data = memory_.data();
  if (view_.empty()) return;
  view_.data -= std::min<int64_t>(0, (view_.rows - 1) * view_.row_stride) +
                std::min<int64_t>(0, (view_.cols - 1) * view_.col_stride);
  for_each_element(view_,
                   [&](int64_t i, int64_t j, std::byte* at) { store(dtype, values(i, j), at); });
}

Values Operand::values() const {
  Values result(view_.rows, view_.cols);
  for_each_element(view_, [&](int64_t i, int64_t j, const std::byte* at) {
    result(i, j) = load(view_.dtype, at);
  });
  return result;
}

Input::Input(const Values& values, DType dtype, Storage storage, Flush flush)
    : Operand(values, dtype, storage, flush, kPoison) {
  memory_.make_read_only();
  if (storage == Storage::packed) packed_.emplace(view_);
}

Output::Output(const Values& values, DType dtype, Storage storage, Flush flush)
    : Operand(values, dtype, storage, flush, kCanary) {}

Output::Output(int64_t rows, int64_t cols, DType dtype) : Output(Values(rows, cols, kNaN), dtype) {}

testing::AssertionResult Output::holds(const Values& expected) const {
  // A copy of the elements alone, among fresh canaries, must equal the whole.
  const std::span<const std::byte> pages = memory_.pages();
  std::vector<std::byte> clean(pages.size(), kCanary);
  const auto size = static_cast<size_t>(size_of(view_.dtype));
  for_each_element(view_, [&](int64_t, int64_t, const std::byte* at) {
    std::memcpy(clean.data() + (at - pages.data()), at, size);
  });
  if (!pages.empty() && std::memcmp(clean.data(), pages.data(), pages.size()) != 0) {
    return testing::AssertionFailure() << "memory outside the output was written";
  }
  Values got = values();
  if (view_.dtype == DType::f16 && cpu_misrounds_f16_ties()) undo_misrounded_ties(got, expected);
  return same_bits(got, expected);
}

}  // namespace slantile::rig
