#include "cpu/gemm/gemm.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/gemm/prefetch_list.hpp"
#include "schedule/tail.hpp"

namespace slantile::cpu {
namespace {

constexpr int64_t kSumBytes = 4;

/// With fewer rows, the microkernel has time to prefetch only `b`.
constexpr int64_t kRowsToLookFar = 48;

/// The sizes of the parts of a worker's scratch.
struct Workspace {
  Workspace(const Plan& plan, const KernelShape& shape)
      : block_m(std::min(plan.block_m, plan.tile_m)),
        block_n(round_up(std::min(plan.block_n, plan.tile_n), shape.panel_cols)),
        blocks_of_k(ceil_div(plan.block_k, shape.block_depth * shape.k_unit)) {
    const int64_t tile_n = round_up(plan.tile_n, block_n);
    a_bytes = round_up(block_m * blocks_of_k * shape.a_row_bytes, kCacheLine);
    // Packed `b` is kept only if a further block of rows will use it.
    b_bytes = (plan.tile_m > block_m ? blocks_of_k * tile_n : block_n) * shape.b_col_bytes;
    sums_bytes = plan.tile_m * tile_n * kSumBytes;
  }

  [[nodiscard]] int64_t bytes() const { return kLinesBytes + a_bytes + b_bytes + sums_bytes; }

  static constexpr int64_t kLinesBytes = 4 * LineList::kBytes;
  int64_t block_m;
  int64_t block_n;
  int64_t blocks_of_k;
  int64_t a_bytes;
  int64_t b_bytes;
  int64_t sums_bytes;
};

/// One worker's pass over one tile.
class TileRun {
 public:
  TileRun(const Product& product, const KernelShape& shape, const Workspace& space,
          std::byte* scratch, const Tile& tile)
      : product_(product),
        shape_(shape),
        space_(space),
        a_lines_(scratch),
        b_lines_(scratch + LineList::kBytes),
        packed_lines_(scratch + 2 * LineList::kBytes),
        out_lines_(scratch + 3 * LineList::kBytes),
        packed_a_(scratch + Workspace::kLinesBytes),
        packed_b_(packed_a_ + space.a_bytes),
        sums_(packed_b_ + space.b_bytes),
        tile_(tile),
        b_(product.b_of(*tile.segment)),
        all_k_{0, tile.segment->depth},
        pass_depth_(space.blocks_of_k * shape.block_depth) {
    // A short tile spends its room on depth, unless that would walk across the rows of `b`.
    if (b_.blocked != Blocked::none || b_.col_stride != size_of(b_.dtype)) {
      pass_depth_ *= std::max<int64_t>(space.block_m / tile.rows.size(), 1);
    }
  }

  void run(bool may_stream) {
    if (all_k_.empty()) return finish_empty_sums();
    const int64_t most_rows = std::min(shape_.stream_rows, space_.block_m);
    if (may_stream && tile_.rows.size() <= most_rows && product_.can_stream(b_)) {
      const int64_t split = tile_.cols.end - tile_.cols.size() % kStreamCols;
      if (split > tile_.cols.begin) run_stream({tile_.cols.begin, split});
      tile_.cols.begin = split;
    }
    if (!tile_.cols.empty()) run_blocks();
  }

 private:
  [[nodiscard]] ConstMatrix b_block(Range depth, Range cols) const {
    return b_.block(depth.begin, cols.begin, depth.size(), cols.size());
  }

  [[nodiscard]] bool keeps_b() const { return tile_.rows.size() > space_.block_m; }
  [[nodiscard]] int64_t b_block_bytes() const { return space_.block_n * shape_.b_col_bytes; }

  void pack_a(Range rows, Range depth) const {
    std::byte* to = packed_a_;
    for (int64_t k = depth.begin; k < depth.end; k += shape_.block_depth) {
      product_.pack_a(*tile_.segment, rows, depth.piece(k, shape_.block_depth), to);
      to += rows.size() * shape_.a_row_bytes;
    }
  }

  void finish_empty_sums() const {
    const int64_t cols = round_up(tile_.cols.size(), shape_.panel_cols);
    std::memset(sums_, 0, static_cast<size_t>(cols * kSumBytes));
    product_.finish(tile_, sums_, 0);
  }

  void run_stream(Range cols) const {
    for (int64_t k = 0; k < all_k_.end; k += pass_depth_) {
      const Range depth = all_k_.piece(k, pass_depth_);
      pack_a(tile_.rows, depth);
      product_.stream(
          {packed_a_, b_block(depth, cols), sums_, cols.size(), tile_.rows.size(), k == 0},
          {k, cols.begin});
    }
    product_.finish({tile_.segment, tile_.rows, cols}, sums_, cols.size());
  }

