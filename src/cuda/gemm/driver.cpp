#include "cuda/gemm/driver.hpp"

#include <algorithm>
#include <cstdlib>

#include "cuda/hopper/kernels.hpp"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/runtime/words.hpp"
#include "format/floats.hpp"

namespace slantile::cuda {
namespace {

/// `matrix` is [outer, K].
Operand operand_of(const ConstMatrix& matrix) {
  const int64_t size = size_of(matrix.dtype);
  const auto is_closer = [&](int64_t stride, int64_t extent, int64_t other_stride,
                             int64_t other_extent) {
    if (stride == size || other_stride == size) return stride == size;
    return other_extent <= 1 || (extent > 1 && std::abs(stride) <= std::abs(other_stride));
  };
  const bool along_depth = matrix.blocked == Blocked::none
                               ? matrix.empty() || is_closer(matrix.col_stride, matrix.cols,
                                                             matrix.row_stride, matrix.rows)
                               : matrix.blocked == Blocked::cols;
  const ConstMatrix lines = along_depth ? matrix : matrix.transposed();
  // A stride that is never used may hold anything, and must not spoil the alignment.
  if (lines.empty()) return {lines.data, 0, size, kBlockWidth * size, true};
  const int64_t step = lines.cols > 1 ? lines.col_stride : size;
  const int64_t block_stride = lines.cols <= kBlockWidth        ? kBlockWidth * size
                               : lines.blocked == Blocked::none ? kBlockWidth * step
                                                                : lines.block_stride;
  return {lines.data, lines.rows > 1 ? lines.row_stride : 0, step, block_stride, along_depth};
}

/// The part of an entry that lies in a window of rows.
Entry entry_of(const GemmCall& call, int64_t index, Range window) {
  ConstMatrix a = call.a[index];
  ConstMatrix b = call.b[index];
  const Range rows = Range{0, a.rows}.piece(window.begin, window.size());
  const Matrix out = call.out[index].block(rows.begin, 0, rows.size(), b.cols);
  const int64_t depth = is_zero(call.epilogue.alpha) ? 0 : a.cols;
  return {operand_of(a.block(rows.begin, 0, rows.size(), depth)),
          operand_of(b.block(0, 0, depth, b.cols).transposed()),
          {out.data, out.rows > 1 ? out.row_stride : 0, out.cols > 1 ? out.col_stride : 0},
          out.rows,
          out.cols,
          depth};
}

template <class Byte>
std::optional<BatchStrides> strides_of(const BasicBatch<Byte>& batch) {
  if (!batch.is_strided()) return std::nullopt;
  return batch.first().empty() ? BatchStrides{} : BatchStrides::of(batch.axes());
}

/// Describes a call whose operands are all strided. For any other call, `count` is left at 0.
GemmBatch strided_batch(const GemmCall& call) {
  GemmBatch batch{};
  const auto a = strides_of(call.a);
  const auto b = strides_of(call.b);
  const auto out = strides_of(call.out);
  if (!a || !b || !out) return batch;
  batch.first = entry_of(call, 0, {0, call.out.first().rows});
  batch.a_strides = *a;
  batch.b_strides = *b;
  batch.out_strides = *out;
  batch.count = call.count;
  return batch;
}

ConstVector part_of(const ConstVector& lengths, Range entries) {
  return lengths.data != nullptr ? lengths.slice(entries.begin, entries.size()) : lengths;
}

/// Runs a call in waves. A wave is one launch of the general kernel, with the small kernels that
/// list its entries and valid rows before it and zero its padding after it. Those lists take
/// scratch, so a call is cut into as many waves as keep the scratch within its limit.
class Waves {
 public:
  Waves(Device& device, const GemmCall& call, const Plan& plan)
      : device_(device), call_(call), plan_(plan), batch_(strided_batch(call)) {
    const bool is_list = batch_.count == 0;
    for (int64_t index = 0; index < (is_list ? call.count : 1); ++index) {
      most_rows_ = std::max(most_rows_, call.out[index].rows);
      most_cols_ = std::max(most_cols_, call.out[index].cols);
    }
    const bool is_masked = call.mask.data != nullptr;
    const int64_t limit = device.gpu().scratch_limit;
    window_ = is_masked ? smaller(most_rows_, limit / 16) : most_rows_;
    const int64_t list_bytes = is_list ? sizeof(Entry) : 0;
    const int64_t entry_bytes = list_bytes + (is_masked ? 4 * (window_ + 2) : 0);
    capacity_ = entry_bytes > 0 ? smaller(call.count, limit / entry_bytes) : call.count;
    batch_.grouped = call.grouped;
    batch_.order = plan.order;
    batch_.group = plan.group;
    if (entry_bytes == 0) return;

    std::byte* scratch = device.allocate(capacity_ * entry_bytes);
    if (is_list) batch_.list = list_ = reinterpret_cast<Entry*>(scratch);
    auto* numbers = reinterpret_cast<int32_t*>(scratch + capacity_ * list_bytes);
    if (is_masked) batch_.valid = {numbers, numbers + capacity_, numbers + 2 * capacity_, window_};
  }

  void run() {
    for (int64_t row = 0; row < most_rows_ && most_cols_ > 0; row += window_) {
      for (int64_t entry = 0; entry < call_.count; entry += capacity_) {
        run_wave(Range{0, call_.count}.piece(entry, capacity_),
                 Range{0, most_rows_}.piece(row, window_));
      }
    }
  }

