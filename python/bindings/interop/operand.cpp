#include "interop/operand.hpp"

#include <algorithm>

#include "interop/blocked.hpp"

namespace slantile::python {

Operand::Operand(nb::handle object, std::string_view name, Device& device, Access access)
    : name_(name) {
  if (!nb::isinstance<nb::list>(object) && !nb::isinstance<nb::tuple>(object)) {
    array_ = import_matrices(object, name, device, access);
    return;
  }
  list_ = nb::borrow(object);
  for (const nb::handle entry : object) {
    const std::string entry_name = std::string(name) + "[" + std::to_string(entries_.size()) + "]";
    append(import_matrices(entry, entry_name, device, access), entry_name);
  }
}

Operand Operand::allocate_product(const Operand& a, const Operand& b, DType dtype) {
  const ConstBatch right = b.input();
  if (!a.is_list()) return {allocate(a.front(), product_shape(a.input(), right), dtype), "out"};

  Operand result(Array{}, "out");
  result.list_ = nb::list();
  for (const Array& left : a.entries_) {
    const int64_t index = std::ssize(result.entries_);
    const int64_t cols = (b.is_list() && index < right.size() ? right[index] : right.first()).cols;
    result.append(allocate(left, Shape{left.axes[0].size, cols}, dtype), "out");
  }
  return result;
}

void Operand::append(Array entry, std::string_view name) {
  outputs_.push_back(entry.matrix(name));
  inputs_.emplace_back(outputs_.back());
  entries_.push_back(std::move(entry));
}

void Operand::insert_axis(int64_t following) {
  if (is_list() || array_.ndim() < following) return;
  array_.axes.insert(array_.axes.end() - following, {1, size_of(array_.dtype)});
}

std::vector<BatchAxis> Operand::batch_axes() const {
  return {array_.axes.begin(), array_.axes.end() - 2};
}

ConstBatch Operand::input() const {
  if (is_list()) return ConstBatch::list(inputs_);
  const Matrix first = array_.first_matrix(name_);
  return {first, batch_axes()};
}

Batch Operand::output() const {
  if (is_list()) return Batch::list(outputs_);
  const Matrix first = array_.first_matrix(name_);
  return {first, batch_axes()};
}

nb::object Operand::finish() const {
  if (!is_list()) return python::finish(array_);
  nb::list results;
  for (const Array& entry : entries_) results.append(python::finish(entry));
  return front().allocated ? nb::object(results) : list_;
}

Shape product_shape(const ConstBatch& a, const ConstBatch& b) {
  const size_t batch_rank = std::max(a.axes().size(), b.axes().size());
  Shape shape(batch_rank + 2, 1);
  for (const std::span<const BatchAxis> axes : {b.axes(), a.axes()}) {
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis].size != 1) shape[batch_rank - axes.size() + axis] = axes[axis].size;
    }
  }
  shape[batch_rank] = a.first().rows;
  shape[batch_rank + 1] = b.first().cols;
  return shape;
}

DType result_dtype(const Array& a, nb::handle out_dtype, float beta) {
  if (beta != 0) refuse(Error::Kind::value, "beta", "is not 0, so it needs an `out` to scale");
  return out_dtype.is_none() ? a.dtype : parse_dtype(out_dtype, "out_dtype");
}

Operand import_output(nb::handle out, nb::handle out_dtype, Device& device) {
  Operand output(out, "out", device, Access::write);
  if (out_dtype.is_none()) return output;
  const DType wanted = parse_dtype(out_dtype, "out_dtype");
  if (wanted != output.front().dtype) {
    refuse(Error::Kind::type, "out",
           "has type " + std::string(name_of(output.front().dtype)) + "; expected out_dtype, " +
               std::string(name_of(wanted)));
  }
  return output;
}

Operand prepare_output(const Operand& a, const Operand& b, nb::handle out, nb::handle out_dtype,
                       Device& device, float beta) {
  if (!out.is_none()) return import_output(out, out_dtype, device);
  return Operand::allocate_product(a, b, result_dtype(a.front(), out_dtype, beta));
}

}  // namespace slantile::python
