// The Hopper matmul kernel: CUTLASS's main loop (TMA loads, wgmma) between our schedule and our
// epilogue. In each block one warp loads and two warp groups multiply a 128 x 256 tile. Two blocks
// form a cluster, one above the other, and each loads half of their `b` for both.
#include <cute/tensor.hpp>
// CUTLASS's headers need CuTe's first; this comment keeps the formatter from sorting them.
#include <cutlass/arch/reg_reconfig.h>

#include <cutlass/gemm/collective/collective_builder.hpp>

#include "cuda/gemm/epilogue.hpp"

namespace slantile::cuda {
namespace {

constexpr int kTileRows = kHopperTile / 2;
constexpr int kTileCols = kHopperTile;
constexpr int kTileDepth = 64;
constexpr int kStages = 4;
constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;

// A block of 384 threads starts with 168 registers each. The loader's warp group gives up some of
// its own to the two that multiply.
constexpr int kLoaderRegisters = 56;
constexpr int kMultiplierRegisters = 224;

using BlockTile = cute::Shape<cute::Int<kTileRows>, cute::Int<kTileCols>, cute::Int<kTileDepth>>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

template <class Element, bool kBAlongDepth>
using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor, 8,
    Element,
    std::conditional_t<kBAlongDepth, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>, 8,
    float, BlockTile, Cluster, cutlass::gemm::collective::StageCount<kStages>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

template <class Loop>
struct Hopper {
  using Pipeline = typename Loop::MainloopPipeline;
  using State = typename Loop::PipelineState;

  // The stages come first, where the 1024-byte alignment that their swizzle needs is certain.
  static constexpr Shared kPatches = sizeof(typename Loop::TensorStorage);
  static constexpr Shared kBarriers = kPatches + 8 * Patch<64>::kBytes;
  static constexpr int kSharedBytes = kBarriers + sizeof(typename Loop::PipelineStorage);
  static_assert(kPatches % 128 == 0 && kSharedBytes <= 227 * 1024);

  /// Whether CuTe holds a thread's accumulators as `run_epilogue` expects: 16 rows for each warp,
  /// in blocks of eight columns laid out as `mma` lays them out.
  static constexpr bool has_expected_layout() {
    constexpr auto kPlaces = decltype(typename Loop::TiledMma{}.get_layoutC_TV()){};
    for (const int thread : {0, 1, 6, 37, 127, 128, 202, 255}) {
      for (int i = 0; i < kTileCols / 2; ++i) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + i % 4 / 2 * 8;
        const int col = i / 4 * 8 + thread % 4 * 2 + i % 2;
        if (kPlaces(thread, i) != row + col * kTileRows) return false;
      }
    }
    return true;
  }

  typename Loop::Params loop;
  TileGrid grid;
  int rows;
  int cols;
  int depth;
  int entries;
  Output out;
  int64_t out_stride;
  Epilogue epilogue;

  SLANTILE_DEVICE void run() const {
    static_assert(has_expected_layout());
    const int group = cutlass::canonical_warp_group_idx();
    const bool is_loader = cutlass::canonical_warp_idx_sync() == 0;
    if (is_loader && cute::elect_one_sync()) Loop::prefetch_tma_descriptors(loop);

    typename Pipeline::Params roles;
    if (is_loader) roles.role = Pipeline::ThreadCategory::Producer;
    if (group > 0) roles.role = Pipeline::ThreadCategory::Consumer;
    roles.is_leader = thread_index() % kGroupThreads == 0;
    roles.num_consumers = 2 * kGroupThreads;
    roles.transaction_bytes = loop.tma_transaction_bytes;
    Pipeline pipeline(
        *reinterpret_cast<typename Loop::PipelineStorage*>(shared_memory() + kBarriers), roles,
        Cluster{});
    // Each block signals the other's barriers, which must exist by then.
    cute::cluster_sync();

    if (group == 0) {
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (is_loader) load(pipeline);
    } else {
      cutlass::arch::warpgroup_reg_alloc<kMultiplierRegisters>();
      multiply(pipeline);
    }
  }

 private:
  SLANTILE_DEVICE static typename Loop::TensorStorage& stages() {
    return *reinterpret_cast<typename Loop::TensorStorage*>(shared_memory());
  }

  [[nodiscard]] SLANTILE_DEVICE int steps() const { return (depth + kTileDepth - 1) / kTileDepth; }

  /// Both blocks of a cluster take every turn. TMA gives zeros to one that lies below the matrix.
  template <class Visit>
  SLANTILE_DEVICE void for_each_tile(const Visit& visit) const {
    const int tiles = static_cast<int>(grid.rows * grid.cols);
    const int clusters = static_cast<int>(block_count() / 2);
    SLANTILE_ROLLED
    for (int turn = static_cast<int>(block_index() / 2); turn < tiles * entries; turn += clusters) {
      const TilePosition at = grid.at(turn % tiles);
      visit(static_cast<int>(2 * at.row + cute::block_rank_in_cluster()), static_cast<int>(at.col),
            turn / tiles);
    }
  }

