// The one GEMM loop. A worker draws a tile, packs blocks of its operands, sums over K into 32-bit
// accumulators of its own and applies the epilogue once. Workers share nothing but the counter that
// they draw from, so there is no barrier and no result depends on who computed it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/math.hpp"
#include "cpu/gemm/kernels.hpp"
#include "runtime/context.hpp"
#include "schedule/segment.hpp"
#include "slantile/plan.hpp"

namespace slantile::cpu {

inline constexpr int64_t kScratchLimit = 64 * kMiB;

/// What the driver and the planner know of a family of kernels.
struct KernelShape {
  int64_t tile_rows;    ///< of the register tile
  int64_t panel_cols;   ///< of the register tile
  int64_t stream_rows;  ///< the most that the stream kernel takes
  int64_t block_depth;  ///< K is packed and multiplied this much at a time
  int64_t a_row_bytes;  ///< of one packed row, for one block of K
  int64_t b_col_bytes;  ///< of one packed column, for one block of K
  double speedup = 1;   ///< steps of K that a vector of sums takes in the time of one FMA
  int64_t k_unit = 1;   ///< values in one step of K
};

/// Where a part of `b` starts in the whole.
struct Corner {
  int64_t k;
  int64_t col;
};

/// The arithmetic of one call. Rows are those of a segment. All workers share it.
class Product {
 public:
  virtual ~Product() = default;

  [[nodiscard]] virtual KernelShape shape() const = 0;
  [[nodiscard]] virtual ConstMatrix b_of(const Segment& segment) const = 0;

  /// These three take one block of K. `b` is a part of `b_of`.
  virtual void pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const = 0;
  virtual void pack_b(const ConstMatrix& b, Corner corner, std::byte* to) const = 0;
  virtual void multiply(const BlockProduct& product) const = 0;

  [[nodiscard]] virtual bool can_stream(const ConstMatrix& b) const = 0;
  virtual void stream(const StreamProduct& product, Corner corner) const = 0;

  virtual void finish(const Tile& part, const std::byte* sums, int64_t sums_stride) const = 0;

  /// Memory that `pack_a` and `finish` will soon touch, or the start of it, for prefetching.
  [[nodiscard]] virtual ConstMatrix a_memory(const Segment& /*segment*/, Range /*rows*/,
                                             Range /*depth*/) const {
    return {};
  }
  [[nodiscard]] virtual ConstMatrix out_memory(const Tile& /*part*/) const { return {}; }
};

int64_t scratch_bytes(const Plan& plan, const KernelShape& shape);

/// Computes every tile of the segments. It throws, if at all, before it writes; a second call with
/// the same plan does not throw.
void run_tiles(const Context& context, const Product& product, std::span<Segment> segments,
               const Plan& plan);

}  // namespace slantile::cpu
