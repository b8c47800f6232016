// The Hopper kernel of x @ w^T for integer codes. It computes the transpose, so that the weights
// are the operand that `wgmma` takes from registers, where they are unpacked, and so that few rows
// of `x` waste few multiplications. One warp loads, and three unpack `x` where it lies in shared
// memory.
//
// Each 32 values of K become their even ones and then their odd ones, in both operands.
#include "cuda/hopper/roles.hpp"
#include "cuda/quant/fragments.hpp"

namespace slantile::cuda {
namespace {

/// The bytes of a step of one row of 4-bit codes.
constexpr int kStepBytes = kQuantStepDepth / 2;
/// The words of a step of one strip of packed weights.
constexpr int kStripWords = kBlockWidth * kStepBytes / 4;

/// Where TMA's swizzle puts a chunk, in lines of kChunks.
template <int kChunks>
SLANTILE_DEVICE Shared swizzled(int line, int chunk) {
  return 16 * (line * kChunks + (chunk ^ (line * kChunks / 8 & (kChunks - 1))));
}

template <size_t kIndex, QuantFormat kX>
struct HopperQuantGemm : QuantOperands<kX, QuantFormat::int4> {
  using Operands = QuantOperands<kX, QuantFormat::int4>;
  using XBlock = CodeBlock<kX>;

  static constexpr HopperTile kTile = kHopperQuantTiles[kIndex];
  static constexpr int kRows = kTile.rows;
  static constexpr int kCols = kTile.cols;
  static constexpr int kStages = kTile.stages;
  static constexpr int kSteps = kTile.steps;
  static constexpr int kGroups = kTile.groups;
  static constexpr int kWarps = kGroups * kGroupWarps;
  /// A warp multiplies this many strips of 16 rows of `w`.
  static constexpr int kStrips = kCols / 16 / kWarps;
  static constexpr int kMostThreads = kTile.threads();
  static constexpr int kResidentBlocks = kTile.resident_blocks();

  static constexpr Shared kW = kRows * kLineBytes;
  static constexpr Shared kXBytes = kRows * kStepBytes * XBlock::kChunks;
  /// The codes of `x` end where its unpacked values will.
  static constexpr Shared kCodes = kW - kXBytes;
  static constexpr Shared kPartBytes = kW + kCols * kStepBytes;
  /// A stage has a part for each of its steps. Those past the end of K have zeros for weights.
  static constexpr Shared kStageBytes = kSteps * kPartBytes;
  static constexpr Shared kResults = kStages * kStageBytes;
  static constexpr Shared kResultBytes = kRows * kStrips * 32;
  static constexpr Shared kLoaded = kResults + kWarps * kResultBytes;
  static constexpr Shared kUnpacked = kLoaded + kStages * 8;
  static constexpr Shared kEmpty = kUnpacked + kStages * 8;
  static constexpr int kSharedBytes = kEmpty + kStages * 8;
  static_assert(kResidentBlocks * (kSharedBytes + 1024) <= 228 * 1024);

  using Accumulators = int32_t[kStrips][kRows / 8][4];
  using Results = float[kStrips][kRows / 8][4];

  TensorMap x_map;
  TensorMap w_map;
  TensorMap out_map;  ///< for 16-bit results
  BasicTileGrid<int> grid;
  int step_count;
  uint32_t x_bytes;  ///< of a box

  SLANTILE_DEVICE void run() const {
    if (thread_index() < kStages) {
      init_barrier(kLoaded + 8 * thread_index(), 1);
      init_barrier(kUnpacked + 8 * thread_index(), 1);
      init_barrier(kEmpty + 8 * thread_index(), kWarps);
    }
    if (thread_index() == kWarpLanes) {
      prefetch(x_map);
      prefetch(w_map);
    }
    sync_block();
    take_roles<kGroups>(
        [&](int warp) {
          if (warp > 0) return unpack(warp - 1);
          if (lane_index() == 0) load();
        },
        [&](int warp) { multiply(warp); });
  }

 private:
  template <class Visit>
  SLANTILE_DEVICE void for_each_tile(const Visit& visit) const {
    const int first = static_cast<int>(block_index());
    SLANTILE_ROLLED
    for (int number = first; number < grid.rows * grid.cols;
         number += static_cast<int>(block_count())) {
      const auto at = grid.at(number);
      if (number == first) follow_earlier_kernels();
      visit(at.row * kRows, at.col * kCols);
    }
  }

