// The epilogue for 16-bit results. All blocks end their tiles at about the same time, and memory
// cannot take that burst. So a warp keeps its rounded results in registers, and stores 64 columns
// during each of the first steps of its next tile.
#pragma once

#include "cuda/hopper/wgmma.hpp"

namespace slantile::cuda {

/// For one warp's 16 x kCols results, through one `Patch<64>`'s room.
template <class Format, int kCols>
class DeferredStore {
 public:
  SLANTILE_DEVICE DeferredStore(Shared room, int64_t row_stride)
      : room_(room), row_stride_(row_stride) {}

  /// Fetches the bias of the columns from `first` on, for the next `take`.
  SLANTILE_DEVICE void stage_bias(const ConstVector& bias, int first) const {
    const int col = 8 * lane_index();
    sync_warp();
    if (col < kCols) {
      const Eight values = bias.data != nullptr ? load_eight(bias, first + col) : Eight{};
      SLANTILE_UNROLLED
      for (int i = 0; i < 8; i += 4) {
        const float* v = values.at + i;
        store_shared(room_ + kBias + 4 * (col + i),
                     Chunk{{bits_of(v[0]), bits_of(v[1]), bits_of(v[2]), bits_of(v[3])}});
      }
    }
    sync_warp();
  }

  /// Takes results of which `rows` and `cols` are valid. Those before must all have been stored.
  SLANTILE_DEVICE void take(float (&acc)[kCols / 8][4], float alpha, std::byte* corner, int rows,
                            int cols) {
    SLANTILE_UNROLLED
    for (int j = 0; j < kCols / 8; ++j) {
      const auto bias = load_shared<Words<2>>(room_ + kBias + 32 * j + lane_index() % 4 * 8);
      SLANTILE_UNROLLED
      for (int i = 0; i < 4; ++i) acc[j][i] = fused(alpha, acc[j][i], float_of(bias.at[i % 2]));
      if (j % 2 == 1) held_[j / 2] = rounded(Format{}, acc[j - 1], acc[j]);
    }
    to_ = corner + (lane_index() / 8 * row_stride_ + lane_index() % 8 * 16);
    rows_left_ = rows - lane_index() / 8;
    cols_left_ = cols - lane_index() % 8 * 8;
    part_ = 0;
    stage_part();
  }

  SLANTILE_DEVICE void store_some() {
    if (part_ == kParts) return;
    const int lane = lane_index();
    sync_warp();
    SLANTILE_UNROLLED
    for (int row = 0; row < 16; row += 4) {
      const auto chunk = load_shared<Chunk>(room_ + chunk_at(row + lane / 8, lane % 8));
      if (row < rows_left_ && cols_left_ > 0) store_global(to_ + row * row_stride_, chunk);
    }
    sync_warp();
    to_ += kLineBytes;
    cols_left_ -= 64;
    if (++part_ < kParts) stage_part();
  }

  SLANTILE_DEVICE void store_rest() {
    SLANTILE_ROLLED
    while (part_ < kParts) store_some();
  }

 private:
  /// Moves the next 64 columns to shared memory.
  SLANTILE_DEVICE void stage_part() {
    const int lane = lane_index();
    SLANTILE_UNROLLED
    for (int i = 0; i < 4; ++i)
      store_matrices<false>(room_ + chunk_at(lane % 16, 2 * i + lane / 16), held_[i]);
    // Registers cannot be indexed at run time, so the rest moves to the front.
    SLANTILE_UNROLLED
    for (int i = 0; i < kCols / 16; ++i) held_[i] = i + 4 < kCols / 16 ? held_[i + 4] : Chunk{};
  }

  static constexpr int kParts = kCols / 64;
  static constexpr Shared kBias = 16 * kLineBytes;
  static_assert(kBias + 4 * kCols <= Patch<64>::kBytes);

  Shared room_;
  int64_t row_stride_;
  Chunk held_[kCols / 16]{};
  std::byte* to_ = nullptr;
  int rows_left_ = 0;
  int cols_left_ = 0;
  int part_ = kParts;
};

}  // namespace slantile::cuda
