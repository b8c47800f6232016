#pragma once

#include <span>

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

void copy_matrix(const Device& device, const ConstMatrix& from, const Matrix& to);

/// The parts differ only in their addresses. A bias of size 0 is none.
void add_matrices(const Device& device, std::span<const ConstMatrix> parts, const ConstVector& bias,
                  const Matrix& out);

}  // namespace slantile::cuda
