// The Hopper matmul kernel, for dense, masked and grouped batches. One warp finds the tiles and
// loads them, three zero the padding, and each further warp group multiplies 64 rows. The two
// blocks of a cluster lie one above the other, and each loads half of their `b` for both.
#include "cuda/gemm/padding.hpp"
#include "cuda/hopper/deferred_store.hpp"
#include "cuda/hopper/roles.hpp"

namespace slantile::cuda {
namespace {

template <size_t kIndex, class Format, bool kBAcross>
struct HopperGemm {
  static constexpr HopperTile kTile = kHopperTiles[kIndex];
  static constexpr int kBlocks = kTile.blocks;
  static constexpr int kRows = kTile.rows / kBlocks;
  static constexpr int kCols = kTile.cols;
  /// A block that has its multiprocessor to itself can take the stages of a second one.
  static constexpr int kMostStages = kTile.stages * kTile.resident_blocks();
  static constexpr int kGroups = kTile.groups;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kMostThreads = kTile.threads();
  static constexpr int kResidentBlocks = kTile.resident_blocks();
  static_assert(kRows == 16 * kWarps);

  /// A block's tile. It travels with the tile's first stage, and has no entry after the last tile.
  struct alignas(16) Place {
    int entry;
    int row;
    int col;
    int rows;
  };

  static constexpr Shared kB = kRows * kLineBytes;
  static constexpr Shared kStageBytes = kB + kCols * kLineBytes;
  // Each warp's patch comes first.
  static constexpr Shared kPlaces = kWarps * Patch<64>::kBytes;
  static constexpr Shared kFull = kPlaces + kMostStages * sizeof(Place);
  static constexpr Shared kEmpty = kFull + kMostStages * 8;
  static constexpr Shared kRing = round_up(kEmpty + kMostStages * 8, 1024);
  static_assert(kResidentBlocks * (kRing + kTile.stages * kStageBytes + 1024) <= 228 * 1024);

  TensorMap a;
  TensorMap b;
  GemmBatch batch;
  Epilogue epilogue;
  int stages;
  int steps;
  uint32_t a_bytes;       ///< of a box
  int64_t padding_share;  ///< 0 if no padding is zeroed
  bool defers_stores;

  SLANTILE_DEVICE void run() const {
    if (thread_index() < stages) {
      init_barrier(kFull + 8 * thread_index(), 1);
      init_barrier(kEmpty + 8 * thread_index(), kBlocks * kWarps);
    }
    if (thread_index() == kWarpLanes) {
      prefetch(a);
      prefetch(b);
    }
    kBlocks > 1 ? sync_cluster() : sync_block();
    // A block must outlive the other's arrivals at its barriers.
    const auto leave = [] {
      if (kBlocks > 1) sync_cluster();
    };
    take_roles<kGroups>(
        [&](int warp) {
          if (warp == 0) {
            load();
          } else if (padding_share > 0) {
            follow_earlier_kernels();
            zero_padding<kGroupWarps - 1>(batch, {}, padding_share, operand_size(epilogue.out_type),
                                          warp - 1);
          }
          leave();
        },
        [&](int warp) {
          follow_earlier_kernels();
          defers_stores ? multiply<true>(warp) : multiply<false>(warp);
          leave();
        });
  }

 private:
  SLANTILE_DEVICE static int block_in_cluster() {
    return static_cast<int>(block_index() % kBlocks);
  }

  SLANTILE_DEVICE Place place_of(int number, TileCursor<int>& cursor) const {
    const auto found = find_tile<kBlocks * kRows, kCols>(batch, number, cursor);
    if (found.rows == 0) return {-1, 0, 0, 0};
    const int above = block_in_cluster() * kRows;
    return {cursor.entry, found.row + above, found.col, within(found.rows - above, kRows)};
  }

