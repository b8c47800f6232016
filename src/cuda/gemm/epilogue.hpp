// The epilogue, which scales a warp's accumulators, adds the bias and stores the result. Patches of
// 16 rows pass through shared memory, so that each lane gets eight consecutive columns and stores
// them at once.
#pragma once

#include "cuda/gemm/batch.hpp"
#include "cuda/runtime/values.hpp"

namespace slantile::cuda {

/// A tile of the output. Rows and columns below count from its corner.
struct Target {
  Output out;
  int64_t row;  ///< of the corner, unless `row_list` names each row
  int64_t col;
  const int32_t* row_list;
  int rows;  ///< those that are valid
  int cols;

  [[nodiscard]] SLANTILE_DEVICE int64_t row_at(int index) const {
    return row_list != nullptr ? load_global<int32_t>(row_list + index) : row + index;
  }
  [[nodiscard]] SLANTILE_DEVICE std::byte* at(int tile_row, int tile_col) const {
    return out.data + (row_at(tile_row) * out.row_stride + (col + tile_col) * out.col_stride);
  }
};

/// The epilogue multiplies an accumulator by a factor for its row and one for its column. In a
/// floating-point GEMM they are alpha and 1; in a quantised one they are the scales.
struct AlphaFactors {
  float alpha;

  [[nodiscard]] SLANTILE_DEVICE float of_row(int64_t /*row*/) const { return alpha; }
  [[nodiscard]] SLANTILE_DEVICE static float of_col(int64_t /*col*/) { return 1; }
};

/// One warp's buffer in shared memory for 16 x kCols accumulators.
template <int kCols>
struct Patch {
  static constexpr int kBytes = 16 * kCols * 4;

  Shared start;
  int lane;

  /// The address is swizzled so that neither `put` nor a read of eight columns has bank conflicts.
  [[nodiscard]] SLANTILE_DEVICE Shared at(int row, int col) const {
    const auto offset = static_cast<Shared>(row * kCols + col) * 4;
    return start + (offset ^ (offset >> 3 & 16) ^ (row & 3) << 5);
  }

  /// Stores the result of one `mma` as columns 8 * piece to 8 * piece + 7.
  SLANTILE_DEVICE void put(int piece, const float (&acc)[4]) const {
    const int row = lane / 4;
    const int col = 8 * piece + lane % 4 * 2;
    store_shared(at(row, col), Words<2>{{bits_of(acc[0]), bits_of(acc[1])}});
    store_shared(at(row + 8, col), Words<2>{{bits_of(acc[2]), bits_of(acc[3])}});
  }

  /// Writes the valid part, whose corner is at `top` and `left` in the target.
  template <class Factor>
  SLANTILE_DEVICE void store(const Epilogue& epilogue, const Factor& factor, const Target& target,
                             int top, int left) const {
    const int rows = within(target.rows - top, 16);
    const int cols = within(target.cols - left, kCols);
    const ConstVector& bias = epilogue.bias;
    const Output& out = target.out;
    const bool by_eights = cols % 8 == 0 && out.col_stride == operand_size(epilogue.out_type) &&
                           is_aligned(16, out.data, out.row_stride) &&
                           (bias.data == nullptr ||
                            (bias.stride == operand_size(bias.dtype) && is_aligned(16, bias.data)));
    sync_warp();
    if (by_eights) {
      store_by_eights(epilogue, factor, target, top, left, rows, cols);
    } else {
      store_by_ones(epilogue, factor, target, top, left, rows, cols);
    }
    sync_warp();
  }

