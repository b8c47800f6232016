// The two kernels of x @ w^T on codes: a GEMV for a few rows, and a tiled GEMM. They give the same
// bits. Integer sums are exact, and an MXFP4 sum is, in both, one chain of `mma` for each eighth of
// K (a segment), with the segments added in order.
#include "cuda/quant/fragments.hpp"

namespace slantile::cuda {
namespace {

constexpr int kSegments = kQuantGemvThreads / kWarpLanes;

/// A block takes 16 x 32 outputs, and each of its warps a segment of K, which it reads straight
/// from global memory. Column c of a warp's j-th `mma` is output 4 c + j, so that a lane's weights
/// are neighbours.
template <QuantFormat kX, QuantFormat kW>
struct QuantGemv : QuantOperands<kX, kW> {
  using Operands = QuantOperands<kX, kW>;
  using Accumulator = typename Operands::Accumulator;

  static constexpr int kMostThreads = kQuantGemvThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kRows = kQuantGemvRows;
  static constexpr int kCols = kQuantGemvCols;
  static constexpr int kAcross = kCols / 8;
  static constexpr Shared kTotals = Patch<kCols>::kBytes;
  static constexpr int kSharedBytes = kTotals + kSegments * kRows * (kCols + 1) * 4;

  int64_t row_tiles;
  int64_t tiles;

  SLANTILE_DEVICE void run() const {
    SLANTILE_ROLLED
    for (int64_t tile = block_index(); tile < tiles; tile += block_count()) {
      const int64_t row = tile % row_tiles * kRows;
      const int64_t col = tile / row_tiles * kCols;
      accumulate_segment(row + lane_index() / 4, col + lane_index() / 4 * 4);
      sync_block();
      if (warp_index() == 0) reduce_and_store(row, col);
      sync_block();
    }
  }

 private:
  SLANTILE_DEVICE static Shared total_at(int segment, int part, int col) {
    return kTotals + ((segment * kRows + part / 2 * 8 + lane_index() / 4) * (kCols + 1) + col) * 4;
  }

  SLANTILE_DEVICE void accumulate_segment(int64_t row, int64_t col) const {
    const int64_t length = ceil_div(this->steps(), kSegments);
    const int64_t first = warp_index() * length;
    const int64_t end = smaller(first + length, this->steps());
    const int64_t chain = Operands::kIsMx ? length : kLongestChain;
    int64_t begin = first;
    do {
      Accumulator acc[1][kAcross][4]{};
      const Range steps{begin, smaller(begin + chain, end)};
      if (this->x.fetch == Fetch::bytes || this->w.fetch == Fetch::bytes) {
        add_steps<Fetch::bytes>(acc[0], row, col, steps);
      } else if (this->w.fetch == Fetch::chunks) {
        add_steps<Fetch::chunks>(acc[0], row, col, steps);
      } else {
        add_steps<Fetch::packed>(acc[0], row, col, steps);
      }
      for_each_accumulator(acc, [&](int /*i*/, int j, int part) {
        const Shared total = total_at(warp_index(), part, lane_index() % 4 * 8 + part % 2 * 4 + j);
        store_shared(total, Operands::exact(acc[0][j][part]) +
                                (begin > first ? load_shared<Accumulator>(total) : 0));
      });
      begin += chain;
    } while (begin < end);
  }

  template <Fetch kFetch>
  SLANTILE_DEVICE void add_steps(Accumulator (&acc)[kAcross][4], int64_t row, int64_t col,
                                 Range steps) const {
    constexpr Fetch kFetchX = kFetch == Fetch::packed ? Fetch::chunks : kFetch;
    // All the loads of this many steps are in flight together, as far as registers allow.
    constexpr int kBatch =
        kFetch != Fetch::bytes && !Operands::kIsMx && CodeBlock<kX>::kBits == 4 ? 2 : 1;
    SLANTILE_ROLLED
    for (int64_t step = steps.begin; step < steps.end; step += kBatch) {
      CodeBlock<kX> of_x[kBatch][2];
      CodeBlock<kW> of_w[kBatch][kAcross];
      SLANTILE_UNROLLED
      for (int i = 0; i < kBatch; ++i) {
        // A step past this range becomes one past the end of K, which is all zeros.
        const int64_t block =
            (step + i < steps.end ? step + i : this->steps()) * kBlocksInStep + lane_index() % 4;
        this->w.template load<kFetch, 1>(of_w[i], col, block);
        this->x.template load<kFetchX, 8>(of_x[i], row, block);
      }
      SLANTILE_UNROLLED
      for (int i = 0; i < kBatch; ++i) Operands::add_step(acc, of_x[i], of_w[i]);
    }
  }

