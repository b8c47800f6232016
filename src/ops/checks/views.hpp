// Checks of arguments that the operators share. Each names the argument in its error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/fail.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

/// The most elements along one axis, and the most entries in a batch.
inline constexpr int64_t kLargestSize = int64_t{1} << 48;

void check_size(std::string_view name, int64_t size);
void check_operand_type(std::string_view name, DType dtype);

/// Checks that `b` has the type of `a`, or that `a` is f32.
void check_type_pair(DType a, DType b);

/// Checks that a view of any type has sizes in range, an address, and an extent that fits 63 bits.
void check_view(std::string_view name, const ConstMatrix& view);
void check_view(std::string_view name, const ConstVector& view);

/// Checks each view of a batch, of any element type.
void check_views(std::string_view name, const ConstBatch& batch);

/// Checks each view of a batch, and that all have one operand type. An output may not be blocked.
void check_input(std::string_view name, const ConstBatch& batch);
void check_output(std::string_view name, const Batch& batch);

/// Checks that a [M, K] @ b [K, N] fits out [M, N]. The error names `entry` unless it is negative.
void check_product_shapes(const ConstMatrix& a, const ConstMatrix& b, const ConstMatrix& out,
                          int64_t entry = -1);

/// Checks a vector of `size` elements of an operand type.
void check_bias(const ConstVector& bias, int64_t size);

std::string shape_of(const ConstMatrix& matrix);

inline ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, vector.dtype, 1, vector.size, 0, vector.stride};
}

}  // namespace slantile::ops