 private:
  template <class Factor>
  SLANTILE_DEVICE void store_by_eights(const Epilogue& epilogue, const Factor& factor,
                                       const Target& target, int top, int left, int rows,
                                       int cols) const {
    constexpr int kLanesInRow = kCols / 8;
    const int col = lane % kLanesInRow * 8;
    if (col >= cols) return;
    const int64_t first = target.col + left + col;
    const ConstVector& biases = epilogue.bias;
    const Eight bias = biases.data != nullptr
                           ? load_eight(biases.dtype, biases.data + first * biases.stride)
                           : Eight{};
    Eight of_col;
    SLANTILE_UNROLLED
    for (int i = 0; i < 8; ++i) of_col.at[i] = factor.of_col(first + i);

    SLANTILE_ROLLED
    for (int row = lane / kLanesInRow; row < rows; row += kWarpLanes / kLanesInRow) {
      Eight values =
          as_floats(load_shared<Chunk>(at(row, col)), load_shared<Chunk>(at(row, col + 4)));
      std::byte* to = target.at(top + row, left + col);
      const float of_row = factor.of_row(target.row + top + row);
      SLANTILE_UNROLLED
      for (int i = 0; i < 8; ++i)
        values.at[i] = fused(of_row * of_col.at[i], values.at[i], bias.at[i]);
      if (epilogue.beta != 0) {
        const Eight old = load_eight(epilogue.out_type, to);
        SLANTILE_UNROLLED
        for (int i = 0; i < 8; ++i) values.at[i] = fused(epilogue.beta, old.at[i], values.at[i]);
      }
      store_eight(epilogue.out_type, to, values);
    }
  }

  template <class Factor>
  SLANTILE_DEVICE void store_by_ones(const Epilogue& epilogue, const Factor& factor,
                                     const Target& target, int top, int left, int rows,
                                     int cols) const {
    const ConstVector& biases = epilogue.bias;
    const bool down_columns = target.out.row_stride == operand_size(epilogue.out_type);
    SLANTILE_ROLLED
    for (int i = lane; i < (down_columns ? 16 * cols : rows * kCols); i += kWarpLanes) {
      const int row = down_columns ? i % 16 : i / kCols;
      const int col = down_columns ? i / 16 : i % kCols;
      if (row >= rows || col >= cols) continue;
      const int64_t index = target.col + left + col;
      const float bias = biases.data != nullptr
                             ? load_value(biases.dtype, biases.data + index * biases.stride)
                             : 0;
      std::byte* to = target.at(top + row, left + col);
      float value = fused(factor.of_row(target.row + top + row) * factor.of_col(index),
                          load_shared<float>(at(row, col)), bias);
      if (epilogue.beta != 0)
        value = fused(epilogue.beta, load_value(epilogue.out_type, to), value);
      store_value(epilogue.out_type, to, value);
    }
  }
};

/// Runs the epilogue on a warp's kDown x kAcross `mma` results, whose corner is at `top` and `left`
/// in the target. The block's warps have their patches one after another from `patches` on.
template <int kDown, int kAcross, class Factor>
SLANTILE_DEVICE void run_epilogue(const float (&acc)[kDown][kAcross][4], const Epilogue& epilogue,
                                  const Factor& factor, const Target& target, int top, int left,
                                  Shared patches) {
  constexpr int kPieces = kAcross < 8 ? kAcross : 8;
  constexpr int kInRow = kAcross / kPieces;
  const int thread = opaque(thread_index());
  const Patch<8 * kPieces> patch{patches + (thread >> 5) * Patch<8 * kPieces>::kBytes, thread & 31};
  // The outer loop is rolled so that `store` is compiled once. Registers cannot be indexed at run
  // time, so the unrolled inner loop selects this turn's accumulators.
  SLANTILE_ROLLED
  for (int turn = 0; turn < kDown * kInRow; ++turn) {
    const int row = top + turn / kInRow * 16;
    const int col = left + turn % kInRow * 8 * kPieces;
    if (row >= target.rows || col >= target.cols) continue;
    SLANTILE_UNROLLED
    for (int each = 0; each < kDown * kInRow; ++each) {
      if (each != turn) continue;
      SLANTILE_UNROLLED
      for (int piece = 0; piece < kPieces; ++piece) {
        patch.put(piece, acc[each / kInRow][each % kInRow * kPieces + piece]);
      }
    }
    patch.store(epilogue, factor, target, row, col);
  }
}

}  // namespace slantile::cuda