  SLANTILE_DEVICE void load() const {
    Turn turn;
    for_each_tile([&](int row, int col) {
      SLANTILE_ROLLED
      for (int step = 0; step < step_count; step += kSteps, turn.advance(kStages)) {
        const Shared loaded = kLoaded + 8 * turn.stage;
        await(kEmpty + 8 * turn.stage, turn.parity ^ 1);
        arrive_and_expect(loaded, kSteps * (kPartBytes - kW + x_bytes));
        SLANTILE_UNROLLED
        for (int i = 0; i < kSteps; ++i) {
          const Shared part = turn.stage * kStageBytes + i * kPartBytes;
          const int byte = (step + i) * kStepBytes;
          load_box(
              part + kW, w_map,
              this->w.is_packed ? Corner{(step + i) * kStripWords, col / 16} : Corner{byte, col},
              loaded);
          load_box(part + kCodes, x_map, {byte * XBlock::kChunks, row}, loaded);
        }
      }
    });
  }

  /// A stage always falls to the same warp, which therefore misses no phase of its barrier.
  SLANTILE_DEVICE void unpack(int warp) const {
    Turn turn;
    for_each_tile([&](int /*row*/, int /*col*/) {
      SLANTILE_ROLLED
      for (int step = 0; step < step_count; step += kSteps, turn.advance(kStages)) {
        if (turn.stage % (kGroupWarps - 1) != warp) continue;
        await(kLoaded + 8 * turn.stage, turn.parity);
        SLANTILE_UNROLLED
        for (int i = 0; i < kSteps; ++i) unpack_part(turn.stage * kStageBytes + i * kPartBytes);
        publish_stores();
        sync_warp();
        if (lane_index() == 0) arrive(kUnpacked + 8 * turn.stage);
      }
    });
  }

  /// Rows go in order, so the values never reach codes that are still to be read.
  SLANTILE_DEVICE static void unpack_part(Shared part) {
    constexpr int kAtOnce = kRows < 32 ? kRows / 8 : 4;
    const int row = lane_index() / 4;
    const int block = lane_index() % 4;
    SLANTILE_UNROLLED
    for (int top = 0; top < kRows; top += 8 * kAtOnce) {
      XBlock codes[kAtOnce];
      SLANTILE_UNROLLED
      for (int i = 0; i < kAtOnce * XBlock::kChunks; ++i) {
        constexpr int kChunks = kBlocksInStep * XBlock::kChunks;
        const int half = i % XBlock::kChunks;
        codes[i / XBlock::kChunks].chunks[half] = load_shared<Chunk>(
            part + kCodes + swizzled<kChunks>(row, block * XBlock::kChunks + half) +
            (top + i / XBlock::kChunks * 8) * kChunks * 16);
      }
      sync_warp();
      SLANTILE_UNROLLED
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        Chunk values;
        SLANTILE_UNROLLED
        for (int word = 0; word < 4; ++word) values.at[word] = codes[i / 2].slice(word).at[i % 2];
        store_shared(part + chunk_at(row, 2 * block + i % 2) + (top + i / 2 * 8) * kLineBytes,
                     values);
      }
    }
  }

  /// The operands of a step's `wgmma`, from the warp's strips of `w` at `from`.
  SLANTILE_DEVICE void load_weights(Chunk (&to)[kStrips][kBlocksInStep], Shared from) const {
    constexpr int kStripBytes = 4 * kStripWords;
    const int lane = lane_index();
    // Each has word t of rows g and g + 8, for one block and then for the next.
    CodeBlock<QuantFormat::int4> codes[2 * kStrips];
    if (this->w.is_packed) {
      SLANTILE_UNROLLED
      for (int i = 0; i < 8 * kStrips; ++i) {
        codes[i / 4].chunks[0].at[i % 4] =
            load_shared<uint32_t>(from + lane % 4 * 64 + lane / 4 * 4 + i / 2 * 256 + i % 2 * 32);
      }
    } else {
      SLANTILE_UNROLLED
      for (int i = 0; i < 2 * kStrips; ++i) {
        codes[i].chunks[0] = load_matrices<false>(
            from + swizzled<4>(lane % 16, i % 2 * 2 + lane / 16) + i / 2 * kStripBytes);
      }
    }
    SLANTILE_UNROLLED
    for (int i = 0; i < kStrips * kBlocksInStep; ++i) {
      const Words<2> upper = codes[i / 2].slice(i % 2 * 2);
      const Words<2> lower = codes[i / 2].slice(i % 2 * 2 + 1);
      to[i / 4][i % 4] = {{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}};
    }
  }

