// The gemv, which is the kernel for a few rows of `a`. Such a product is bound by reading `b`, so
// `b` is read once, in place, and converted in registers. Lanes are output columns, as in the
// microkernel, which keeps the order of summation.
#pragma once

#include "cpu/gemm/f32/gemv_long.hpp"

namespace slantile::cpu {

template <class V, int kRows, int64_t kRowStride = kPackedRow>
SLANTILE_LOCAL void accumulate_column(const float* a, typename V::Vec b,
                                      typename V::Vec (&acc)[kRows]) {
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    acc[row] = V::accumulate(acc[row], V::broadcast(a[row * kRowStride]), b);
  }
}

// --- `b` with contiguous columns, as a linear layer's weight has: transposed in registers.

/// Chains of FMAs that run side by side: enough to take 32 bytes in the latency of one. More would
/// read more streams than the hardware prefetches.
template <class V, class Format>
inline constexpr int64_t kChainsFor = ceil_div(32, V::kLanes* Format::kSize);

/// The distance of a prefetch, which is short enough that its line is still in L1 when it is read.
inline constexpr int64_t kBytesAhead = 256;
inline constexpr int64_t kBlocksPerPass = 64;

/// One vector of columns over one block of K.
template <class V>
struct Chain {
  const float* a;
  const std::byte* b;
  typename V::Vec* acc;  ///< one for each row
  /// If not 0, the distance from `b` to bytes that are prefetched in the order of memory. Otherwise
  /// each column prefetches its own.
  int64_t ahead;
};

template <class V, class Format, int kRows, int64_t kChains>
static void run_chains(const Chain<V> (&chains)[kChains], int64_t depth, int64_t stride) {
  constexpr int64_t kRun = V::kRunBytes / Format::kSize;
  constexpr int64_t kRunsPerLine = kCacheLine / V::kRunBytes;
  constexpr int64_t kPrefetchesPerRun = V::kLanes / kRunsPerLine;
  const bool in_order = chains[0].ahead != 0;
  const int64_t line_stride = in_order ? kCacheLine : stride;
  typename V::Vec acc[kChains][kRows];
  SLANTILE_UNROLL
  for (auto& of_chain : acc) {
    SLANTILE_UNROLL
    for (auto& sum : of_chain) sum = V::zero();
  }

  int64_t k = 0;
  SLANTILE_NO_UNROLL
  for (; k + kRun <= depth; k += kRun) {
    const int64_t turn = in_order
                             ? k * Format::kSize * (V::kLanes - 1)
                             : k / kRun % kRunsPerLine * kPrefetchesPerRun * stride + kBytesAhead;
    SLANTILE_UNROLL
    for (int64_t c = 0; c < kChains; ++c) {
      const std::byte* b = chains[c].b + k * Format::kSize;
      const float* a = chains[c].a + k;
      SLANTILE_UNROLL
      for (int64_t line = 0; line < kPrefetchesPerRun; ++line)
        prefetch(b, chains[c].ahead + turn + line * line_stride);
      transpose_steps<V, Format>(b, stride,
                                 [&](int64_t i, typename V::Vec v) SLANTILE_INLINE_LAMBDA {
                                   accumulate_column<V, kRows>(a + i, v, acc[c]);
                                 });
    }
  }
  SLANTILE_UNROLL
  for (int64_t c = 0; c < kChains; ++c) {
    SLANTILE_UNROLL
    for (int64_t row = 0; row < kRows; ++row) chains[c].acc[row] = acc[c][row];
  }
  for (; k < depth; ++k) {
    for (const Chain<V>& chain : chains) {
      const auto v =
          in_step_order<V>(gather<V>(Format{}, chain.b + k * Format::kSize, stride, V::kLanes));
      for (int64_t row = 0; row < kRows; ++row) {
        chain.acc[row] =
            V::accumulate(chain.acc[row], V::broadcast(chain.a[row * kPackedRow + k]), v);
      }
    }
  }
}

/// Whether a vector of adjacent columns is one small piece of memory, which can be prefetched
/// whole.
template <class V, class Format>
SLANTILE_LOCAL bool is_short(const ConstMatrix& b) {
  constexpr int64_t kMostBytes = 6144;
  return b.col_stride == b.rows * Format::kSize && b.col_stride <= kMostBytes &&
         b.rows % kFourBlocks<V> != 0;
}

