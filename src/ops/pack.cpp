#include "slantile/pack.hpp"

#include <algorithm>
#include <cstring>

#include "base/buffer.hpp"
#include "base/math.hpp"
#include "cpu/context.hpp"
#include "format/floats.hpp"
#include "ops/checks/aliasing.hpp"
#include "ops/checks/views.hpp"

namespace slantile {
namespace {

/// Transposes a square of 16-byte lines: interleaving its two halves rotates the bits of an
/// element's index by one place.
template <size_t kSize>
void transpose_square(const std::byte* from, int64_t from_stride, std::byte* to,
                      int64_t to_stride) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  constexpr int64_t kLines = sizeof(Halves) / kSize;
  Halves lines[kLines];
  for (int64_t i = 0; i < kLines; ++i) lines[i] = load_unaligned<Halves>(from + i * from_stride);
  for (int64_t done = 1; done < kLines; done *= 2) {
    Halves mixed[kLines];
    for (int64_t i = 0; i < kLines / 2; ++i) {
      const Halves x = lines[i];
      const Halves y = lines[i + kLines / 2];
      mixed[2 * i] = kSize == 2 ? __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11)
                                : __builtin_shufflevector(x, y, 0, 1, 8, 9, 2, 3, 10, 11);
      mixed[2 * i + 1] = kSize == 2 ? __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15)
                                    : __builtin_shufflevector(x, y, 4, 5, 12, 13, 6, 7, 14, 15);
    }
    for (int64_t i = 0; i < kLines; ++i) lines[i] = mixed[i];
  }
  for (int64_t i = 0; i < kLines; ++i) store_unaligned(to + i * to_stride, lines[i]);
}

/// Copies a piece that lies in one block of each matrix.
template <size_t kSize>
void copy_piece(const ConstMatrix& from, const Matrix& to) {
  const bool whole = from.rows == kBlockWidth && from.cols == kBlockWidth;
  if (whole && from.row_stride == kSize && to.col_stride == kSize) {
    constexpr int64_t kSide = 16 / kSize;
    for (int64_t col = 0; col < kBlockWidth; col += kSide) {
      for (int64_t row = 0; row < kBlockWidth; row += kSide) {
        transpose_square<kSize>(from.at(row, col), from.col_stride, to.at(row, col), to.row_stride);
      }
    }
    return;
  }
  const bool whole_rows =
      from.cols == kBlockWidth && from.col_stride == kSize && to.col_stride == kSize;
  for (int64_t row = 0; row < from.rows; ++row) {
    const std::byte* source = from.data + row * from.row_stride;
    std::byte* target = to.data + row * to.row_stride;
    if (whole_rows) {
      std::memcpy(target, source, kBlockWidth * kSize);
      continue;
    }
    for (int64_t col = 0; col < from.cols; ++col) {
      std::memcpy(target + col * to.col_stride, source + col * from.col_stride, kSize);
    }
  }
}

/// Square patches, in 16 x 16 pieces, use whole cache lines whichever way each matrix lies.
void copy_matrix(const cpu::Context& context, const ConstMatrix& from, const Matrix& to) {
  constexpr int64_t kPatch = 256;
  const int64_t across = ceil_div(from.cols, kPatch);
  const auto copy = size_of(from.dtype) == 2 ? copy_piece<2> : copy_piece<4>;
  const bool by_columns = from.row_stride == size_of(from.dtype);
  const auto copy_patch = [&](int64_t /*worker*/, int64_t patch) {
    const Range rows = Range{0, from.rows}.piece(patch / across * kPatch, kPatch);
    const Range cols = Range{0, from.cols}.piece(patch % across * kPatch, kPatch);
    for (int64_t outer = 0; outer < kPatch; outer += kBlockWidth) {
      for (int64_t inner = 0; inner < kPatch; inner += kBlockWidth) {
        const int64_t row = rows.begin + (by_columns ? inner : outer);
        const int64_t col = cols.begin + (by_columns ? outer : inner);
        const int64_t height = smaller(kBlockWidth, rows.end - row);
        const int64_t width = smaller(kBlockWidth, cols.end - col);
        if (height <= 0 || width <= 0) break;
        copy(from.block(row, col, height, width), to.block(row, col, height, width));
      }
    }
  };
  context.parallel_for(ceil_div(from.rows, kPatch) * across, context.threads, copy_patch);
}

void zero_padding(const Matrix& nz) {
  const auto row_bytes = static_cast<size_t>(nz.row_stride);
  const auto spare_rows = static_cast<size_t>(round_up(nz.rows, kBlockWidth) - nz.rows);
  for (int64_t col = 0; col < nz.cols; col += kBlockWidth) {
    const bool partial = col + kBlockWidth > nz.cols;
    const size_t rows = partial ? spare_rows + static_cast<size_t>(nz.rows) : spare_rows;
    std::memset(nz.at(partial ? 0 : nz.rows, col), 0, rows * row_bytes);
  }
}

}  // namespace

int64_t nz_bytes(DType dtype, int64_t rows, int64_t cols) {
  ops::check_size("the matrix", rows);
  ops::check_size("the matrix", cols);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(round_up(rows, kBlockWidth) * size_of(dtype),
                             round_up(cols, kBlockWidth), &bytes)) {
    fail_value("the matrix is [", rows, ", ", cols, "], which takes more than 2^63 bytes");
  }
  return bytes;
}

Matrix to_nz(const ConstMatrix& from, void* to) {
  ops::check_input("x", from);
  const Matrix all =
      Matrix::row_major(to, DType::u8, 1, nz_bytes(from.dtype, from.rows, from.cols));
  ops::check_view("out", all);
  ops::check_no_aliasing(all, {{"x", from}});
  const Matrix nz = Matrix::nz(to, from.dtype, from.rows, from.cols);
  if (nz.empty()) return nz;
  const cpu::Context context = cpu::default_context();
  zero_padding(nz);
  copy_matrix(context, from, nz);
  return nz;
}

void from_nz(const ConstMatrix& from, const Matrix& to) {
  ops::check_input("z", from);
  ops::check_output("out", to);
  if (to.dtype != from.dtype) {
    fail_type("out is ", name_of(to.dtype), "; expected ", name_of(from.dtype));
  }
  if (to.rows != from.rows || to.cols != from.cols) {
    fail_value("out is ", ops::shape_of(to), "; expected ", ops::shape_of(from));
  }
  ops::check_no_aliasing(to, {{"z", from}});
  copy_matrix(cpu::default_context(), from, to);
}

PackedMatrix::PackedMatrix(const ConstMatrix& b) {
  ops::check_input("b", b);
  storage_ = allocate(nz_bytes(b.dtype, b.rows, b.cols));
  view_ = to_nz(b, storage_.get());
}

}  // namespace slantile