  SLANTILE_DEVICE void multiply(int warp) const {
    Turn turn;
    for_each_tile([&](int row, int col) {
      const int left = col + warp * kStrips * 16;
      const Factors factors = factors_at(row, left);
      Accumulators acc{};
      pin(acc);
      SLANTILE_ROLLED
      for (int step = 0; step < step_count; step += kSteps, turn.advance(kStages)) {
        const Shared stage = turn.stage * kStageBytes;
        Chunk weights[kSteps][kStrips][kBlocksInStep];
        await(kLoaded + 8 * turn.stage, turn.parity);
        SLANTILE_UNROLLED
        for (int i = 0; i < kSteps; ++i)
          load_weights(weights[i], stage + i * kPartBytes + kW + warp * kStrips * 16 * kStepBytes);
        await(kUnpacked + 8 * turn.stage, turn.parity);
        sync_warp();
        pin(weights);
        begin_wgmmas();
        SLANTILE_UNROLLED
        for (int i = 0; i < kSteps * kBlocksInStep * kStrips; ++i) {
          const int part = i / kStrips / kBlocksInStep;
          const int block = i / kStrips % kBlocksInStep;
          wgmma(int8_t{}, acc[i % kStrips], weights[part][i % kStrips][block],
                StagedOperand<>{stage + part * kPartBytes}, block, true);
        }
        commit_wgmmas();
        // The other warp group has the tensor cores while this one unpacks its next weights.
        wait_wgmmas<0>();
        if (lane_index() == 0) arrive(kEmpty + 8 * turn.stage);
      }
      pin(acc);
      Results results;
      scale(results, acc, factors);
      const Shared room = kResults + warp * kResultBytes;
      const DType type = this->epilogue.out_type;
      if (type == DType::f32) return store_floats(results, row, left);
      if (type == DType::f16) return store_halves(F16{}, results, room, row, left);
      store_halves(Bf16{}, results, room, row, left);
    });
    if (lane_index() == 0) wait_box_stores();
  }

  /// What a lane fetches for the epilogue, long before it.
  struct Factors {
    float of_rows[(kRows + 31) / 32];  ///< of every 32nd row from the lane's number on
    float of_cols[kStrips][2];
    float bias[kStrips][2];
  };

  SLANTILE_DEVICE Factors factors_at(int row, int left) const {
    const ConstVector& bias = this->epilogue.bias;
    Factors factors;
    SLANTILE_UNROLLED
    for (int i = 0; i < kRows; i += kWarpLanes)
      factors.of_rows[i / 32] = this->of_row(smaller(row + i + lane_index(), this->x.rows - 1));
    SLANTILE_UNROLLED
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int64_t col = smaller(left + 8 * i + lane_index() / 4, this->w.rows - 1);
      factors.of_cols[i / 2][i % 2] = this->of_col(col);
      factors.bias[i / 2][i % 2] =
          bias.data != nullptr ? load_value(bias.dtype, bias.data + col * bias.stride) : 0;
    }
    return factors;
  }

  SLANTILE_DEVICE static void scale(Results& to, const Accumulators& acc, const Factors& factors) {
    const int first = opaque(lane_index()) % 4 * 2;
    SLANTILE_UNROLLED
    for (int row = 0; row < kRows / 4; ++row) {
      const int j = row / 2;
      const float of_row = shuffle(factors.of_rows[j / 4], first + j % 4 * 8 + row % 2);
      SLANTILE_UNROLLED
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int part = i % 2 * 2 + row % 2;
        to[i / 2][j][part] = fused(of_row * factors.of_cols[i / 2][i % 2],
                                   static_cast<float>(Operands::exact(acc[i / 2][j][part])),
                                   factors.bias[i / 2][i % 2]);
      }
    }
  }

  SLANTILE_DEVICE void store_floats(const Results& results, int top, int left) const {
    const Output& out = this->out;
    const int lane = opaque(lane_index());
    const int row = top + lane % 4 * 2;
    const int col = left + lane / 4;
    const int rows = within(this->x.rows - row, kRows);
    const int cols = within(this->w.rows - col, kCols);
    std::byte* to = out.data + (row * out.row_stride + int64_t{col} * 4);
    SLANTILE_UNROLLED
    for (int j = 0; j < kRows / 8; ++j, to += 8 * out.row_stride) {
      SLANTILE_UNROLLED
      for (int i = 0; i < 4 * kStrips; ++i) {
        if (8 * j + i % 2 < rows && i / 2 * 8 < cols)
          store_global(to + (i % 2 * out.row_stride + i / 2 * 32), results[i / 4][j][i % 4]);
      }
    }
  }

  template <class Format>
  SLANTILE_DEVICE void store_halves(Format format, const Results& results, Shared room, int top,
                                    int left) const {
    const int lane = opaque(lane_index());
    if (lane == 0) wait_box_stores();
    sync_warp();
    SLANTILE_UNROLLED
    for (int j = 0; j < kRows / 8; j += 2) {
      SLANTILE_UNROLLED
      for (int i = 0; i < kStrips; ++i) {
        const Shared place = swizzled<2 * kStrips>(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2);
        store_matrices<true>(room + place + 8 * j * kStrips * 32,
                             rounded(format, results[i][j], results[i][j + 1]));
      }
    }
    publish_stores();
    sync_warp();
    if (lane == 0) store_box(out_map, {left, top}, room);
  }
};

