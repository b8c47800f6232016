// What the host tells the kernels about a batch of products. One description serves dense, masked
// and grouped batches: they differ only in which lengths are present.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cuda/runtime/device.hpp"
#include "schedule/tile_order.hpp"

namespace slantile::cuda {

/// `a` or `b`, seen as lines of elements. Lines run along the axis with the smaller stride, or
/// along the blocked one. An operand's axis other than K is called its outer axis: M for `a`, N for
/// `b`.
struct Operand {
  const std::byte* data;
  int64_t line_stride;
  int64_t step;          ///< between the elements of a line
  int64_t block_stride;  ///< between elements that are kBlockWidth apart
  bool along_depth;      ///< whether lines run along K

  [[nodiscard]] constexpr const std::byte* at(int64_t line, int64_t element) const {
    return data + (line * line_stride + (element >> 4) * block_stride + (element & 15) * step);
  }
};

struct Output {
  std::byte* data;
  int64_t row_stride;
  int64_t col_stride;
};

/// One product of a batch.
struct Entry {
  Operand a;
  Operand b;
  Output out;
  int64_t rows;
  int64_t cols;
  int64_t depth;
};

/// Where the entries of a strided batch lie.
struct BatchStrides {
  static constexpr int kAxes = 3;

  int64_t sizes[kAxes - 1] = {1, 1};  ///< innermost first
  int64_t strides[kAxes] = {};

  /// Merges the axes that are evenly spaced, and returns none if more than kAxes remain.
  static std::optional<BatchStrides> of(std::span<const BatchAxis> axes);

  [[nodiscard]] constexpr bool is_linear() const { return sizes[0] == 1; }

  [[nodiscard]] constexpr int64_t offset(int64_t index) const {
    if (is_linear()) return index * strides[2];
    const int64_t rest = index / sizes[0];
    return index % sizes[0] * strides[0] + rest % sizes[1] * strides[1] +
           rest / sizes[1] * strides[2];
  }
};

/// The valid rows of each entry, as `list_valid_rows` finds them in a mask.
struct ValidRows {
  int32_t* counts = nullptr;
  int32_t* firsts = nullptr;  ///< where they start if they are consecutive, else -1
  int32_t* rows = nullptr;    ///< [entries, pitch]
  int64_t pitch = 0;
};

/// The argument of a GEMM kernel: the entries of one launch, their valid parts and the tile order.
struct GemmBatch {
  /// The entries are either in `list`, or are `first` moved by the strides below.
  Entry first;
  const Entry* list = nullptr;
  BatchStrides a_strides;
  BatchStrides b_strides;
  BatchStrides out_strides;
  int64_t origin = 0;  ///< the index, for those offsets, of the first entry here
  int64_t count = 0;

  // The lengths are in device memory. A vector without data sets no limit.
  ConstVector lengths;
  ConstVector n_lengths;
  ConstVector k_lengths;
  ValidRows valid;
  /// Whether all entries share one `a` and `out`, and take consecutive groups of their rows.
  /// `lengths` then starts at the first group of the whole call, rather than at `origin`.
  bool grouped = false;

  TileOrder order = TileOrder::row;
  int64_t group = 1;
  int64_t* counter = nullptr;  ///< that blocks draw tiles from; without one, each takes one tile

  /// Whether all entries have the same tiles, so that a division finds a tile's entry.
  [[nodiscard]] constexpr bool is_uniform() const {
    return list == nullptr && lengths.data == nullptr && n_lengths.data == nullptr;
  }
};

struct Epilogue {
  DType out_type;
  float alpha = 1;
  float beta = 0;
  ConstVector bias;  ///< none if it has no data
};

/// A block's tile of the output, and a warp's, for which a kernel is compiled.
struct TileShape {
  int rows;
  int cols;
  int warp_rows;
  int warp_cols;
  int stages;
  int resident_blocks;  ///< on a multiprocessor, as far as registers go

  /// Each stage holds this many bytes of K for each row and column of the tile.
  static constexpr int kLineBytes = 128;
  /// The shared memory after the stages, where TileWalk keeps its state.
  static constexpr int kScheduleBytes = 256;

  [[nodiscard]] constexpr int threads() const { return rows / warp_rows * (cols / warp_cols) * 32; }
  [[nodiscard]] constexpr int stage_bytes() const { return (rows + cols) * kLineBytes; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return stages * stage_bytes() + kScheduleBytes;
  }
};

inline constexpr TileShape kWideTile{128, 256, 64, 64, 3, 1};
inline constexpr TileShape kSquareTile{128, 128, 64, 64, 3, 2};
inline constexpr TileShape kSmallTile{64, 64, 32, 32, 6, 2};
inline constexpr TileShape kFloatTile{64, 128, 32, 64, 3, 2};

inline constexpr int64_t kManyTiles = 1 << 16;

/// Launches the general kernel in the plan's shape. `tiles` is at least the number of valid tiles,
/// or at least kManyTiles.
void launch_general_gemm(Device& device, const Plan& plan, int64_t tiles, DType a_type,
                         DType b_type, GemmBatch batch, const Epilogue& epilogue);

/// Copies `count` entries to the device. They travel as kernel arguments, because a CUDA graph
/// keeps those, whereas it would read host memory again at each replay.
void upload_entries(const Device& device, Entry* to, int64_t count,
                    FunctionRef<Entry(int64_t)> entry);

void list_valid_rows(const Device& device, const ConstMatrix& mask, const ValidRows& to);

/// Zeros the invalid part of `out`. `mask` is the one that `batch.valid` came from, if any.
void zero_invalid(const Device& device, const GemmBatch& batch, const ConstMatrix& mask,
                  int64_t most_rows, DType out_type);

/// Fills the tuner's operands with values of mixed sign near 1.
void fill_with_noise(const Device& device, std::byte* data, int64_t bytes, DType dtype);

/// Launches the kernels of `dot`.
void launch_dot(Device& device, const ConstVector& x, const ConstVector& y, float* result);

}  // namespace slantile::cuda