/// Up to kBlocksPerPass blocks of K from `k` on, for the columns col[c] + lane * spacing.
template <class V, class Format, int kRows, int64_t kChains>
static void gemv_column_group(const GemvArgs& args, const int64_t (&col)[kChains], int64_t spacing,
                              int64_t k) {
  const int64_t stride = args.b.col_stride;
  const int64_t depth = smaller(args.b.rows - k, kBlocksPerPass * kChainWords<V>);
  const int64_t whole = depth / kChainWords<V>;
  const int64_t blocks = ceil_div(depth, kChainWords<V>);
  // Columns a whole number of pages apart share their cache sets, and one vector of them already
  // fills all the ways. So each chain then runs a block ahead of the last.
  const int64_t skew = stride % 4096 == 0 ? 1 : 0;

  typename V::Vec acc[kChains][kBlocksPerPass][kRows];
  for (int64_t turn = 0; turn < blocks; ++turn) {
    Chain<V> chains[kChains];
    for (int64_t c = 0; c < kChains; ++c) {
      const int64_t block = turn < whole ? (turn + c * skew) % whole : turn;
      const int64_t at = k + block * kChainWords<V>;
      chains[c] = {packed_word(args, at), args.b.data + (col[c] * stride + at * Format::kSize),
                   acc[c][block],
                   is_short<V, Format>(args.b)
                       ? kChains * V::kLanes * stride + at * Format::kSize * (V::kLanes - 1)
                       : 0};
    }
    run_chains<V, Format, kRows>(chains, turn < whole ? kChainWords<V> : depth % kChainWords<V>,
                                 spacing * stride);
  }
  const bool first = args.first && k == 0;
  for (int64_t c = 0; c < kChains; ++c) {
    for (int64_t row = 0; row < kRows; ++row) {
      auto* totals = reinterpret_cast<std::byte*>(acc_row(args, row) + col[c]);
      auto total = acc[c][0][row];
      if (!first) total = V::add(gather<V>(F32{}, totals, spacing * F32::kSize, V::kLanes), total);
      for (int64_t block = 1; block < blocks; ++block) total = V::add(total, acc[c][block][row]);
      scatter<V>(F32{}, totals, spacing * F32::kSize, V::kLanes, total);
    }
  }
}

/// Short columns are read as one stream. With long ones, each lane takes its own run of adjacent
/// columns, one after another, and so reads a long stream of its own.
template <class V, class Format, int kRows>
static void gemv_by_columns(const GemvArgs& args) {
  constexpr int64_t kChains = kChainsFor<V, Format>;
  if (is_short<V, Format>(args.b)) {
    for (int64_t left = 0; left < args.b.cols; left += kChains * V::kLanes) {
      // A mapped file has small pages, and one stream would wait for each to be translated.
      const int64_t bytes = kChains * V::kLanes * args.b.col_stride;
      for (int64_t at = 2 * bytes; at < 3 * bytes; at += kPage)
        prefetch(args.b.data, left * args.b.col_stride + at);
      int64_t col[kChains];
      for (int64_t c = 0; c < kChains; ++c) col[c] = left + c * V::kLanes;
      gemv_column_group<V, Format, kRows>(args, col, 1, 0);
    }
    return;
  }
  int64_t done = 0;
  if constexpr (InFours<V, kRows>) {
    done = args.b.rows / kFourBlocks<V> * kFourBlocks<V>;
    gemv_in_fours<V, Format, kRows>(args, done);
  }
  const int64_t spacing = args.b.cols / (kChains * V::kLanes);
  for (int64_t turn = 0; turn < spacing && done < args.b.rows; ++turn) {
    int64_t col[kChains];
    for (int64_t c = 0; c < kChains; ++c) col[c] = c * V::kLanes * spacing + (turn + c) % spacing;
    for (int64_t k = done; k < args.b.rows; k += kBlocksPerPass * kChainWords<V>) {
      gemv_column_group<V, Format, kRows>(args, col, spacing, k);
    }
  }
}

// --- `b` with contiguous rows, plain or blocked.

