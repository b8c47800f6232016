#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

/// Bytes that a rows x cols matrix takes in the NZ layout, padding included.
int64_t nz_bytes(DType dtype, int64_t rows, int64_t cols);

/// Writes `from` to the nz_bytes at `to` in the NZ layout, with zeros in the padding, and returns
/// a view of them.
Matrix to_nz(const ConstMatrix& from, void* to);

/// Copies a matrix, blocked or not, into a plain one of the same type and shape.
void from_nz(const ConstMatrix& from, const Matrix& to);

/// Weights laid out once for repeated use: a copy in their own type, in the NZ layout, which every
/// kernel reads sequentially. Accepted wherever `b` is. Copies of it share the memory.
class PackedMatrix {
 public:
  explicit PackedMatrix(const ConstMatrix& b);

  [[nodiscard]] const ConstMatrix& view() const { return view_; }
  operator ConstMatrix() const { return view_; }

 private:
  std::shared_ptr<std::byte> storage_;
  ConstMatrix view_;
};

inline PackedMatrix pack(const ConstMatrix& b) { return PackedMatrix(b); }

}  // namespace slantile
#pragma GCC visibility pop