 private:
  void run_wave(Range entries, Range rows) {
    GemmBatch& p = batch_;
    p.first = entry_of(call_, 0, rows);
    p.origin = entries.begin;
    p.count = entries.size();
    p.lengths = call_.grouped ? call_.lengths : part_of(call_.lengths, entries);
    p.n_lengths = part_of(call_.n_lengths, entries);
    p.k_lengths = part_of(call_.k_lengths, entries);
    if (list_ != nullptr) {
      upload_entries(device_, list_, p.count,
                     [&](int64_t i) { return entry_of(call_, entries.begin + i, rows); });
    }
    ConstMatrix mask;
    if (p.valid.rows != nullptr) {
      mask = call_.mask.block(entries.begin, rows.begin, entries.size(), rows.size());
      list_valid_rows(device_, mask, p.valid);
      p.lengths = ConstVector::contiguous(p.valid.counts, DType::i32, p.count);
    }

    // The cap prevents an overflow.
    const auto capped = [](int64_t count) { return smaller(count, kManyTiles); };
    const int64_t tiles = capped(p.count) * capped(ceil_div(rows.size(), plan_.tile_m)) *
                          capped(ceil_div(most_cols_, plan_.tile_n));
    launch_general_gemm(device_, plan_, tiles, call_.a.first().dtype, call_.b.first().dtype, p,
                        call_.epilogue);

    const bool has_padding = p.lengths.data != nullptr || p.n_lengths.data != nullptr;
    if (call_.zero_invalid && has_padding && (!p.grouped || entries.end == call_.count)) {
      zero_invalid(device_, p, mask, rows.size(), call_.epilogue.out_type);
    }
  }

  Device& device_;
  const GemmCall& call_;
  const Plan& plan_;
  GemmBatch batch_;
  Entry* list_ = nullptr;
  int64_t most_rows_ = 0;
  int64_t most_cols_ = 0;
  int64_t window_ = 0;    ///< the rows of a wave
  int64_t capacity_ = 0;  ///< the entries of a wave
};

/// Lines must not overlap, and matrices must be evenly spaced or all the same one.
bool suits_tma(const Operand& operand, const BatchStrides& batch, int64_t outer, int64_t depth) {
  const int64_t bytes = 2 * (operand.along_depth ? depth : outer);
  const bool is_one_line = (operand.along_depth ? outer : depth) == 1;
  return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 && operand.step == 2 &&
         operand.block_stride == 2 * kBlockWidth &&
         (is_one_line || is_tma_stride(operand.line_stride, bytes)) && batch.is_linear() &&
         (batch.offset(1) == 0 || is_tma_stride(batch.offset(1), bytes));
}

/// At least the number of valid tiles. Each group can end within a tile.
int64_t most_tiles(const GemmBatch& p, int64_t rows, int64_t cols) {
  const int64_t down = ceil_div(p.first.rows, rows);
  return (p.grouped ? down + p.count - 1 : down * p.count) * ceil_div(p.first.cols, cols);
}

}  // namespace

std::optional<BatchStrides> BatchStrides::of(std::span<const BatchAxis> axes) {
  BatchAxis merged[kAxes];
  int count = 0;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->size == 1) continue;
    if (count > 0 && axis->stride == merged[count - 1].size * merged[count - 1].stride) {
      merged[count - 1].size *= axis->size;
    } else if (count == kAxes) {
      return std::nullopt;
    } else {
      merged[count++] = *axis;
    }
  }
  // The outermost axis needs no size.
  BatchStrides strides;
  for (int i = 0; i + 1 < count; ++i) {
    strides.sizes[i] = merged[i].size;
    strides.strides[i] = merged[i].stride;
  }
  if (count > 0) strides.strides[kAxes - 1] = merged[count - 1].stride;
  return strides;
}

bool suits_hopper(const GemmCall& call) {
  if (call.mask.data != nullptr || call.n_lengths.data != nullptr ||
      call.k_lengths.data != nullptr || call.a.first().dtype == DType::f32) {
    return false;
  }
  const GemmBatch p = strided_batch(call);
  const Entry& e = p.first;
  return std::min({p.count, e.rows, e.cols, e.depth}) > 0 &&
         (!call.grouped || e.rows < kLongestTmaAxis / kWarpLanes) &&
         std::max({e.rows, e.cols, e.depth}) < kLongestTmaAxis &&
         p.count < kLongestTmaAxis / ceil_div(e.rows, 64) / ceil_div(e.cols, 64) &&
         e.a.along_depth && p.out_strides.is_linear() &&
         suits_tma(e.a, p.a_strides, e.rows, e.depth) &&
         suits_tma(e.b, p.b_strides, e.cols, e.depth);
}

void run_gemm(Device& device, const GemmCall& call, const Plan& plan) {
  if (plan.kernel != Kernel::hopper) return Waves(device, call, plan).run();
  GemmBatch batch = strided_batch(call);
  batch.lengths = call.lengths;
  batch.grouped = call.grouped;
  batch.order = plan.order;
  batch.group = smaller(plan.group, kLongestTmaAxis);
  launch_hopper_gemm(device, plan, most_tiles(batch, plan.tile_m, plan.tile_n),
                     call.a.first().dtype, batch, call.epilogue,
                     call.zero_invalid && call.lengths.data != nullptr);
}

}  // namespace slantile::cuda
