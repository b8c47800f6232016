// Two kernels for x @ w' on codes: one streams the weights for a few rows, one works in tiles.
// Integer sums are exact. MXFP4 sums are one chain of `mma` for each eighth of K, added in order,
// in both kernels.
#include "cuda/quant/fragments.hpp"

namespace slantile::cuda {
namespace {

constexpr int kSegments = 8;
/// Widened codes multiply to at most 2^14, so a sum over this many steps fits in 32 bits.
constexpr int64_t kLongestChain = 1023;
constexpr int64_t kFewRows = 32;

/// A block takes 16 x 32 outputs, and each of its warps a segment of K, straight from global
/// memory. Column c of its j-th `mma` is output 4 c + j, so that a lane's weights are neighbours.
template <QuantFormat kX>
struct Streaming : CodeProduct<kX> {
  using Product = CodeProduct<kX>;
  using Sum = typename Product::Sum;

  static constexpr int kMostThreads = kSegments * kWarpLanes;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kRows = 16;
  static constexpr int kCols = 32;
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
      sum_segment(row + lane_index() / 4, col + lane_index() / 4 * 4);
      sync_block();
      if (warp_index() == 0) finish(row, col);
      sync_block();
    }
  }

 private:
  SLANTILE_DEVICE static Shared total_at(int segment, int part, int col) {
    return kTotals + ((segment * kRows + part / 2 * 8 + lane_index() / 4) * (kCols + 1) + col) * 4;
  }

  SLANTILE_DEVICE void sum_segment(int64_t row, int64_t col) const {
    const int64_t length = ceil_div(this->steps(), kSegments);
    const int64_t first = warp_index() * length;
    const int64_t end = smaller(first + length, this->steps());
    const int64_t chain = Product::kIsMx ? length : kLongestChain;
    int64_t begin = first;
    do {
      Sum sums[1][kAcross][4]{};
      const Range steps{begin, smaller(begin + chain, end)};
      if (this->x.fetch == Fetch::bytes || this->w.fetch == Fetch::bytes) {
        add_steps<Fetch::bytes>(sums[0], row, col, steps);
      } else if (this->w.fetch == Fetch::chunks) {
        add_steps<Fetch::chunks>(sums[0], row, col, steps);
      } else {
        add_steps<Fetch::packed>(sums[0], row, col, steps);
      }
      for_each_sum(sums, [&](int /*i*/, int j, int part) {
        const Shared total = total_at(warp_index(), part, lane_index() % 4 * 8 + part % 2 * 4 + j);
        store_shared(total, Product::exact(sums[0][j][part]) +
                                (begin > first ? load_shared<Sum>(total) : 0));
      });
      begin += chain;
    } while (begin < end);
  }

  template <Fetch kFetch>
  SLANTILE_DEVICE void add_steps(Sum (&sums)[kAcross][4], int64_t row, int64_t col,
                                 Range steps) const {
    constexpr Fetch kFetchX = kFetch == Fetch::packed ? Fetch::chunks : kFetch;
    // All the loads of this many steps are in flight together, as far as registers allow.
    constexpr int kBatch = kFetch != Fetch::bytes && kX == QuantFormat::int4 ? 2 : 1;
    SLANTILE_ROLLED
    for (int64_t step = steps.begin; step < steps.end; step += kBatch) {
      CodeBlock<kX> of_x[kBatch][2];
      CodeBlock<Product::kW> of_w[kBatch][kAcross];
      SLANTILE_UNROLLED
      for (int i = 0; i < kBatch; ++i) {
        // A step past this range becomes one past the end of K, which is all zeros.
        const int64_t block =
            (step + i < steps.end ? step + i : this->steps()) * kBlocksInStep + lane_index() % 4;
        this->w.template load<kFetch, 1>(of_w[i], col, block);
        this->x.template load<kFetchX, 8>(of_x[i], row, block);
      }
      SLANTILE_UNROLLED
      for (int i = 0; i < kBatch; ++i) Product::add_step(sums, of_x[i], of_w[i]);
    }
  }

  SLANTILE_DEVICE void finish(int64_t row, int64_t col) const {
    Sum totals[1][kAcross][4]{};
    SLANTILE_ROLLED
    for (int segment = 0; segment < kSegments; ++segment) {
      for_each_sum(totals, [&](int /*i*/, int j, int part) {
        totals[0][j][part] +=
            load_shared<Sum>(total_at(segment, part, 8 * j + lane_index() % 4 * 2 + part % 2));
      });
    }
    float sums[1][kAcross][4];
    for_each_sum(sums, [&](int /*i*/, int j, int part) {
      sums[0][j][part] = static_cast<float>(totals[0][j][part]);
    });
    finish_sums(sums, this->epilogue, *this, this->target(row, col, kRows, kCols), 0, 0, 0);
  }
};

