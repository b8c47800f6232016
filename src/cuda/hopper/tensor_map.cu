#include <cuda.h>

#include <cstring>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"
#include "cuda/hopper/tensor_map.hpp"

namespace slantile::cuda {

bool can_run_hopper(const Gpu& gpu) { return gpu.capability == 90; }

TensorMap map_of(const Tensor& tensor, const Box& box) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const auto axis = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[]{axis(tensor.length), axis(tensor.lines), axis(tensor.matrices)};
  const int64_t unused = round_up(tensor.length * tensor.element_bytes, 16);
  const cuuint64_t strides[]{axis(tensor.lines > 1 ? tensor.line_stride : unused),
                             axis(tensor.matrices > 1 ? tensor.matrix_stride : unused)};
  const cuuint32_t box_sizes[]{static_cast<cuuint32_t>(box.length),
                               static_cast<cuuint32_t>(box.lines), 1};
  const cuuint32_t steps[]{1, 1, 1};
  const CUtensorMapDataType type = tensor.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : tensor.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                               : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const int line_bytes = box.length * tensor.element_bytes;
  const CUtensorMapSwizzle swizzle = !box.is_swizzled   ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : line_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap encoded;
  const CUresult status =
      encode(&encoded, type, 3, const_cast<void*>(tensor.data), sizes, strides, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::device,
                concat("CUDA: cuTensorMapEncodeTiled failed with error ", int{status}));
  }
  TensorMap map;
  static_assert(sizeof map == sizeof encoded);
  std::memcpy(&map, &encoded, sizeof map);
  return map;
}

}  // namespace slantile::cuda
