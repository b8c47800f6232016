// Zeros the invalid part of a ragged batch's output.
#pragma once

#include <algorithm>

#include "cuda/gemm/tiles.hpp"

namespace slantile::cuda {

SLANTILE_DEVICE bool is_set(const ConstMatrix& mask, int64_t entry, int64_t row) {
  const int size = static_cast<int>(size_of(mask.dtype));
  const auto bits =
      load_bytewise<uint64_t>(mask.data + (entry * mask.row_stride + row * mask.col_stride), size);
  const bool is_float = mask.dtype <= DType::f64;
  return (is_float ? bits << (65 - 8 * size) : bits) != 0;
}

/// Groups share one output.
constexpr int64_t outputs_of(const GemmBatch& batch) { return batch.grouped ? 1 : batch.count; }

/// How many blocks should work on each output, if there are about `blocks` of `warps` each.
constexpr int64_t padding_share(const GemmBatch& batch, int64_t most_rows, int64_t blocks,
                                int warps) {
  return smaller(std::max<int64_t>(blocks / outputs_of(batch), 1), ceil_div(most_rows, warps));
}

SLANTILE_DEVICE void zero_values(std::byte* to, int64_t step, int64_t count, int size) {
  const int64_t chunks = step == size && is_aligned(16, to) ? count * size >> 4 : 0;
  for (int64_t i = lane_index(); i < chunks; i += kWarpLanes) store_global(to + 16 * i, Chunk{});
  for (int64_t i = chunks * (size == 2 ? 8 : 4) + lane_index(); i < count; i += kWarpLanes) {
    store_bits(to + i * step, size, 0);
  }
}

/// kWarps of every block call this, and each takes some rows. Values have `size` bytes, and
/// `mask` is the one that `p.valid` came from, if any.
template <int kWarps>
SLANTILE_DEVICE void zero_padding(const GemmBatch& p, const ConstMatrix& mask, int64_t share,
                                  int size, int warp) {
  for (int64_t piece = block_index(); piece < outputs_of(p) * share; piece += block_count()) {
    const int64_t index = piece / share;
    const Entry entry = p.grouped ? p.first : entry_at(p, index);
    const int64_t rows =
        p.grouped ? rows_of_groups(p, p.origin + p.count) : length_at(p.lengths, index, entry.rows);
    const int64_t cols = length_at(p.n_lengths, index, entry.cols);
    const bool is_masked = mask.data != nullptr;
    const int64_t start = is_masked || cols < entry.cols ? 0 : rows;
    const Output& out = entry.out;
    const int64_t turn = piece % share * kWarps + warp;
    if (!is_masked && cols == entry.cols && out.col_stride == size &&
        out.row_stride == cols * size) {
      const int64_t each = ceil_div(entry.rows - rows, share * kWarps);
      const Range part =
          Range{rows, entry.rows}.piece(smaller(rows + turn * each, entry.rows), each);
      zero_values(out.data + part.begin * out.row_stride, size, part.size() * cols, size);
      continue;
    }
    for (int64_t row = start + turn; row < entry.rows; row += share * kWarps) {
      const int64_t kept = (is_masked ? is_set(mask, index, row) : row < rows) ? cols : 0;
      zero_values(out.data + (row * out.row_stride + kept * out.col_stride), out.col_stride,
                  entry.cols - kept, size);
    }
  }
}

}  // namespace slantile::cuda
