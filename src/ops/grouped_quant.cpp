#include <algorithm>
#include <vector>

#include "base/fail.hpp"
#include "cpu/context.hpp"
#include "cpu/gemm/int/operands.hpp"
#include "format/floats.hpp"
#include "ops/checks/lengths.hpp"
#include "ops/checks/quant.hpp"
#include "ops/planning.hpp"
#include "ops/zeros.hpp"
#include "schedule/waves.hpp"
#include "slantile/quant.hpp"

namespace slantile {
namespace {

struct Group {
  int64_t index;
  Range rows;
};

/// The groups that have rows. Each size is read once, so another thread cannot change it later.
std::vector<Group> groups_with_rows(const ConstVector& sizes, int64_t count, int64_t height) {
  ops::check_lengths("group_sizes", sizes, count);
  std::vector<Group> groups;
  groups.reserve(static_cast<size_t>(std::min(count, height)));
  int64_t end = 0;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t begin = end;
    end += ops::length_at("group_sizes", sizes, index, height);
    if (end > height) {
      fail_value("group_sizes sums to ", end, " by group ", index, "; expected at most the ",
                 height, " rows of the product");
    }
    if (end > begin) groups.push_back({index, {begin, end}});
  }
  return groups;
}

std::vector<float> row_scales(const ConstQuantized& x, std::span<const int64_t> rows) {
  std::vector<float> scales(has_group_scales(x.format) ? 0 : rows.size());
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = read(F32{}, x.scales.at(rows[i], 0));
  return scales;
}

template <class Weights>
void checked_grouped_quant_matmul(const ConstQuantized& x, std::span<const Weights> w,
                                  const ConstVector& sizes, const Matrix& out,
                                  const GroupedQuantOptions& options) {
  ops::check_grouped_quant_matmul(x, w, options.rows ? options.rows->size : x.rows(), out);
  const std::vector<Group> groups = groups_with_rows(sizes, std::ssize(w), out.rows);
  for (const Group& group : groups)
    ops::check_group_weights(w[static_cast<size_t>(group.index)], out);
  std::vector<int64_t> rows;
  if (options.rows) rows = ops::checked_indices("rows", *options.rows, x.rows());
  const std::vector<float> scales = row_scales(x, rows);

  const int64_t end = groups.empty() ? 0 : groups.back().rows.end;
  const int64_t batch = std::max<int64_t>(std::ssize(groups), 1);
  const Problem problem = ops::quant_problem(
      ceil_div(end, batch), x.cols, out.cols, x.format, w.front().format,
      std::is_same_v<Weights, PackedQuantizedView>, Operator::grouped_quant_matmul, batch);
  const cpu::Context context = cpu::default_context();
  const Batch outputs = out;
  const cpu::IntOperands operands(context.isa, x, w, {rows, scales});
  const cpu::Gemm gemm(context.isa, operands, {.out = outputs},
                       ops::plan_for(problem, context, options.plan));
  const auto run = [&](std::span<Segment> wave) { gemm.run(context, wave); };
  Waves waves(batch, run);
  for (const Group& group : groups)
    waves.add(0, group.rows, group.index, out.cols, operands.depth());
  waves.flush();
  if (options.zero_invalid) ops::write_zeros(out, {end, out.rows}, {0, out.cols});
}

}  // namespace

void grouped_quant_matmul(const ConstQuantized& x, std::span<const ConstQuantized> w,
                          const ConstVector& group_sizes, const Matrix& out,
                          const GroupedQuantOptions& options) {
  reporting_bad_alloc([&] { checked_grouped_quant_matmul(x, w, group_sizes, out, options); });
}

void grouped_quant_matmul(const ConstQuantized& x, std::span<const PackedQuantizedView> w,
                          const ConstVector& group_sizes, const Matrix& out,
                          const GroupedQuantOptions& options) {
  reporting_bad_alloc([&] { checked_grouped_quant_matmul(x, w, group_sizes, out, options); });
}

}  // namespace slantile