  SLANTILE_DEVICE void reduce_and_store(int64_t row, int64_t col) const {
    Accumulator totals[1][kAcross][4]{};
    SLANTILE_ROLLED
    for (int segment = 0; segment < kSegments; ++segment) {
      for_each_accumulator(totals, [&](int /*i*/, int j, int part) {
        totals[0][j][part] += load_shared<Accumulator>(
            total_at(segment, part, 8 * j + lane_index() % 4 * 2 + part % 2));
      });
    }
    float acc[1][kAcross][4];
    for_each_accumulator(acc, [&](int /*i*/, int j, int part) {
      acc[0][j][part] = static_cast<float>(totals[0][j][part]);
    });
    run_epilogue(acc, this->epilogue, *this, this->target(row, col, kRows, kCols), 0, 0, 0);
  }
};

/// A step of 128 rows of codes in shared memory.
template <QuantFormat kFormat>
struct CodePanel {
  using Block = CodeBlock<kFormat>;
  static constexpr int kRows = 128;
  static constexpr int kChunksInRow = kBlocksInStep * Block::kChunks;
  static constexpr int kBytes = kRows * kChunksInRow * 16;

  /// A warp reads two rows at once. The swizzle keeps two rows of int8 out of each other's banks.
  SLANTILE_DEVICE static Shared at(int row, int chunk) {
    return 16 * (row * kChunksInRow + (chunk ^ (row & (Block::kChunks - 1))));
  }

  /// Packed weights keep their layout, but for a swizzle that puts the blocks in different banks.
  SLANTILE_DEVICE static Shared packed_at(int row, int block, int word) {
    return (row / 16 * kBlocksInStep + block) * 256 + ((word * 64 + row % 16 * 4) ^ block * 32);
  }

  template <int kThreads, bool kMayBePacked>
  SLANTILE_DEVICE static void fill(Shared to, const CodeRows<kFormat>& rows, int64_t first,
                                   int64_t step) {
    const int thread = opaque(thread_index());
    if (kMayBePacked && rows.fetch == Fetch::packed) {
      const int word = thread >> 2 & 3;
      const int place = thread >> 4 & 3;
      const int64_t block = step * kBlocksInStep + place;
      SLANTILE_ROLLED
      for (int row = (thread >> 6) * 16 + (thread & 3) * 4; row < kRows; row += kThreads / 4) {
        copy_chunk_async(to + packed_at(row, place, word), rows.packed_at(first + row, block, word),
                         rows.has(first + row, block));
      }
      return;
    }
    const int place = thread % kChunksInRow;
    const int64_t chunk = step * kChunksInRow + place;
    SLANTILE_ROLLED
    for (int row = thread / kChunksInRow; row < kRows; row += kThreads / kChunksInRow) {
      if (rows.fetch == Fetch::chunks) {
        copy_chunk_async(to + at(row, place), rows.chunk_at(first + row, chunk),
                         rows.has(first + row, chunk));
      } else {
        store_shared(to + at(row, place), rows.gather_chunk(first + row, chunk));
      }
    }
  }

  /// Loads this lane's block of every eighth row from `top` on, which is a multiple of 16.
  template <bool kMayBePacked, int kCount>
  SLANTILE_DEVICE static void load(Block (&to)[kCount], Shared from, const CodeRows<kFormat>& rows,
                                   int64_t first, int top, int64_t step) {
    const int row = lane_index() / 4;
    const int place = lane_index() % 4;
    from += at(top, 0);
    if (kMayBePacked && rows.fetch == Fetch::packed) {
      SLANTILE_UNROLLED
      for (int i = 0; i < 4 * kCount; ++i) {
        to[i / 4].chunks[0].at[i % 4] = load_shared<uint32_t>(
            from + packed_at(i / 4 % 2 * 8 + row, place, i % 4) + at(i / 8 * 16, 0));
      }
    } else {
      SLANTILE_UNROLLED
      for (int i = 0; i < kCount * Block::kChunks; ++i) {
        const int j = i / Block::kChunks;
        to[j].chunks[i % Block::kChunks] = load_shared<Chunk>(
            from + at(row, place * Block::kChunks + i % Block::kChunks) + at(8 * j, 0));
      }
    }
    SLANTILE_UNROLLED
    for (int j = 0; j < kCount; ++j)
      to[j].exponent = rows.exponent(first + top + 8 * j + row, step * kBlocksInStep + place);
  }
};

template <QuantFormat kX, QuantFormat kW>
struct QuantGemm : QuantOperands<kX, kW> {
  using Operands = QuantOperands<kX, kW>;
  using Accumulator = typename Operands::Accumulator;
  using XPanel = CodePanel<kX>;
  using WPanel = CodePanel<kW>;

