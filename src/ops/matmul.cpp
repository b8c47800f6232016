#include "slantile/matmul.hpp"

#include <algorithm>

#include "cpu/float_product.hpp"
#include "cpu/planner.hpp"
#include "format/floats.hpp"
#include "ops/overlap.hpp"
#include "ops/planning.hpp"
#include "ops/validate.hpp"
#include "schedule/waves.hpp"

namespace slantile::ops {
namespace {

using Axes = std::span<const BatchAxis>;

std::string sizes_of(Axes axes) {
  std::string text;
  for (const BatchAxis& axis : axes) text += concat(text.empty() ? "" : ", ", axis.size);
  return "[" + text + "]";
}

/// Axis `back` from the last; a missing one has one element.
BatchAxis from_end(Axes axes, size_t back) {
  return back < axes.size() ? axes[axes.size() - 1 - back] : BatchAxis{1, 0};
}

void check_broadcast(Axes a, Axes b, Axes out) {
  for (size_t back = 0; back < std::max({a.size(), b.size(), out.size()}); ++back) {
    const int64_t of_a = from_end(a, back).size;
    const int64_t of_b = from_end(b, back).size;
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      fail_value("the batch axes of a, ", sizes_of(a), ", and of b, ", sizes_of(b),
                 ", do not broadcast");
    }
    if (from_end(out, back).size != (of_a == 1 ? of_b : of_a)) {
      fail_value("out has batch axes ", sizes_of(out), "; expected the broadcast of ", sizes_of(a),
                 " and ", sizes_of(b));
    }
  }
}

template <class Byte>
void check_one_shape(std::string_view name, const BasicBatch<Byte>& batch) {
  for (int64_t index = 1; !batch.is_strided() && index < batch.size(); ++index) {
    if (batch[index].rows != batch.first().rows || batch[index].cols != batch.first().cols) {
      fail_value(name, "[", index, "] is ", shape_of(batch[index]), "; expected ",
                 shape_of(batch.first()), ", as its first entry is");
    }
  }
}

/// `batch` indexed as `out` is. It has no axes if all its entries are one matrix.
ConstBatch broadcast(std::string_view name, const ConstBatch& batch, const Batch& out) {
  const auto repeats = [](BatchAxis axis) { return axis.size == 1 || axis.stride == 0; };
  const Axes own_axes = batch.axes();
  if (batch.size() == 1 ||
      (batch.is_strided() && std::all_of(own_axes.begin(), own_axes.end(), repeats))) {
    return batch.first();
  }
  if (batch.size() == out.size()) return batch;
  if (!batch.is_strided()) {
    fail_value(name, " is a list of ", batch.size(), " matrices; expected 1 or ", out.size());
  }
  std::vector<BatchAxis> axes(out.axes().begin(), out.axes().end());
  for (size_t back = 0; back < axes.size(); ++back) {
    const BatchAxis own = from_end(own_axes, back);
    axes[axes.size() - 1 - back].stride = own.size == 1 ? 0 : own.stride;
  }
  return {batch.first(), std::move(axes)};
}

/// All the entries as one tall matrix, if their rows are evenly spaced.
template <class Byte>
std::optional<BasicMatrix<Byte>> stacked(const BasicBatch<Byte>& batch) {
  BasicMatrix<Byte> tall = batch.first();
  if (!batch.is_strided() || tall.blocked != Blocked::none) return {};
  for (size_t back = 0; back < batch.axes().size(); ++back) {
    const BatchAxis axis = from_end(batch.axes(), back);
    if (axis.size == 1) continue;
    if (tall.rows == 1) tall.row_stride = axis.stride;
    if (axis.stride != tall.rows * tall.row_stride) return {};
    tall.rows *= axis.size;
  }
  return tall;
}

void multiply(const ConstBatch& a, const ConstBatch& b, const Batch& out,
              const MatmulOptions& options) {
  const int64_t entries = out.size();
  const int64_t m = out.first().rows;
  const int64_t n = out.first().cols;
  const int64_t k = is_zero(options.alpha) ? 0 : a.first().cols;
  Problem problem = problem_like(Operator::matmul, a.first(), b.first());
  problem.m = m;
  problem.k = k;
  problem.n = n;
  problem.batch = entries;
  const bool transposed = cpu::runs_transposed(problem);
  const bool shares_b = b.axes().empty() && !transposed;
  if (shares_b && entries > 1) {
    // Rows that meet the same `b` form one segment, as those of a masked batch do.
    problem.op = Operator::masked_bmm;
    problem.m *= std::exchange(problem.batch, 1);
  }

  const cpu::Isa& isa = cpu::active_isa();
  const Plan plan = plan_for(problem, isa, options.plan);
  const cpu::FloatProduct product(
      isa.kernels->gemm, {a, b, out, options.bias, options.alpha, options.beta, transposed});
  const auto run = [&](std::span<Segment> segments) { cpu::run_tiles(product, segments, plan); };
  Waves waves(entries, run);
  for (int64_t entry = 0; entry < entries; ++entry) {
    waves.add(entry, {0, transposed ? n : m}, shares_b ? 0 : entry, transposed ? m : n, k);
  }
  waves.flush();
}

void checked_matmul(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                    const MatmulOptions& options) {
  check_input("a", a);
  check_input("b", b);
  check_output("out", out);
  check_type_pair(a.first().dtype, b.first().dtype);
  check_product_shapes(a.first(), b.first(), out.first());
  check_one_shape("a", a);
  check_one_shape("b", b);
  check_one_shape("out", out);
  check_broadcast(a.axes(), b.axes(), out.axes());
  if (options.bias) check_bias(*options.bias, out.first().cols);
  check_no_overlap(out,
                   {{"a", a}, {"b", b}, {"bias", as_row(options.bias.value_or(ConstVector{}))}});
  if (out.size() == 0 || out.first().empty()) return;

  const ConstBatch each_a = broadcast("a", a, out);
  const ConstBatch each_b = broadcast("b", b, out);
  if (each_b.axes().empty()) {
    const std::optional<ConstMatrix> tall_a = stacked(each_a);
    const std::optional<Matrix> tall_out = stacked(out);
    if (tall_a && tall_out && tall_a->rows == tall_out->rows) {
      return multiply(*tall_a, each_b, *tall_out, options);
    }
  }
  multiply(each_a, each_b, out, options);
}

}  // namespace
}  // namespace slantile::ops

void slantile::matmul(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                      const MatmulOptions& options) {
  reporting_bad_alloc([&] { ops::checked_matmul(a, b, out, options); });
}
