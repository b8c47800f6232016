// Describes an array in global memory to TMA.
#pragma once

#include <cstddef>
#include <cstdint>

namespace slantile::cuda {

/// CUDA's CUtensorMap. A kernel must use the copy in its argument.
struct alignas(64) TensorMap {
  std::byte opaque[128];
};

/// Matrices of contiguous lines. The address and the strides are multiples of 16 bytes. A stride is
/// ignored where there is only one line or matrix.
struct Tensor {
  const void* data;
  int element_bytes;
  int64_t length;  ///< of a line, in elements
  int64_t lines;
  int64_t line_stride;
  int64_t matrices = 1;
  int64_t matrix_stride = 0;
};

/// What one instruction moves. With a swizzle, a line takes 32, 64 or 128 bytes of shared memory,
/// and the number of each of its chunks is combined by exclusive or with the address's bits from 7
/// up.
struct Box {
  int length;
  int lines;
  bool is_swizzled = true;
};

TensorMap map_of(const Tensor& tensor, const Box& box);

/// Whether TMA takes lines of `bytes` that lie `stride` apart.
constexpr bool is_tma_stride(int64_t stride, int64_t bytes) {
  return stride % 16 == 0 && stride >= bytes && stride < int64_t{1} << 40;
}

/// Coordinates have 32 bits. Below this size, those of a box past the edge fit too.
inline constexpr int64_t kLongestTmaAxis = int64_t{1} << 30;

}  // namespace slantile::cuda