  SLANTILE_DEVICE void load() const {
    const int first = static_cast<int>(block_index() / kBlocks);
    Turn turn;
    TileCursor<int> cursor{};
    // Without lengths to read, the first tile is found while the last kernel still runs.
    if (!batch.is_uniform()) follow_earlier_kernels();
    SLANTILE_ROLLED
    for (int number = first;; number += static_cast<int>(block_count() / kBlocks)) {
      const Place place = place_of(number, cursor);
      if (number == first) follow_earlier_kernels();
      if (lane_index() == 0) load_tile(place, turn);
      sync_warp();
      if (place.entry < 0) return;
    }
  }

  SLANTILE_DEVICE void load_tile(const Place& place, Turn& turn) const {
    constexpr int kOwnPanels = kCols / 64 / kBlocks;
    const int groups = (place.rows + 63) / 64;
    const int of_a = batch.a_strides.offset(1) != 0 ? place.entry : 0;
    const int of_b = batch.b_strides.offset(1) != 0 ? place.entry : 0;
    SLANTILE_ROLLED
    for (int k = 0; k < steps * kStepDepth; k += kStepDepth, turn.advance(stages)) {
      const Shared full = kFull + 8 * turn.stage;
      const Shared stage = kRing + turn.stage * kStageBytes;
      await(kEmpty + 8 * turn.stage, turn.parity ^ 1);
      if (k == 0) store_shared(kPlaces + turn.stage * sizeof(Place), place);
      if (place.entry < 0) return arrive(full);
      arrive_and_expect(full, kStageBytes - kB + groups * a_bytes);
      SLANTILE_UNROLLED
      for (int i = 0; i < kGroups; ++i) {
        if (i < groups) load_box(stage + i * kPanelBytes, a, {k, place.row + 64 * i, of_a}, full);
      }
      SLANTILE_UNROLLED
      for (int i = 0; i < kOwnPanels; ++i) {
        const int panel = block_in_cluster() * kOwnPanels + i;
        const int col = place.col + 64 * panel;
        const Corner corner = kBAcross ? Corner{col, k, of_b} : Corner{k, col, of_b};
        const Shared to = stage + kB + panel * kPanelBytes;
        kBlocks > 1 ? load_box_for_pair(to, b, corner, full) : load_box(to, b, corner, full);
      }
    }
  }

  /// Only the lane that releases the stage reads it, so the next tile's place cannot come too soon.
  SLANTILE_DEVICE static Place place_in(int stage) {
    const Place p =
        lane_index() == 0 ? load_shared<Place>(kPlaces + stage * sizeof(Place)) : Place{};
    return {uniform(p.entry), uniform(p.row), uniform(p.col), uniform(p.rows)};
  }

  SLANTILE_DEVICE static void release(int stage) {
    if (lane_index() == 0) arrive(kEmpty + 8 * stage);
    if (kBlocks > 1 && lane_index() == 1) arrive(kEmpty + 8 * stage, block_in_cluster() ^ 1);
  }

  /// For a warp group whose rows are all past the valid ones.
  SLANTILE_DEVICE void skip_tile(Turn& turn) const {
    SLANTILE_ROLLED
    for (int step = 0; step < steps; ++step, turn.advance(stages)) {
      await(kFull + 8 * turn.stage, turn.parity);
      sync_warp();
      release(turn.stage);
    }
  }

