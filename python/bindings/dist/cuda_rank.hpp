#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "slantile/cuda.hpp"
#include "slantile/dist.hpp"

namespace slantile::python {

/// Does the local work of one tensor-parallel call on a CUDA stream. The memory for its messages
/// belongs to the group's transport, which has to hand it to torch as tensors.
std::unique_ptr<dist::Device> cuda_rank(dist::Group& group, const cuda::Stream& stream);

}  // namespace slantile::python