  void run_blocks() {
    const Range first_depth = all_k_.piece(0, shape_.block_depth);
    const Range first_cols = tile_.cols.piece(tile_.cols.begin, space_.block_n);
    if (first_depth.end < all_k_.end || first_cols.end < tile_.cols.end) {
      b_lines_.of(b_block(first_depth, first_cols));
    }
    if (keeps_b()) {
      packed_lines_.of(ConstMatrix::row_major(packed_b_, DType::u8, 1, b_block_bytes()));
    }

    for (int64_t k = 0; k < all_k_.end; k += pass_depth_) {
      const Range depth = all_k_.piece(k, pass_depth_);
      for (int64_t row = tile_.rows.begin; row < tile_.rows.end; row += space_.block_m) {
        const Range rows = tile_.rows.piece(row, space_.block_m);
        pack_a(rows, depth);
        multiply_rows(rows, depth);
      }
    }
  }

  /// The packed rows times the whole width of the tile. The first rows of a tile pack `b`, a block
  /// at a time and just before its use, while the microkernel prefetches the next block.
  void multiply_rows(Range rows, Range depth) {
    const bool packs_b = rows.begin == tile_.rows.begin;
    const bool keeps_sums = all_k_.size() > pass_depth_;
    const bool looks_far = rows.size() >= kRowsToLookFar;
    const int64_t block_n = space_.block_n;
    std::byte* b = packed_b_;
    std::byte* sums = sums_;
    if (keeps_sums) {
      sums += (rows.begin - tile_.rows.begin) * round_up(tile_.cols.size(), block_n) * kSumBytes;
    }

    for (int64_t col = tile_.cols.begin; col < tile_.cols.end; col += block_n) {
      const Range cols = tile_.cols.piece(col, block_n);
      const std::byte* a = packed_a_;
      for (int64_t k = depth.begin; k < depth.end; k += shape_.block_depth) {
        const Range block = depth.piece(k, shape_.block_depth);
        if (packs_b) product_.pack_b(b_block(block, cols), {k, col}, b);
        const bool ends_rows = block.end == depth.end && cols.end == tile_.cols.end;
        Lookahead out{};
        if (looks_far && block.end == all_k_.end) {
          out = out_lines_.of(product_.out_memory({tile_.segment, rows, cols}));
        }
        const Lookahead next_a =
            a_lines_.of(looks_far && ends_rows ? a_after(rows, depth) : ConstMatrix{}, &out);
        const Lookahead next_b =
            packs_b ? b_lines_.at(b_after(block, cols, depth), &next_a)
                    : packed_lines_.at(ends_rows ? packed_b_ : b + b_block_bytes(), &next_a);
        product_.multiply(
            {a, b, sums, block_n, rows.size(), cols.size(), block.size(), k == 0, next_b});
        a += rows.size() * shape_.a_row_bytes;
        if (keeps_b()) b += b_block_bytes();
      }
      if (depth.end == all_k_.end) product_.finish({tile_.segment, rows, cols}, sums, block_n);
      if (keeps_sums) sums += rows.size() * block_n * kSumBytes;
    }
  }

  [[nodiscard]] ConstMatrix a_after(Range rows, Range depth) const {
    if (rows.end < tile_.rows.end) {
      return product_.a_memory(*tile_.segment, tile_.rows.piece(rows.end, space_.block_m), depth);
    }
    if (depth.end == all_k_.end) return {};
    return product_.a_memory(*tile_.segment, tile_.rows.piece(tile_.rows.begin, space_.block_m),
                             all_k_.piece(depth.end, pass_depth_));
  }

  [[nodiscard]] const std::byte* b_after(Range block, Range cols, Range depth) const {
    if (block.end < depth.end) return b_.at(block.end, cols.begin);
    if (cols.end < tile_.cols.end) return b_.at(depth.begin, cols.end);
    return depth.end < all_k_.end ? b_.at(depth.end, tile_.cols.begin) : nullptr;
  }

  const Product& product_;
  const KernelShape& shape_;
  const Workspace& space_;
  LineList a_lines_;
  LineList b_lines_;
  LineList packed_lines_;
  LineList out_lines_;
  std::byte* packed_a_;
  std::byte* packed_b_;
  std::byte* sums_;
  Tile tile_;
  ConstMatrix b_;
  Range all_k_;
  int64_t pass_depth_;
};

}  // namespace

int64_t scratch_bytes(const Plan& plan, const KernelShape& shape) {
  return Workspace(plan, shape).bytes();
}

void run_tiles(const Context& context, const Product& product, std::span<Segment> segments,
               const Plan& plan) {
  const KernelShape shape = product.shape();
  const Workspace space(plan, shape);
  const Schedule schedule(segments, plan);
  const Scratch scratch = context.arena.take(plan.threads, space.bytes());
  const Tail tail(schedule, plan.threads, shape.tile_rows, kStreamCols);
  context.parallel_for(tail.size(), plan.threads, [&](int64_t worker, int64_t turn) {
    const Tile tile = tail.at(turn);
    if (tile.rows.empty()) return;
    TileRun(product, shape, space, scratch.of(worker), tile).run(plan.kernel == Kernel::stream);
  });
}

}  // namespace slantile::cpu
