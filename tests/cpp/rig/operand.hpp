// Matrices in guarded memory, in every layout that the library accepts.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "rig/memory.hpp"
#include "rig/values.hpp"
#include "slantile/pack.hpp"
#include "slantile/view.hpp"

namespace slantile::rig {

enum class Storage : uint8_t {
  row,
  col,
  padded_row,  ///< with a gap after each row
  padded_col,
  unaligned_row,  ///< dense rows, at an odd address and an odd number of bytes apart
  unaligned_col,
  rows_reversed,  ///< row-major with a negative row stride
  cols_reversed,  ///< column-major with a negative column stride
  reversed,       ///< both strides negative
  odd,            ///< both strides an odd number of bytes
  same_rows,      ///< row stride 0; the last row given is the one that stays
  same_cols,
  nz,
  nz_transposed,
  packed,  ///< by the library, into its own memory
};

/// Those that an output may have.
inline constexpr std::array kOutputStorages{Storage::row,           Storage::col,
                                            Storage::padded_row,    Storage::padded_col,
                                            Storage::unaligned_row, Storage::unaligned_col,
                                            Storage::rows_reversed, Storage::cols_reversed,
                                            Storage::reversed,      Storage::odd};

inline constexpr std::array kInputStorages{Storage::row,
                                           Storage::col,
                                           Storage::padded_row,
                                           Storage::padded_col,
                                           Storage::unaligned_row,
                                           Storage::unaligned_col,
                                           Storage::rows_reversed,
                                           Storage::cols_reversed,
                                           Storage::reversed,
                                           Storage::odd,
                                           Storage::same_rows,
                                           Storage::same_cols,
                                           Storage::nz,
                                           Storage::nz_transposed,
                                           Storage::packed};

std::string_view to_string(Storage storage);

/// What Input and Output share. Copies share the memory.
class Operand {
 public:
  /// The numbers that the memory holds now.
  [[nodiscard]] Values values() const;

 protected:
  Operand(const Values& values, DType dtype, Storage storage, Flush flush, std::byte fill);

  Matrix view_;
  GuardedMemory memory_;
};

/// Read-only, with NaN in every gap.
class Input : public Operand {
 public:
  Input(const Values& values, DType dtype, Storage storage = Storage::row,
        Flush flush = Flush::back);

  [[nodiscard]] ConstMatrix view() const { return packed_ ? packed_->view() : ConstMatrix(view_); }
  operator ConstMatrix() const { return view(); }

  /// The first row. The storage must not be blocked.
  [[nodiscard]] ConstVector vector() const {
    return {view_.data, view_.dtype, view_.cols, view_.col_stride};
  }

 private:
  std::optional<PackedMatrix> packed_;
};

/// With canaries in every gap.
class Output : public Operand {
 public:
  Output(const Values& values, DType dtype, Storage storage = Storage::row,
         Flush flush = Flush::back);
  /// Full of NaN.
  Output(int64_t rows, int64_t cols, DType dtype = DType::f32);

  [[nodiscard]] const Matrix& view() const { return view_; }
  operator Matrix() const { return view_; }
  operator ConstMatrix() const { return view_; }

  /// Whether it has these bits, and nothing round them was written.
  [[nodiscard]] testing::AssertionResult holds(const Values& expected) const;
};

/// A tall matrix, not blocked, as a strided batch of `count` shorter ones.
template <class Byte>
BasicBatch<Byte> stacked(const BasicMatrix<Byte>& tall, int64_t count) {
  BasicMatrix<Byte> first = tall;
  first.rows = count == 0 ? 0 : tall.rows / count;
  return {first, {{count, first.rows * tall.row_stride}}};
}

}  // namespace slantile::rig
