// Copies one step of K of an operand into a stage of shared memory.
//
// The step lies there as lines of 128 bytes, with chunk c of line l at place c ^ (l % 8). The eight
// rows that `load_matrices` reads together, and the eight chunks that are copied together, then
// fall in different banks. Lines along K hold one row of `a` or column of `b` each. Lines across K
// come in blocks of 64: one line for each k, with 64 rows or columns in it.
#pragma once

#include "cuda/gemm/tiles.hpp"

namespace slantile::cuda {

inline constexpr int kLineBytes = TileShape::kLineBytes;
/// The 16-bit values in a line, and so the depth of a step.
inline constexpr int kStepDepth = 64;

SLANTILE_DEVICE Shared chunk_at(int line, int chunk) {
  return line * kLineBytes + ((chunk ^ (line & 7)) << 4);
}

/// The rows of `a`, or columns of `b`, that a tile needs.
struct Panel {
  Operand operand;
  int64_t first;
  const int32_t* list;  ///< names each of them, if they are not consecutive
  int count;
  int64_t depth;

  SLANTILE_DEVICE static Panel of_a(const Tile& tile) {
    return {tile.a, tile.target.row, tile.target.row_list, tile.target.rows, tile.depth};
  }
  SLANTILE_DEVICE static Panel of_b(const Tile& tile) {
    return {tile.b, tile.target.col, nullptr, tile.target.cols, tile.depth};
  }

  /// Whether it is staged in lines across K. Each chunk must then be evenly spaced in memory.
  [[nodiscard]] SLANTILE_DEVICE bool is_across() const {
    return !operand.along_depth && list == nullptr && first % 8 == 0;
  }

  /// Whether a DirectCopy can stage it, as far as its depth is whole chunks.
  [[nodiscard]] SLANTILE_DEVICE bool is_direct() const {
    constexpr int64_t kMost = int64_t{1} << 30;
    const Operand& x = operand;
    const auto fits = [](int64_t value) { return value > -kMost && value < kMost; };
    return (x.along_depth || (is_across() && count % 8 == 0)) && x.step == 2 && fits(depth) &&
           fits(x.line_stride) && fits(x.block_stride) &&
           is_aligned(16, x.data, x.line_stride, x.block_stride);
  }

  [[nodiscard]] SLANTILE_DEVICE const std::byte* at(int index, int64_t k) const {
    const int64_t outer = list != nullptr ? load_global<int32_t>(list + index) : first + index;
    return operand.along_depth ? operand.at(outer, k) : operand.at(k, outer);
  }
  [[nodiscard]] SLANTILE_DEVICE int64_t depth_stride() const {
    return operand.along_depth ? operand.step : operand.line_stride;
  }
};

/// Stages an aligned 16-bit panel of kExtent lines, step after step, with asynchronous copies and
/// no branch. What lies outside the panel arrives as zeros, without being read.
template <int kExtent, int kThreads, bool kAcross, bool kMayHaveList>
class DirectCopy {
 public:
  SLANTILE_DEVICE DirectCopy(const Panel& panel, int thread)
      : line_stride_(static_cast<int32_t>(panel.operand.line_stride)),
        block_stride_(static_cast<int32_t>(panel.operand.block_stride)),
        place_(chunk_at(thread >> 3, thread & 7)) {
    const int line = thread >> 3;
    const int element = 8 * (thread & 7);
    depth_left_ = static_cast<int>(panel.depth) - (kAcross ? line : element);
    count_left_ = panel.count - (kAcross ? element : line);
    from_ = kAcross ? panel.operand.at(line, panel.first + element)
                    : panel.operand.at(panel.first + (kKeepsLines ? 0 : line), element);
    SLANTILE_UNROLLED
    for (int pass = 0; kKeepsLines && pass < kPasses; ++pass) {
      const int index = line + pass * kLinesInPass;
      const bool is_listed = panel.list != nullptr && index < panel.count;
      lines_[pass] = is_listed ? load_global<int32_t>(panel.list + index) : index;
    }
  }

  SLANTILE_DEVICE void next(Shared to) {
    const int64_t pass_stride = int64_t{kLinesInPass} * line_stride_;
    const int64_t stride_of_64 = int64_t{kStepDepth / 16} * block_stride_;
    // One pointer walks the lines, so that their offsets take no registers.
    const std::byte* from = from_;
    SLANTILE_UNROLLED
    for (int pass = 0; pass < kPasses; ++pass, from += pass_stride) {
      const int ahead = pass * kLinesInPass;
      const int k = kAcross ? ahead % kStepDepth : 0;
      if (kAcross && k == 0) from = from_ + ahead / kStepDepth * stride_of_64;
      if (kKeepsLines) from = from_ + int64_t{lines_[pass]} * line_stride_;
      copy_chunk_async(to + place_ + ahead * kLineBytes, from,
                       k < depth_left_ && ahead - k < count_left_);
    }
    from_ += kAcross ? int64_t{kStepDepth} * line_stride_ : stride_of_64;
    depth_left_ -= kStepDepth;
  }

 private:
  static constexpr int kLinesInPass = kThreads / 8;
  static constexpr int kPasses = kExtent / kLinesInPass;
  static constexpr bool kKeepsLines = kMayHaveList && !kAcross;

  const std::byte* from_;
  int32_t line_stride_;
  int32_t block_stride_;
  Shared place_;
  int depth_left_;
  int count_left_;
  int32_t lines_[kPasses];
};

/// Stages one step of any 16-bit panel, chunk by chunk.
template <int kExtent, int kThreads>
SLANTILE_DEVICE void stage_half_panel(Shared to, const Panel& panel, int64_t step) {
  const bool across = panel.is_across();
  SLANTILE_ROLLED
  for (int i = opaque(thread_index()); i < kExtent * 8; i += kThreads) {
    const int line = i >> 3;
    const int chunk = i & 7;
    const int index = across ? line / kStepDepth * kStepDepth + 8 * chunk : line;
    const int64_t k = step * kStepDepth + (across ? line % kStepDepth : 8 * chunk);
    const Shared place = to + chunk_at(line, chunk);
    if (index >= panel.count || k >= panel.depth) {
      store_shared(place, Chunk{});
    } else {
      stage_halves(place, panel.at(index, k), across ? panel.operand.step : panel.depth_stride(),
                   within(across ? panel.count - index : panel.depth - k, 8));
    }
  }
}

/// Stages one step of any panel as f32, in lines along K.
template <int kExtent, int kThreads>
SLANTILE_DEVICE void stage_float_panel(Shared to, const Panel& panel, DType dtype, int64_t step) {
  SLANTILE_ROLLED
  for (int i = opaque(thread_index()); i < kExtent * 8; i += kThreads) {
    // Neighbouring lanes read neighbouring addresses.
    const int line = panel.operand.along_depth ? i / 8 : i % kExtent;
    const int chunk = panel.operand.along_depth ? i % 8 : i / kExtent;
    const int64_t k = step * (kLineBytes / 4) + 4 * chunk;
    const Shared place = to + chunk_at(line, chunk);
    if (line >= panel.count || k >= panel.depth) {
      store_shared(place, Chunk{});
    } else {
      stage_floats(place, dtype, panel.at(line, k), panel.depth_stride(),
                   within(panel.depth - k, 4));
    }
  }
}

}  // namespace slantile::cuda
