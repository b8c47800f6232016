#include "ops/checks/views.hpp"

#include <cmath>

#include "base/math.hpp"

namespace slantile::ops {
namespace {

constexpr size_t kMostBatchAxes = 62;

double reach(int64_t size, int64_t stride) {
  return static_cast<double>(size - 1) * std::abs(static_cast<double>(stride));
}

void check_reach(std::string_view name, double bytes) {
  if (bytes >= 0x1p60) fail_value(name, " has strides that span more than 2^60 bytes");
}

/// Even an axis of one element or none needs a stride in range, because kernels multiply it.
void check_stride(std::string_view name, int64_t stride) {
  constexpr int64_t kLongest = int64_t{1} << 52;
  if (stride < -kLongest || stride > kLongest) {
    fail_value(name, " has a stride of ", stride, " bytes; expected strides of at most 2^52");
  }
}

template <class Byte>
void check_batch(std::string_view name, const BasicBatch<Byte>& batch) {
  if (batch.axes().size() > kMostBatchAxes) {
    fail_value(name, " has ", batch.axes().size(), " batch axes; expected at most ",
               kMostBatchAxes);
  }
  double entries = 1;
  double bytes = 0;
  for (const BatchAxis& axis : batch.axes()) {
    check_size(name, axis.size);
    if (axis.size == 0) continue;
    entries *= static_cast<double>(axis.size);
    bytes += reach(axis.size, axis.stride);
  }
  if (entries > kLargestSize) fail_value(name, " has ", entries, " entries; expected at most 2^48");
  check_reach(name, bytes);

  const int64_t distinct = batch.is_strided() ? smaller(batch.size(), 1) : batch.size();
  for (int64_t index = 0; index < distinct; ++index) {
    const ConstMatrix entry = batch[index];
    check_view(name, entry);
    if (entry.dtype != batch.first().dtype) {
      fail_type(name, "[", index, "] is ", name_of(entry.dtype), "; expected ",
                name_of(batch.first().dtype), ", as its first entry is");
    }
    if (!std::is_const_v<Byte> && entry.blocked != Blocked::none) {
      fail_value(name, " is in a blocked layout; expected a plain matrix");
    }
  }
}

}  // namespace

void check_size(std::string_view name, int64_t size) {
  if (size < 0 || size > kLargestSize) {
    fail_value(name, " has a size of ", size, "; expected 0 to 2^48");
  }
}

void check_operand_type(std::string_view name, DType dtype) {
  if (dtype != DType::bf16 && dtype != DType::f16 && dtype != DType::f32) {
    fail_type(name, " is ", name_of(dtype), "; expected bfloat16, float16 or float32");
  }
}

void check_type_pair(DType a, DType b) {
  if (a != b && a != DType::f32) {
    fail_type("a is ", name_of(a), " and b is ", name_of(b),
              "; expected the same type, or float32 for a");
  }
}

void check_view(std::string_view name, const ConstMatrix& view) {
  check_size(name, view.rows);
  check_size(name, view.cols);
  check_stride(name, view.row_stride);
  check_stride(name, view.col_stride);
  if (view.empty()) return;
  check_stride(name, view.block_stride);
  if (view.data == nullptr) fail_value(name, " is a null pointer, with shape ", shape_of(view));
  const int64_t blocked_size = view.blocked == Blocked::rows ? view.rows : view.cols;
  check_reach(name, reach(view.rows, view.row_stride) + reach(view.cols, view.col_stride) +
                        reach(ceil_div(blocked_size, kBlockWidth), view.block_stride));
}

void check_view(std::string_view name, const ConstVector& view) { check_view(name, as_row(view)); }

void check_views(std::string_view name, const ConstBatch& batch) { check_batch(name, batch); }

void check_input(std::string_view name, const ConstBatch& batch) {
  check_operand_type(name, batch.first().dtype);
  check_batch(name, batch);
}

void check_output(std::string_view name, const Batch& batch) {
  check_operand_type(name, batch.first().dtype);
  check_batch(name, batch);
}

void check_product_shapes(const ConstMatrix& a, const ConstMatrix& b, const ConstMatrix& out,
                          int64_t entry) {
  const auto where = [&] { return entry < 0 ? "" : concat("in entry ", entry, ", "); };
  if (a.cols != b.rows) {
    fail_value(where(), "a is ", shape_of(a), " and b is ", shape_of(b), "; expected b to have ",
               a.cols, " rows");
  }
  if (out.rows != a.rows || out.cols != b.cols) {
    fail_value(where(), "out is ", shape_of(out), "; expected [", a.rows, ", ", b.cols, "]");
  }
}

void check_bias(const ConstVector& bias, int64_t size) {
  check_operand_type("bias", bias.dtype);
  check_view("bias", bias);
  if (bias.size != size) fail_value("bias has ", bias.size, " elements; expected N = ", size);
}

std::string shape_of(const ConstMatrix& matrix) {
  return concat("[", matrix.rows, ", ", matrix.cols, "]");
}

}  // namespace slantile::ops