/// Continues the chains in `partial` of kVectors vectors of columns, over `depth` rows of `b`.
template <class V, class Format, int kRows, int kVectors>
SLANTILE_LOCAL void continue_chains(const float* a, const std::byte* b, int64_t row_stride,
                                    int64_t block_stride, int64_t depth, int64_t ahead, bool fresh,
                                    typename V::Vec* partial) {
  typename V::Vec acc[kVectors][kRows];
  SLANTILE_UNROLL
  for (int64_t i = 0; i < int64_t{kVectors} * kRows; ++i) {
    acc[i / kRows][i % kRows] = fresh ? V::zero() : partial[i];
  }
  SLANTILE_NO_UNROLL
  for (int64_t k = 0; k < depth; ++k) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t col = v * V::kLanes;
      const std::byte* from = b + (k * row_stride + col / kBlockWidth * block_stride +
                                   col % kBlockWidth * Format::kSize);
      if (col % kBlockWidth == 0) prefetch(from, ahead);
      accumulate_column<V, kRows>(a + k, V::load(Format{}, from), acc[v]);
    }
  }
  SLANTILE_UNROLL
  for (int64_t i = 0; i < int64_t{kVectors} * kRows; ++i) partial[i] = acc[i / kRows][i % kRows];
}

template <class V, class Format, int kRows>
static void gemv_by_rows(const GemvArgs& args) {
  // As many columns at once as the registers hold, but no fewer than one block's.
  constexpr bool kWide = kGemvCols / V::kLanes * kRows <= V::kMr * V::kNrVectors;
  constexpr int64_t kCols = kWide ? kGemvCols : kBlockWidth;
  constexpr int kVectors = kCols / V::kLanes;
  constexpr int64_t kPartialCols = 8192 / kRows / kGemvCols * kGemvCols;

  const ConstMatrix b = args.b;
  const bool blocked = b.blocked == Blocked::cols;
  const int64_t block_stride = blocked ? b.block_stride : kBlockWidth * Format::kSize;
  // A blocked matrix is sequential down its columns. A plain one is sequential along its rows, so
  // a few rows at a time sweep a wide strip, and the chains wait in L1 between sweeps.
  const int64_t strip_cols = blocked ? 2 * kGemvCols : kPartialCols;
  const int64_t sweep_rows = blocked ? 16 : 8;

  typename V::Vec partial[kPartialCols / V::kLanes * kRows];
  for (int64_t left = 0; left < b.cols; left += strip_cols) {
    const int64_t cols = smaller(strip_cols, b.cols - left);
    // A narrow strip is too short a stream for the hardware, so it is fetched a whole sweep ahead.
    const int64_t width = cols * Format::kSize;
    const int64_t bytes_ahead = blocked ? 3 * kBytesAhead : width <= 2048 ? width : kBytesAhead;
    for (int64_t top = 0; top < b.rows; top += kChainWords<V>) {
      const int64_t depth = smaller(kChainWords<V>, b.rows - top);
      const float* a = packed_word(args, top);
      for (int64_t k = 0; k < depth; k += sweep_rows) {
        for (int64_t col = 0; col < cols; col += kCols) {
          const int64_t offset =
              (top + k) * b.row_stride + (left + col) / kBlockWidth * block_stride;
          // Near the end of a sweep, the lines to fetch are at the start of the next.
          const bool wraps = !blocked && (cols - col) * Format::kSize <= bytes_ahead;
          const int64_t ahead = bytes_ahead + (wraps ? sweep_rows * b.row_stride - width : 0);
          continue_chains<V, Format, kRows, kVectors>(
              a + k, b.data + offset, b.row_stride, block_stride, smaller(sweep_rows, depth - k),
              ahead, k == 0, partial + col / V::kLanes * kRows);
        }
      }
      for (int64_t row = 0; row < kRows; ++row) {
        for (int64_t v = 0; v < cols / V::kLanes; ++v) {
          add_block_sum<V>(acc_row(args, row) + left + v * V::kLanes, partial[v * kRows + row],
                           args.first && top == 0);
        }
      }
    }
  }
}

template <class V>
static void gemv(const GemvArgs& args) {
  with_format(args.b.dtype, [&]<class Format>(Format /*format*/) {
    with_constant<V::kGemvRows>(args.rows, [&](auto rows) {
      if (args.b.col_stride == Format::kSize) {
        gemv_by_rows<V, Format, decltype(rows)::value>(args);
      } else {
        gemv_by_columns<V, Format, decltype(rows)::value>(args);
      }
    });
  });
}

}  // namespace slantile::cpu
