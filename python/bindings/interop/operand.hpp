// The operands and output of a product, each of which is one array or a list of matrices.
#pragma once

#include "interop/array.hpp"

namespace slantile::python {

class Operand {
 public:
  /// `name` must outlive the operand.
  Operand(nb::handle object, std::string_view name, Device& device, Access access = Access::read);
  Operand(Array array, std::string_view name) : name_(name), array_(std::move(array)) {}

  /// Allocates a @ b: a list if `a` is one, else an array with the broadcast batch axes.
  static Operand allocate_product(const Operand& a, const Operand& b, DType dtype);

  [[nodiscard]] bool is_list() const { return list_.is_valid(); }
  [[nodiscard]] bool is_vector() const { return !is_list() && array_.ndim() == 1; }

  /// Returns the array, or the first entry of a list.
  [[nodiscard]] const Array& front() const { return entries_.empty() ? array_ : entries_.front(); }

  /// Adds an axis of size 1 with `following` axes after it, where the array has that many.
  void insert_axis(int64_t following);

  // These views are valid while this operand lives.
  [[nodiscard]] ConstBatch input() const;
  [[nodiscard]] Batch output() const;

  /// Returns the Python object for this output. Call it after writing the output.
  [[nodiscard]] nb::object finish() const;

 private:
  void append(Array entry, std::string_view name);
  [[nodiscard]] std::vector<BatchAxis> batch_axes() const;

  std::string_view name_;
  Array array_;
  nb::object list_;
  std::vector<Array> entries_;
  std::vector<ConstMatrix> inputs_;
  std::vector<Matrix> outputs_;
};

/// Returns the shape of a @ b. Where sizes disagree it takes `a`'s; the library then refuses them.
Shape product_shape(const ConstBatch& a, const ConstBatch& b);

/// Returns the type for a new output: `out_dtype`, or else that of `a`.
DType result_dtype(const Array& a, nb::handle out_dtype, float beta = 0);

/// Imports the caller's output, which must be of `out_dtype` unless that is None.
Operand import_output(nb::handle out, nb::handle out_dtype, Device& device);

/// Imports the caller's output, or allocates one for a @ b if `out` is None.
Operand prepare_output(const Operand& a, const Operand& b, nb::handle out, nb::handle out_dtype,
                       Device& device, float beta);

}  // namespace slantile::python