template <QuantFormat kX>
void launch_for(const Device& device, const Plan& plan, const QuantRows& x, const QuantRows& w,
                const Matrix& out, const ConstVector& bias) {
  constexpr int kChunks = CodeBlock<kX>::kChunks;
  const QuantOperands<kX, QuantFormat::int4> operands{CodeRows<kX>(x),
                                                      CodeRows<QuantFormat::int4>(w),
                                                      {out.data, out.row_stride, out.col_stride},
                                                      {.out_type = out.dtype, .bias = bias}};
  const auto count = [](int64_t size, int64_t each) {
    return static_cast<int>(ceil_div(size, each));
  };
  const BasicTileGrid<int> grid{count(out.rows, plan.tile_m), count(out.cols, plan.tile_n),
                                plan.order, static_cast<int>(smaller(plan.group, kLongestTmaAxis))};
  with_tile(kHopperQuantTiles, plan, [&](auto index) {
    using Body = HopperQuantGemm<decltype(index)::value, kX>;
    const int rows = box_lines(x.rows, Body::kRows);
    const CodeArray& codes = w.codes;
    const TensorMap x_map =
        map_of({x.codes.data, 1, x.cols * kChunks / 2, x.rows, x.codes.row_stride},
               {kStepBytes * kChunks, rows});
    const TensorMap w_map = w.is_packed
                                ? map_of({codes.data, 4, codes.strip_stride / 4,
                                          ceil_div(w.rows, 16), codes.strip_stride},
                                         {kStripWords, Body::kCols / 16, false})
                                : map_of({codes.data, 1, w.cols / 2, w.rows, codes.row_stride},
                                         {kStepBytes, Body::kCols});
    const TensorMap out_map = out.dtype == DType::f32
                                  ? TensorMap{}
                                  : map_of({out.data, 2, out.cols, out.rows, out.row_stride},
                                           {16 * Body::kStrips, Body::kRows});
    launch_tiles(device, Body::kTile, grid.rows * grid.cols, Body::kSharedBytes,
                 Body{operands, x_map, w_map, out_map, grid, count(x.cols, kQuantStepDepth),
                      static_cast<uint32_t>(rows * kStepBytes * kChunks)});
  });
}

}  // namespace

bool suits_hopper(FormatPair formats, const QuantRows& x, const QuantRows& w, const Matrix& out) {
  const auto is_plain = [](const QuantRows& q, int64_t bytes) {
    return q.codes.step == 1 && is_aligned(16, q.codes.data) &&
           (q.rows == 1 || is_tma_stride(q.codes.row_stride, bytes));
  };
  const int64_t size = size_of(out.dtype);
  const bool is_stored = out.dtype == DType::f32
                             ? is_aligned(4, out.data, out.row_stride)
                             : is_aligned(16, out.data, 2 * out.cols) &&
                                   (out.rows == 1 || is_tma_stride(out.row_stride, 2 * out.cols));
  return formats.w == QuantFormat::int4 && !out.empty() && out.rows < kLongestTmaAxis &&
         out.cols < kLongestTmaAxis && x.cols > 0 && x.cols % kMxBlock == 0 &&
         x.cols <= kLongestChain * kQuantStepDepth && is_plain(x, code_cols(formats.x, x.cols)) &&
         (w.is_packed ? is_aligned(16, w.codes.data) : is_plain(w, w.cols / 2)) &&
         out.col_stride == size && is_stored;
}

void launch_hopper_quant_matmul(const Device& device, const Plan& plan, QuantFormat x_format,
                                const QuantRows& x, const QuantRows& w, const Matrix& out,
                                const ConstVector& bias) {
  if (x_format == QuantFormat::int8)
    return launch_for<QuantFormat::int8>(device, plan, x, w, out, bias);
  launch_for<QuantFormat::int4>(device, plan, x, w, out, bias);
}

}  // namespace slantile::cuda
