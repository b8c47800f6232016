// What one instruction set provides. Kernels keep no state, allocate nothing and start no threads.
//
// The order of summation, which every kernel keeps: K is cut into blocks of kSumBlock. Each block
// is one chain of f32 FMAs from +0, in order of k. The block sums are added in order, starting
// from the first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "slantile/view.hpp"

namespace slantile::cpu {

inline constexpr int64_t kSumBlock = 256;

/// Packed `a` is f32 [block of K][row][kPackedRow]. The padding spreads rows over the cache sets.
inline constexpr int64_t kPackedRow = kSumBlock + 16;

/// The stream kernel takes columns in multiples of this.
inline constexpr int64_t kStreamCols = 32;

/// Where `widen` writes. With P = panel_cols, element (r, c) goes to
/// data[c / P * panel_stride + r * row_stride + c % P]; rows are filled to whole vectors with
/// zeros.
struct Panels {
  float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

/// Cache lines that the microkernel prefetches, a few at a time, for the packers and the epilogue.
struct Lookahead {
  uintptr_t base;
  const int64_t* offsets;
  int64_t count;
  const Lookahead* next;  ///< taken up when these are done
};

/// sums[rows][cols] = (or +=) a[rows][depth] @ b[depth][cols], over one block of K.
struct BlockProduct {
  const std::byte* a;   ///< packed
  const std::byte* b;   ///< packed, in whole panels
  std::byte* sums;      ///< 32 bits each, in whole panels
  int64_t sums_stride;  ///< in elements
  int64_t rows;
  int64_t cols;
  int64_t depth;
  bool first;  ///< overwrite `sums` rather than add to them
  Lookahead ahead;
};

/// sums[rows][b.cols] = (or +=) a @ b, over any number of blocks of K, with `b` read in place.
/// `b` has contiguous rows, and then may be blocked by columns, or has contiguous columns.
struct StreamProduct {
  const std::byte* a;  ///< packed
  ConstMatrix b;
  std::byte* sums;
  int64_t sums_stride;
  int64_t rows;
  bool first;
};

/// out = fma(beta, out, fma(alpha, sums, bias)), rounded once. With beta = 0, `out` is not read.
struct Epilogue {
  const float* sums;  ///< readable to whole vectors, as is a bias for each column
  int64_t sums_stride;
  const float* bias;  ///< null for +0
  bool bias_per_row;
  float alpha;
  float beta;
  Matrix out;
};

struct GemmKernels {
  int64_t tile_rows;    ///< of the register tile
  int64_t panel_cols;   ///< of the register tile, and of a panel of packed `b`
  int64_t stream_rows;  ///< the most that `stream` takes
  void (*widen)(const ConstMatrix& from, const Panels& to);  ///< `from` is not blocked
  void (*multiply)(const BlockProduct& product);
  void (*stream)(const StreamProduct& product);
  void (*finish)(const Epilogue& epilogue);
};

inline constexpr int kReadStreams = 8;

/// A rate is taken from what these loops return, so work that was skipped is never counted.
struct CeilingKernels {
  /// Adds `one * one` to every lane, `rounds` times, in registers. Returns the total gain.
  double (*count_fmas)(int64_t rounds, float one);
  /// The sum of kReadStreams adjacent streams, read side by side. Each is of whole cache lines.
  double (*sum_streams)(const float* values, int64_t stream_length);
};

struct KernelTable {
  GemmKernels gemm;
  double (*dot)(const ConstVector& x, const ConstVector& y);
  CeilingKernels ceiling;
};

}  // namespace slantile::cpu
