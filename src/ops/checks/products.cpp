#include "ops/checks/products.hpp"

#include <algorithm>

#include "ops/checks/aliasing.hpp"
#include "ops/checks/lengths.hpp"
#include "ops/checks/views.hpp"

namespace slantile::ops {
namespace {

using Axes = std::span<const BatchAxis>;

std::string sizes_of(Axes axes) {
  std::string text;
  for (const BatchAxis& axis : axes) text += concat(text.empty() ? "" : ", ", axis.size);
  return "[" + text + "]";
}

/// Returns the axis that lies `back` before the last. As in broadcasting, a missing one has size 1.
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

/// Gives `batch` the axes of `out`, or no axes if all its entries are one matrix.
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

/// Views all the entries as one tall matrix, if their rows are evenly spaced.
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

template <class Byte>
void check_entries(std::string_view name, const BasicBatch<Byte>& batch, int64_t count) {
  if (batch.axes().size() != 1) {
    fail_value(name, " has ", batch.axes().size() + 2, " dimensions; expected 3, or a list");
  }
  if (batch.size() != count) fail_value(name, " has ", batch.size(), " entries; expected ", count);
}

void check_mask(const ConstMatrix& mask, const ConstBatch& a) {
  check_view("mask", mask);
  for (int64_t entry = 0; entry < std::max<int64_t>(a.is_strided() ? 1 : a.size(), 1); ++entry) {
    const int64_t rows = a.size() > 0 ? a[entry].rows : mask.cols;
    if (mask.rows != a.size() || mask.cols != rows) {
      fail_value("mask is ", shape_of(mask), "; expected [", a.size(), ", ", rows, "]");
    }
  }
}

}  // namespace

void with_matmul_operands(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                          const MatmulOptions& options, MultiplyBatches multiply) {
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
  check_no_aliasing(out,
                    {{"a", a}, {"b", b}, {"bias", as_row(options.bias.value_or(ConstVector{}))}});
  if (out.size() == 0 || out.first().empty()) return;

  const ConstBatch each_a = broadcast("a", a, out);
  const ConstBatch each_b = broadcast("b", b, out);
  if (each_b.axes().empty()) {
    const std::optional<ConstMatrix> tall_a = stacked(each_a);
    const std::optional<Matrix> tall_out = stacked(out);
    if (tall_a && tall_out && tall_a->rows == tall_out->rows) {
      return multiply(*tall_a, each_b, *tall_out);
    }
  }
  multiply(each_a, each_b, out);
}

void check_masked_bmm(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                      const MaskedOptions& options) {
  check_input("a", a);
  check_input("b", b);
  check_output("out", out);
  const int64_t entries = a.size();
  const bool shares_b = b.axes().empty();
  check_entries("a", a, entries);
  if (!shares_b) check_entries("b", b, entries);
  check_entries("out", out, entries);
  if (entries > 0) check_type_pair(a.first().dtype, b.first().dtype);
  const bool uniform = a.is_strided() && b.is_strided() && out.is_strided();
  for (int64_t entry = 0; entry < (uniform ? smaller(entries, 1) : entries); ++entry) {
    check_product_shapes(a[entry], b[entry], out[entry], uniform ? -1 : entry);
  }
  if (options.mask && options.lengths) fail_value("both mask and lengths are given; expected one");
  if (options.mask) check_mask(*options.mask, a);
  if (options.lengths) check_lengths("lengths", *options.lengths, entries);
  if (options.n_lengths) check_lengths("n_lengths", *options.n_lengths, entries);
  if (options.k_lengths) check_lengths("k_lengths", *options.k_lengths, entries);
  const auto row = [](const std::optional<ConstVector>& v) {
    return v ? as_row(*v) : ConstMatrix{};
  };
  check_no_aliasing(out, {{"a", a},
                          {"b", b},
                          {"mask", options.mask.value_or(ConstMatrix{})},
                          {"lengths", row(options.lengths)},
                          {"n_lengths", row(options.n_lengths)},
                          {"k_lengths", row(options.k_lengths)}});
}

void check_grouped_matmul(const ConstBatch& a, const ConstBatch& b, const ConstVector& sizes,
                          const Batch& out) {
  check_input("a", a);
  check_input("b", b);
  check_output("out", out);
  const int64_t groups = b.size();
  check_entries("b", b, groups);
  if (groups > 0) check_type_pair(a.first().dtype, b.first().dtype);
  for (int64_t group = 0; group < (b.is_strided() ? smaller(groups, 1) : groups); ++group) {
    check_product_shapes(a.first(), b[group], out.first(), b.is_strided() ? -1 : group);
  }
  check_lengths("group_sizes", sizes, groups);
  check_no_aliasing(out, {{"a", a}, {"b", b}, {"group_sizes", as_row(sizes)}});
}

ConstVector blas_vector(std::string_view name, int64_t n, const void* data, int64_t increment,
                        DType dtype) {
  n = std::max<int64_t>(n, 0);
  ConstVector vector = ConstVector::contiguous(data, dtype, n);
  if (n > 1 && __builtin_mul_overflow(increment, size_of(dtype), &vector.stride)) {
    fail_value("the increment of ", name, " is ", increment, ", which is out of range");
  }
  check_view(name, vector);
  if (vector.stride < 0) vector.data -= (n - 1) * vector.stride;
  return vector;
}

void check_dot(const ConstVector& x, const ConstVector& y) {
  check_operand_type("x", x.dtype);
  check_operand_type("y", y.dtype);
  check_view("x", x);
  check_view("y", y);
  if (x.size != y.size) {
    fail_value("x has ", x.size, " elements and y has ", y.size, "; expected the same number");
  }
}

}  // namespace slantile::ops
