// masked_bmm and grouped_matmul.
#include "slantile/masked.hpp"

#include "interop/blocked.hpp"
#include "interop/device.hpp"
#include "interop/operand.hpp"
#include "module.hpp"

namespace slantile::python {
namespace {

using namespace nb::literals;

PyArray call_masked_bmm(nb::handle a, nb::handle b, nb::handle mask, nb::handle lengths,
                        nb::handle n_lengths, nb::handle k_lengths, float alpha, float beta,
                        nb::handle out, nb::handle out_dtype, const PyPlan& plan) {
  Device device;
  const Operand left(a, "a", device);
  const Operand right(b, "b", device);
  MaskedOptions options{
      .alpha = alpha, .beta = beta, .zero_invalid = out.is_none(), .plan = import_plan(plan)};

  std::vector<Array> limits;  // keeps the memory of the views in `options` alive
  const auto import_lengths = [&](nb::handle object, const char* name) {
    std::optional<ConstVector> view;
    if (!object.is_none())
      view = limits.emplace_back(import_indices(object, name, device)).vector(name);
    return view;
  };
  if (!mask.is_none()) {
    options.mask = limits.emplace_back(import_indices(mask, "mask", device)).matrix("mask");
  }
  options.lengths = import_lengths(lengths, "lengths");
  options.n_lengths = import_lengths(n_lengths, "n_lengths");
  options.k_lengths = import_lengths(k_lengths, "k_lengths");

  const Operand result = prepare_output(left, right, out, out_dtype, device, beta);
  device.run([&] { masked_bmm(left.input(), right.input(), result.output(), options); },
             [&](const cuda::Stream& stream) {
               cuda::masked_bmm(stream, left.input(), right.input(), result.output(), options);
             });
  return result.finish();
}

PyArray call_grouped_matmul(nb::handle a, nb::handle b, nb::handle group_sizes, nb::handle out,
                            nb::handle out_dtype, const PyPlan& plan) {
  Device device;
  const Array left = import_matrices(a, "a", device);
  const Matrix tokens = left.matrix("a");
  const Operand right(b, "b", device);
  const ConstBatch weights = right.input();
  const Array sizes = import_indices(group_sizes, "group_sizes", device);
  const GroupedOptions options{.zero_invalid = out.is_none(), .plan = import_plan(plan)};

  const Shape shape{tokens.rows, weights.first().cols};
  const Operand result = out.is_none()
                             ? Operand(allocate(left, shape, result_dtype(left, out_dtype)), "out")
                             : import_output(out, out_dtype, device);
  if (result.is_list()) refuse(Error::Kind::type, "out", "is a list; expected one matrix");
  const Vector counts = sizes.vector("group_sizes");
  const Matrix to = result.front().matrix("out");
  device.run([&] { grouped_matmul(tokens, weights, counts, to, options); },
             [&](const cuda::Stream& stream) {
               cuda::grouped_matmul(stream, tokens, weights, counts, to, options);
             });
  return result.finish();
}

}  // namespace

void bind_masked(nb::module_& module) {
  module.def("masked_bmm", &call_masked_bmm, "a"_a.none(), "b"_a.none(), nb::kw_only(),
             "mask"_a = nb::none(), "lengths"_a = nb::none(), "n_lengths"_a = nb::none(),
             "k_lengths"_a = nb::none(), "alpha"_a = 1.0F, "beta"_a = 0.0F, "out"_a = nb::none(),
             "out_dtype"_a = nb::none(), "plan"_a = nb::none(),
             "out[i] = alpha * (a[i] @ b[i]) + beta * out[i] on the valid part of each entry.\n\n"
             "Valid rows are those where `mask` [B, M] is not zero, or the first `lengths` [B].\n"
             "`n_lengths` and `k_lengths` limit columns and depth. The rest is never read, and is\n"
             "left alone in `out` or zero in a new result.");
  module.def("grouped_matmul", &call_grouped_matmul, "a"_a.none(), "b"_a.none(),
             "group_sizes"_a.none(), nb::kw_only(), "out"_a = nb::none(),
             "out_dtype"_a = nb::none(), "plan"_a = nb::none(),
             "Multiply the next group_sizes[g] rows of `a` [T, K] by b[g] [K, N], for each g.\n\n"
             "Rows past the last group are left alone in `out`, or zero in a new result.");
}

}  // namespace slantile::python