  SLANTILE_DEVICE void load(Pipeline& pipeline) const {
    Loop main_loop;
    const auto inputs = main_loop.load_init(cute::make_shape(rows, cols, depth, entries), loop);
    const auto all_steps = cute::shape<3>(cute::get<0>(inputs));
    State state = cutlass::make_producer_start_state<Pipeline>();
    for_each_tile([&](int row, int col, int entry) {
      main_loop.load(loop, pipeline, state, inputs, cute::make_coord(row, col, cute::_, entry),
                     cute::make_coord_iterator(all_steps), steps(), lane_index(),
                     cute::block_rank_in_cluster(), stages());
      state.advance(steps());
    });
    // This wait keeps the block alive while the other may still signal it.
    main_loop.load_tail(pipeline, state);
  }

  SLANTILE_DEVICE void multiply(Pipeline& pipeline) const {
    constexpr int kFirstWarp = kGroupThreads / kWarpLanes;
    Loop main_loop;
    State state;
    for_each_tile([&](int row, int col, int entry) {
      auto fragment =
          cute::partition_fragment_C(typename Loop::TiledMma{}, cute::take<0, 2>(BlockTile{}));
      main_loop.mma(pipeline, state, fragment, steps(), thread_index() - kGroupThreads, stages(),
                    loop);
      main_loop.mma_tail(pipeline, state, steps());
      // wgmma has only now written the accumulators, which the compiler cannot know.
      cute::warpgroup_fence_operand(fragment);
      state.advance(steps());

      float acc[1][kTileCols / 8][4];
      for_each_accumulator(
          acc, [&](int /*i*/, int j, int part) { acc[0][j][part] = fragment(4 * j + part); });
      const Target target{{out.data + entry * out_stride, out.row_stride, out.col_stride},
                          row * kTileRows,
                          col * kTileCols,
                          nullptr,
                          within(rows - row * kTileRows, kTileRows),
                          within(cols - col * kTileCols, kTileCols)};
      run_epilogue(acc, epilogue, AlphaFactors{epilogue.alpha}, target,
                   16 * (warp_index() - kFirstWarp), 0, kPatches - kFirstWarp * Patch<64>::kBytes);
    });
  }
};

template <class Loop>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    enter_hopper(const __grid_constant__ Hopper<Loop> body) {
  body.run();
}

template <class Element, bool kBAlongDepth>
void run(const Device& device, const GemmBatch& batch, const Epilogue& epilogue) {
  using Loop = MainLoop<Element, kBAlongDepth>;
  const Entry& first = batch.first;
  const auto shape = cute::make_shape(static_cast<int>(first.rows), static_cast<int>(first.cols),
                                      static_cast<int>(first.depth), static_cast<int>(batch.count));
  typename Loop::Arguments operands{reinterpret_cast<const Element*>(first.a.data),
                                    {},
                                    reinterpret_cast<const Element*>(first.b.data),
                                    {}};
  // An operand of one line has no stride, but TMA wants one.
  const auto stride_of = [](const Operand& operand, int64_t length) {
    return operand.line_stride != 0 ? operand.line_stride / 2 : round_up(length, 8);
  };
  cute::get<0>(operands.dA) = stride_of(first.a, first.depth);
  cute::get<kBAlongDepth ? 0 : 1>(operands.dB) =
      stride_of(first.b, kBAlongDepth ? first.depth : first.cols);
  cute::get<2>(operands.dA) = batch.count > 1 ? batch.a_strides.offset(1) / 2 : 0;
  cute::get<2>(operands.dB) = batch.count > 1 ? batch.b_strides.offset(1) / 2 : 0;

  const TileGrid grid{ceil_div(first.rows, kHopperTile), ceil_div(first.cols, kHopperTile),
                      batch.order, batch.group};
  const Hopper<Loop> body{Loop::to_underlying_arguments(shape, operands, nullptr),
                          grid,
                          cute::get<0>(shape),
                          cute::get<1>(shape),
                          cute::get<2>(shape),
                          cute::get<3>(shape),
                          first.out,
                          batch.out_strides.offset(1),
                          epilogue};
  const int64_t clusters =
      smaller(grid.rows * grid.cols * batch.count, device.gpu().multiprocessors / 2);
  device.launch(reinterpret_cast<const void*>(&enter_hopper<Loop>),
                {2 * clusters, kThreads, Hopper<Loop>::kSharedBytes}, &body, sizeof body);
}

}  // namespace

bool has_hopper_kernel() { return true; }

void launch_hopper_gemm(const Device& device, DType dtype, const GemmBatch& batch,
                        const Epilogue& epilogue) {
  const auto run_as = [&]<class Element>(Element /*type*/) {
    if (batch.first.b.along_depth) return run<Element, true>(device, batch, epilogue);
    run<Element, false>(device, batch, epilogue);
  };
  if (dtype == DType::f16) return run_as(cutlass::half_t{});
  run_as(cutlass::bfloat16_t{});
}

}  // namespace slantile::cuda