  static constexpr TileShape kShape = quant_tile_shape(kX);
  static constexpr int kSide = XPanel::kRows;
  static_assert(kShape.rows == kSide && kShape.cols == kSide);
  // A warp holds kDown x kAcross `mma` results of 16 x 8.
  static constexpr int kDown = kShape.warp_rows / 16;
  static constexpr int kAcross = kShape.warp_cols / 8;
  static constexpr int kWarpsInRow = kSide / kShape.warp_cols;
  static constexpr int kMostThreads = kShape.threads();
  static constexpr int kResidentBlocks = kShape.resident_blocks;
  static constexpr int kStages = kShape.stages;
  static constexpr int kStageBytes = XPanel::kBytes + WPanel::kBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  TileGrid grid;

  SLANTILE_DEVICE void run() const {
    SLANTILE_ROLLED
    for (int64_t turn = block_index(); turn < grid.rows * grid.cols; turn += block_count()) {
      const TilePosition at = grid.at(turn);
      multiply(at.row * kSide, at.col * kSide);
      sync_block();
    }
  }

 private:
  SLANTILE_DEVICE void multiply(int64_t row, int64_t col) const {
    const int top = warp_index() / kWarpsInRow * 16 * kDown;
    const int left = warp_index() % kWarpsInRow * 8 * kAcross;
    Accumulator acc[kDown][kAcross][4]{};
    float totals[kDown][kAcross][4]{};
    const int64_t segment = ceil_div(this->steps(), kSegments);
    int64_t segment_end = segment;

    const auto fill = [&](int64_t step, int stage) {
      XPanel::template fill<kMostThreads, false>(stage * kStageBytes, this->x, row, step);
      WPanel::template fill<kMostThreads, true>(stage * kStageBytes + XPanel::kBytes, this->w, col,
                                                step);
    };
    const auto use = [&](int64_t step, int stage) {
      const Shared from = stage * kStageBytes;
      typename WPanel::Block of_w[kAcross];
      WPanel::template load<true>(of_w, from + XPanel::kBytes, this->w, col, left, step);
      SLANTILE_UNROLLED
      for (int i = 0; i < kDown; ++i) {
        typename XPanel::Block of_x[2];
        XPanel::template load<false>(of_x, from, this->x, row, top + 16 * i, step);
        Operands::add_step(acc[i], of_x, of_w);
      }
      if (!Operands::kIsMx || step + 1 < segment_end) return;
      segment_end += segment;
      for_each_accumulator(acc, [&](int i, int j, int part) {
        totals[i][j][part] += static_cast<float>(acc[i][j][part]);
        acc[i][j][part] = 0;
      });
    };
    pipeline<kStages>(this->steps(), fill, use);

    for_each_accumulator(acc, [&](int i, int j, int part) {
      totals[i][j][part] += static_cast<float>(Operands::exact(acc[i][j][part]));
    });
    run_epilogue(totals, this->epilogue, *this, this->target(row, col, kSide, kSide), top, left, 0);
  }
};

template <QuantFormat kX, QuantFormat kW>
void launch_for(const Device& device, const Plan& plan, const QuantRows& x, const QuantRows& w,
                const Matrix& out, const ConstVector& bias) {
  const QuantOperands<kX, kW> operands{CodeRows<kX>(x),
                                       CodeRows<kW>(w),
                                       {out.data, out.row_stride, out.col_stride},
                                       {.out_type = out.dtype, .bias = bias}};
  const TileGrid grid{ceil_div(out.rows, plan.tile_m), ceil_div(out.cols, plan.tile_n), plan.order,
                      plan.group};
  const int64_t tiles = grid.rows * grid.cols;
  if (plan.kernel == Kernel::stream) {
    using Body = QuantGemv<kX, kW>;
    launch_persistent(device, tiles, Body::kSharedBytes, Body{operands, grid.rows, tiles});
  } else {
    using Body = QuantGemm<kX, kW>;
    launch_persistent(device, tiles, Body::kSharedBytes, Body{operands, grid});
  }
}

/// Launches the kernel for `formats`, which are at `kIndex` or later in kQuantKernelFormats.
template <size_t kIndex, class... Arguments>
void dispatch(FormatPair formats, const Arguments&... arguments) {
  if constexpr (kIndex < std::size(kQuantKernelFormats)) {
    constexpr FormatPair kPair = kQuantKernelFormats[kIndex];
    if (formats.x != kPair.x || formats.w != kPair.w)
      return dispatch<kIndex + 1>(formats, arguments...);
    launch_for<kPair.x, kPair.w>(arguments...);
  }
}

}  // namespace

void launch_quant_matmul(const Device& device, const Plan& plan, FormatPair formats,
                         const QuantRows& x, const QuantRows& w, const Matrix& out,
                         const ConstVector& bias) {
  dispatch<0>(formats, device, plan, x, w, out, bias);
}

}  // namespace slantile::cuda