/// A step of 128 rows of codes in shared memory.
template <QuantFormat kFormat>
struct CodePanel {
  using Block = CodeBlock<kFormat>;
  static constexpr int kRows = 128;
  static constexpr int kChunksInRow = kBlocksInStep * Block::kChunks;
  static constexpr int kBytes = kRows * kChunksInRow * 16;

  /// Two rows are read at once. Those of int8 would meet in the banks without the exchange.
  SLANTILE_DEVICE static Shared at(int row, int chunk) {
    return 16 * (row * kChunksInRow + (chunk ^ (row & (Block::kChunks - 1))));
  }

  /// Packed weights keep their layout, but for an exchange that parts the blocks' banks.
  SLANTILE_DEVICE static Shared packed_at(int row, int block, int word) {
    return (row / 16 * kBlocksInStep + block) * 256 + ((word * 64 + row % 16 * 4) ^ block * 32);
  }

  template <int kThreads, bool kMayBePacked>
  SLANTILE_DEVICE static void fill(Shared to, const CodeRows<kFormat>& rows, int64_t first,
                                   int64_t step) {
    const int thread = afresh(thread_index());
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

  /// This lane's block of each eight rows from `top` on, which is a multiple of 16.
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

template <QuantFormat kX>
struct Tiled : CodeProduct<kX> {
  using Product = CodeProduct<kX>;
  using Sum = typename Product::Sum;
  using XPanel = CodePanel<kX>;
  using WPanel = CodePanel<Product::kW>;

  static constexpr int kSide = XPanel::kRows;
  static constexpr int kDown = 4;
  static constexpr int kAcross = Product::kIsMx ? 4 : 8;  // segments need a second set of sums
  static constexpr int kWarpsInRow = kSide / (8 * kAcross);
  static constexpr int kMostThreads = kSide / (16 * kDown) * kWarpsInRow * kWarpLanes;
  static constexpr int kResidentBlocks = Product::kIsMx ? 1 : 2;
  static constexpr int kStages = 4;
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
    Sum sums[kDown][kAcross][4]{};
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
        Product::add_step(sums[i], of_x, of_w);
      }
      if (!Product::kIsMx || step + 1 < segment_end) return;
      segment_end += segment;
      for_each_sum(sums, [&](int i, int j, int part) {
        totals[i][j][part] += static_cast<float>(sums[i][j][part]);
        sums[i][j][part] = 0;
      });
    };
    pipeline<kStages>(this->steps(), fill, use);

    for_each_sum(sums, [&](int i, int j, int part) {
      totals[i][j][part] += static_cast<float>(Product::exact(sums[i][j][part]));
    });
    finish_sums(totals, this->epilogue, *this, this->target(row, col, kSide, kSide), top, left, 0);
  }
};

template <QuantFormat kX>
void multiply_as(const Device& device, const Codes& x, const Codes& w, const Matrix& out,
                 const ConstVector& bias) {
  using Product = CodeProduct<kX>;
  const Product product{CodeRows<kX>(x),
                        CodeRows<Product::kW>(w),
                        {out.data, out.row_stride, out.col_stride},
                        {.out_type = out.dtype, .bias = bias}};
  if (out.rows <= kFewRows ||
      (!Product::kIsMx && x.cols > kLongestChain * kBlocksInStep * kMxBlock)) {
    using Body = Streaming<kX>;
    const int64_t row_tiles = ceil_div(out.rows, Body::kRows);
    const int64_t tiles = row_tiles * ceil_div(out.cols, Body::kCols);
    return launch_persistent(device, tiles, Body::kSharedBytes, Body{product, row_tiles, tiles});
  }
  using Body = Tiled<kX>;
  constexpr int64_t kGroup = 16;
  const TileGrid grid{ceil_div(out.rows, Body::kSide), ceil_div(out.cols, Body::kSide),
                      TileOrder::panel, kGroup};
  launch_persistent(device, grid.rows * grid.cols, Body::kSharedBytes, Body{product, grid});
}

}  // namespace

void multiply_codes(const Device& device, QuantFormat x_format, const Codes& x, const Codes& w,
                    const Matrix& out, const ConstVector& bias) {
  if (x_format == QuantFormat::int4) return multiply_as<QuantFormat::int4>(device, x, w, out, bias);
  if (x_format == QuantFormat::int8) return multiply_as<QuantFormat::int8>(device, x, w, out, bias);
  multiply_as<QuantFormat::mxfp4>(device, x, w, out, bias);
}

}  // namespace slantile::cuda
