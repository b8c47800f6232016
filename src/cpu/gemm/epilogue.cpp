#include "cpu/gemm/epilogue.hpp"

#include <array>

namespace slantile::cpu {
namespace {

constexpr int64_t kAccBytes = 4;

/// The bias and the column scales are converted to f32 this many at a time.
constexpr int64_t kPiece = 512;

template <class Byte>
BasicMatrix<Byte> part_of(const BasicBatch<Byte>& batch, bool transposed, int64_t entry, Range rows,
                          Range cols) {
  const BasicMatrix<Byte> matrix = transposed ? batch[entry].transposed() : batch[entry];
  return matrix.block(rows.begin, cols.begin, rows.size(), cols.size());
}

}  // namespace

void Epilogue::apply(const KernelTable& kernels, const Tile& part, const std::byte* acc,
                     int64_t acc_stride, const std::optional<IntScales>& scales) const {
  std::array<float, kPiece> bias_piece;
  std::array<float, kPiece> scale_piece;
  const auto as_f32 = [&](const ConstVector& from, Range range, float* to) {
    kernels.gemm.pack_a({from.at(range.begin), from.dtype, 1, range.size(), 0, from.stride}, to, 0);
    return to;
  };
  const Range along = transposed ? part.rows : part.cols;
  const int64_t length = bias || scales ? kPiece : along.size();
  for (int64_t at = along.begin; at < along.end; at += length) {
    const Range range = along.piece(at, length);
    const Range cols = transposed ? part.cols : range;
    const std::byte* corner = acc + (at - along.begin) * (transposed ? acc_stride : 1) * kAccBytes;
    const float* bias_values = bias ? as_f32(*bias, range, bias_piece.data()) : nullptr;
    const float* col_scales = scales ? as_f32(scales->cols, cols, scale_piece.data()) : nullptr;

    const auto apply_to_run = [&](int64_t entry, Range rows, int64_t offset) {
      EpilogueArgs args{.acc = corner + offset * acc_stride * kAccBytes,
                        .acc_stride = acc_stride,
                        .out = part_of(out, transposed, entry, rows, cols),
                        .alpha = alpha,
                        .col_scales = col_scales,
                        .bias = bias_values,
                        .bias_per_row = transposed,
                        .activation = activation,
                        .beta = beta};
      if (scales) args.row_scales = scales->rows.slice(rows.begin, rows.size());
      if (gate != nullptr) args.gate = part_of(*gate, transposed, entry, rows, cols);
      if (beta != 0) {
        args.addend = residual != nullptr ? part_of(*residual, transposed, entry, rows, cols)
                                          : ConstMatrix(args.out);
      }
      kernels.epilogue(args);
    };
    part.segment->for_each_run(transposed ? range : part.rows, apply_to_run);
  }
}

ConstMatrix Epilogue::out_memory(const Tile& part) const {
  const RowRun run = part.segment->first_run(part.rows);
  return part_of(out, transposed, run.entry, {run.row, run.row + run.count}, part.cols);
}

}  // namespace slantile::cpu
