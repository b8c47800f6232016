#pragma once

#include <cstddef>
#include <cstdint>

#include "base/math.hpp"
#include "cpu/gemm/kernels.hpp"

namespace slantile::cpu {

/// The cache lines of a block of a matrix, as offsets from its first element. As a list they let
/// the microkernel prefetch any layout with one load and no branch.
class PrefetchList {
 public:
  static constexpr int64_t kMostLines = 4096;
  static constexpr int64_t kBytes = kMostLines * sizeof(int64_t);

  explicit PrefetchList(std::byte* memory) : offsets_(reinterpret_cast<int64_t*>(memory)) {}

  /// Lists the first lines of `block`; none unless its rows or columns are contiguous.
  Lookahead of(ConstMatrix block, const Lookahead* next = nullptr) {
    count_ = 0;
    const int64_t size = size_of(block.dtype);
    if (block.col_stride != size) block = block.transposed();
    if (block.col_stride != size || block.blocked == Blocked::rows) return at(nullptr, next);

    const bool blocked = block.blocked == Blocked::cols;
    const int64_t stride = blocked ? block.block_stride : block.row_stride;
    const int64_t bytes = blocked ? block.rows * block.row_stride : block.cols * size;
    const int64_t each = smaller(ceil_div(bytes, kCacheLine), kMostLines);
    const int64_t pieces = blocked ? ceil_div(block.cols, kBlockWidth) : block.rows;
    int64_t count = 0;
    for (int64_t piece = 0; piece < pieces && count + each <= kMostLines; ++piece) {
      for (int64_t line = 1; line <= each; ++line) {
        // The offset is that of the last byte, because an unaligned piece shares its first line
        // with the block before it.
        offsets_[count++] = piece * stride + smaller(line * kCacheLine, bytes) - 1;
      }
    }
    count_ = count;
    return at(block.data, next);
  }

  /// The same lines of another block of that matrix, or none if `first` is null.
  [[nodiscard]] Lookahead at(const std::byte* first, const Lookahead* next) const {
    return {reinterpret_cast<uintptr_t>(first), offsets_, first != nullptr ? count_ : 0, next};
  }

 private:
  int64_t* offsets_;
  int64_t count_ = 0;
};

}  // namespace slantile::cpu
