#include "cpu/gemm/float_operands.hpp"

#include <algorithm>

namespace slantile::cpu {
namespace {

constexpr int64_t kWordSize = sizeof(float);

}  // namespace

ConstMatrix FloatOperands::a_memory(const Segment& segment, Range rows, Range depth) const {
  const RowRun run = segment.first_run(rows);
  return entry_of(left_, run.entry).block(run.row, depth.begin, run.count, depth.size());
}

void FloatOperands::pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const {
  const int64_t stride = shape().a_row_bytes / kWordSize;
  segment.for_each_run(rows, [&](int64_t entry, Range entry_rows, int64_t offset) {
    block_.pack_a(entry_of(left_, entry), entry_rows, depth,
                  reinterpret_cast<float*>(to) + offset * stride, stride);
  });
}

void FloatOperands::pack_b(const BlockOfB& b, std::byte* to) const {
  const int64_t nr = shape().nr;
  const Panels panels{reinterpret_cast<float*>(to), nr, nr * shape().b_col_bytes / kWordSize};
  // Lanes past the edge reach no output, but stale denormals in them would slow the FMAs.
  if (b.matrix.cols % nr != 0) {
    std::fill_n(panels.data + b.matrix.cols / nr * panels.panel_stride,
                block_.words(b.matrix.rows) * nr, 0.0F);
  }
  block_.pack_b(b.matrix, panels);
}

}  // namespace slantile::cpu
