#include "cpu/gemm/f32/operands.hpp"

#include <algorithm>
#include <array>

namespace slantile::cpu {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

/// The bias is widened this many elements at a time.
constexpr int64_t kBiasPiece = 512;

}  // namespace

KernelShape float_kernel_shape(const GemmKernels& kernels) {
  return {kernels.tile_rows, kernels.panel_cols,       kernels.stream_rows,
          kSumBlock,         kPackedRow * kFloatBytes, kSumBlock * kFloatBytes};
}

void FloatProduct::widen(const ConstMatrix& from, Range rows, Range cols, const Panels& to) const {
  for_each_plain_part(from, rows, cols, [&](const ConstMatrix& part, int64_t row, int64_t col) {
    kernels_.widen(part, moved(to, kernels_.panel_cols, row, col));
  });
}

ConstMatrix FloatProduct::a_of(int64_t entry) const {
  return operands_.transposed ? operands_.b[entry].transposed() : operands_.a[entry];
}

Matrix FloatProduct::out_of(int64_t entry) const {
  return operands_.transposed ? operands_.out[entry].transposed() : operands_.out[entry];
}

ConstMatrix FloatProduct::a_memory(const Segment& segment, Range rows, Range depth) const {
  const RowRun run = segment.first_run(rows);
  return a_of(run.entry).block(run.row, depth.begin, run.count, depth.size());
}

ConstMatrix FloatProduct::out_memory(const Tile& part) const {
  const RowRun run = part.segment->first_run(part.rows);
  return out_of(run.entry).block(run.row, part.cols.begin, run.count, part.cols.size());
}

ConstMatrix FloatProduct::b_of(const Segment& segment) const {
  return operands_.transposed ? operands_.a[segment.b_entry].transposed()
                              : operands_.b[segment.b_entry];
}

void FloatProduct::pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const {
  segment.for_each_run(rows, [&](int64_t entry, Range entry_rows, int64_t offset) {
    widen(a_of(entry), entry_rows, depth,
          {reinterpret_cast<float*>(to) + offset * kPackedRow, kPackedRow, kernels_.panel_cols});
  });
}

void FloatProduct::pack_b(const ConstMatrix& b, Corner /*corner*/, std::byte* to) const {
  const int64_t width = kernels_.panel_cols;
  const Panels panels{reinterpret_cast<float*>(to), width, width * kSumBlock};
  // Lanes past the edge reach no output, but stale denormals in them would slow the rest.
  if (b.cols % width != 0) {
    std::fill_n(panels.data + b.cols / width * panels.panel_stride, b.rows * width, 0.0F);
  }
  widen(b, {0, b.rows}, {0, b.cols}, panels);
}

bool FloatProduct::can_stream(const ConstMatrix& b) const {
  if (b.col_stride == size_of(b.dtype)) return b.blocked != Blocked::rows;
  return b.row_stride == size_of(b.dtype) && b.blocked == Blocked::none;
}

void FloatProduct::finish(const Tile& part, const std::byte* sums, int64_t sums_stride) const {
  const auto* first = reinterpret_cast<const float*>(sums);
  if (!operands_.bias) return finish_piece(part, first, sums_stride);

  const bool by_rows = operands_.transposed;
  const Range along = by_rows ? part.rows : part.cols;
  for (int64_t at = along.begin; at < along.end; at += kBiasPiece) {
    Tile piece = part;
    (by_rows ? piece.rows : piece.cols) = along.piece(at, kBiasPiece);
    finish_piece(piece, first + (at - along.begin) * (by_rows ? sums_stride : 1), sums_stride);
  }
}

void FloatProduct::finish_piece(const Tile& piece, const float* sums, int64_t sums_stride) const {
  const bool transposed = operands_.transposed;
  std::array<float, kBiasPiece> bias;
  if (const auto& from = operands_.bias) {
    widen({from->data, from->dtype, 1, from->size, 0, from->stride}, {0, 1},
          transposed ? piece.rows : piece.cols, {bias.data(), 0, kernels_.panel_cols});
  }
  piece.segment->for_each_run(piece.rows, [&](int64_t entry, Range rows, int64_t offset) {
    const Matrix out = out_of(entry);
    kernels_.finish({sums + offset * sums_stride, sums_stride,
                     operands_.bias ? bias.data() : nullptr, transposed, operands_.alpha,
                     operands_.beta,
                     out.block(rows.begin, piece.cols.begin, rows.size(), piece.cols.size())});
  });
}

}  // namespace slantile::cpu