  template <bool kDefers>
  SLANTILE_DEVICE void multiply(int warp) const {
    const Output& out = batch.first.out;
    DeferredStore<Format, kCols> deferred(warp * Patch<64>::kBytes, out.row_stride);
    Turn turn;
    SLANTILE_ROLLED
    while (true) {
      await(kFull + 8 * turn.stage, turn.parity);
      const Place place = place_in(turn.stage);
      if (place.entry < 0) break;
      if (kGroups > 1 && place.rows <= warp / kGroupWarps * 64) {
        skip_tile(turn);
        continue;
      }
      float acc[1][kCols / 8][4];
      int last_stage = 0;
      int step = 0;
      SLANTILE_ROLLED
      do {
        const Shared stage = kRing + turn.stage * kStageBytes;
        await(kFull + 8 * turn.stage, turn.parity);
        begin_wgmmas();
        SLANTILE_UNROLLED
        for (int slice = 0; slice < 4; ++slice) {
          wgmma(Format{}, acc[0], StagedOperand<>{stage + warp / kGroupWarps * kPanelBytes},
                StagedOperand<kBAcross>{stage + kB}, slice, step > 0 || slice > 0);
        }
        commit_wgmmas();
        wait_wgmmas<1>();
        if (step > 0) release(last_stage);
        last_stage = turn.stage;
        turn.advance(stages);
        if (kDefers) deferred.store_some();
      } while (++step < steps);
      if (kDefers) {
        deferred.store_rest();
        deferred.stage_bias(epilogue.bias, place.col);
      }
      wait_wgmmas<0>();
      pin(acc);
      release(last_stage);

      const Target target{
          {out.data + place.entry * batch.out_strides.strides[2], out.row_stride, out.col_stride},
          place.row,
          place.col,
          nullptr,
          place.rows,
          within(batch.first.cols - place.col, kCols)};
      if (kDefers) {
        deferred.take(acc[0], epilogue.alpha, target.at(16 * warp, 0), target.rows - 16 * warp,
                      target.cols);
      } else {
        run_epilogue(acc, epilogue, AlphaFactors{epilogue.alpha}, target, 16 * warp, 0,
                     Shared{0} - kGroupWarps * Patch<64>::kBytes);
      }
    }
    if (kDefers) deferred.store_rest();
  }
};

Tensor tensor_of(const Operand& x, int64_t outer, int64_t depth, int64_t count, int64_t stride) {
  return {.data = x.data,
          .element_bytes = 2,
          .length = x.along_depth ? depth : outer,
          .lines = x.along_depth ? outer : depth,
          .line_stride = x.line_stride,
          .matrices = stride != 0 ? count : 1,
          .matrix_stride = stride};
}

}  // namespace

void launch_hopper_gemm(const Device& device, const Plan& plan, int64_t tiles, DType dtype,
                        const GemmBatch& batch, const Epilogue& epilogue, bool zeros_padding) {
  const Entry& e = batch.first;
  const Tensor a = tensor_of(e.a, e.rows, e.depth, batch.count, batch.a_strides.offset(1));
  const Tensor b = tensor_of(e.b, e.cols, e.depth, batch.count, batch.b_strides.offset(1));
  const bool defers_stores =
      epilogue.out_type == dtype && is_zero(epilogue.beta) && e.cols % 8 == 0 &&
      e.out.col_stride == 2 &&
      is_aligned(16, e.out.data, e.out.row_stride, batch.out_strides.offset(1));
  with_tile(kHopperTiles, plan, [&](auto index) {
    const auto run = [&]<class Format, bool kBAcross>() {
      using Body = HopperGemm<decltype(index)::value, Format, kBAcross>;
      const int rows = box_lines(e.rows, 64);
      const int steps = static_cast<int>(ceil_div(e.depth, kStepDepth));
      const bool is_alone = tiles <= device.gpu().multiprocessors && steps > 2 * Body::kMostStages;
      const int stages = is_alone ? Body::kMostStages : Body::kTile.stages;
      const int64_t bytes = Body::kRing + stages * Body::kStageBytes;
      const int64_t blocks =
          smaller(tiles, device.gpu().resident_blocks(bytes, Body::kResidentBlocks));
      launch_tiles(device, Body::kTile, tiles, bytes,
                   Body{map_of(a, {kStepDepth, rows}), map_of(b, {kStepDepth, 64}), batch, epilogue,
                        stages, steps, static_cast<uint32_t>(rows * kLineBytes),
                        zeros_padding ? padding_share(batch, e.rows, blocks, kGroupWarps - 1) : 0,
                        defers_stores});
    };
    const auto run_as = [&]<class Format>(Format /*format*/) {
      if (e.b.along_depth) return run.template operator()<Format, false>();
      run.template operator()<Format, true>();
    };
    dtype == DType::f16 ? run_as(F16{}) : run_as(Bf16{});
  });
}

}  // namespace slantile::cuda
