# The CUDA emulator (tests/cuda) builds these kernels and this host code too, with or without CUDA.
set(kernels dot.cu matrices.cu gemm/general.cu gemm/ragged.cu quant/flat_quant.cu
            quant/quant_matmul.cu quant/quantize.cu)
add_library(slantile_cuda_host OBJECT EXCLUDE_FROM_ALL
  gemm/driver.cpp
  gemm/planner.cpp
  quant/planner.cpp
  ../ops/cuda/known_answers.cpp
  ../ops/cuda/matrices.cpp
  ../ops/cuda/planning.cpp
  ../ops/cuda/products.cpp
  ../ops/cuda/quant.cpp
  ../ops/cuda/self_test.cpp
)
target_include_directories(slantile_cuda_host PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
set_target_properties(slantile_cuda_host PROPERTIES CXX_VISIBILITY_PRESET hidden
                      VISIBILITY_INLINES_HIDDEN ON)
if(NOT slantile_with_cuda)
  return()
endif()

slantile_cuda_objects(slantile_kernels "${SLANTILE_CUDA_ARCHITECTURES}" runtime/runtime.cu ${kernels})
slantile_cuda_objects(slantile_hopper 90a-real hopper/flat_quant.cu hopper/gemm.cu
                      hopper/quant_matmul.cu hopper/tensor_map.cu)

# Whatever links this directly takes in its objects. The runtime is static, so that the result also
# loads where there is no driver.
add_library(slantile_cuda INTERFACE)
target_sources(slantile_cuda INTERFACE $<TARGET_OBJECTS:slantile_cuda_host>
               $<TARGET_OBJECTS:slantile_kernels> $<TARGET_OBJECTS:slantile_hopper>)
target_link_libraries(slantile_cuda INTERFACE CUDA::cudart_static)
