// runtime.cu against a mock of CUDA's runtime, which keeps its rules on contexts and on captures.
#include <gtest/gtest.h>

#include "cuda/runtime/runtime.cu"

namespace {

constexpr int kWithoutPools = 3;
const auto kCaptured = reinterpret_cast<cudaStream_t>(1);
const auto kFresh = reinterpret_cast<cudaStream_t>(2);

struct Mock {
  int current = 0;
  std::set<int> contexts;
  bool some_thread_captures = false;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  int from_pool = 0;
  int from_device = 0;
} mock;

/// Almost any call makes a context on the current device.
cudaError_t call() {
  mock.contexts.insert(mock.current);
  return cudaSuccess;
}

cudaError_t unsafe_call() {
  const bool is_allowed = !mock.some_thread_captures || mock.mode == cudaStreamCaptureModeRelaxed;
  EXPECT_TRUE(is_allowed) << "the capture is spoilt";
  return call();
}

cudaError_t counted(int& live, int change, void** memory = nullptr) {
  live += change;
  if (memory != nullptr) *memory = &mock;
  return unsafe_call();
}

int get_state(int device, unsigned* /*flags*/, int* is_active) {
  *is_active = static_cast<int>(mock.contexts.count(device));
  return 0;
}

cudaError_t find_entry(const char* name, void** function) {
  EXPECT_STREQ(name, "cuDevicePrimaryCtxGetState");
  *function = reinterpret_cast<void*>(get_state);
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "mock"; }
cudaError_t cudaGetDevice(int* device) {
  *device = mock.current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  mock.current = device;
  return call();
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* of, int) {
  of->major = 9;
  return call();
}
cudaError_t cudaDeviceGetAttribute(int* has_pools, cudaDeviceAttr, int device) {
  *has_pools = device != kWithoutPools;
  return call();
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mock.mode);
  return call();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream == kCaptured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return call();
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  EXPECT_EQ(flags, cudaStreamNonBlocking);
  *stream = kFresh;
  return call();
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  EXPECT_NE(stream, kCaptured);
  return unsafe_call();
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* of) {
  EXPECT_NE(of->location.id, kWithoutPools);
  *pool = reinterpret_cast<cudaMemPool_t>(&mock);
  return unsafe_call();
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return unsafe_call(); }
cudaError_t cudaMallocFromPoolAsync(void** memory, size_t, cudaMemPool_t, cudaStream_t) {
  return counted(mock.from_pool, 1, memory);
}
cudaError_t cudaFreeAsync(void*, cudaStream_t) { return counted(mock.from_pool, -1); }
cudaError_t cudaMalloc(void** memory, size_t) { return counted(mock.from_device, 1, memory); }
cudaError_t cudaFree(void*) { return counted(mock.from_device, -1); }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) {
  return unsafe_call();
}
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return call(); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return unsafe_call(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return unsafe_call(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return call(); }
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return find_entry(name, function);
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult*) {
  return find_entry(name, function);
}
#endif

namespace slantile::cuda {
namespace {

TEST(CudaRuntime, ANewThreadMakesNoContextOnDeviceZero) {
  mock = {};
  Device::use({nullptr, 1}, [](Device& device) { device.allocate(8); });
  EXPECT_EQ(mock.contexts, std::set{1});
}

TEST(CudaRuntime, ADeviceInUseIsCurrentAgainEvenAfterAnError) {
  mock = {.current = 0, .contexts = {0}};
  EXPECT_THROW(Device::use({nullptr, 2}, [](Device& /*device*/) { fail_value("bad"); }), Error);
  EXPECT_EQ(mock.current, 0);
}

TEST(CudaRuntime, ScratchLeavesAnotherThreadsCaptureAlone) {
  mock = {.some_thread_captures = true};
  Device::use({}, [](Device& device) {
    device.allocate(8);
    EXPECT_EQ(mock.from_pool, 1);
  });
  EXPECT_EQ(mock.from_pool, 0);
  EXPECT_EQ(mock.mode, cudaStreamCaptureModeGlobal);
}

TEST(CudaRuntime, AGpuWithoutPoolsStillHasScratch) {
  mock = {};
  Device::use({nullptr, kWithoutPools}, [](Device& device) {
    device.allocate(8);
    EXPECT_EQ(mock.from_device, 1);
  });
  EXPECT_EQ(mock.from_device, 0);
  EXPECT_THROW(Device::use({kCaptured, kWithoutPools}, [](Device& device) { device.allocate(8); }),
               Error);
}

TEST(CudaRuntime, WorkAsideCanWaitDuringACapture) {
  mock = {.some_thread_captures = true};
  Device::use({kCaptured, 0}, [](Device& device) {
    device.aside([](const Device& aside, std::byte* memory) {
      EXPECT_EQ(aside.stream().handle, kFresh);
      aside.transfer(memory, "", 1);
    });
  });
  EXPECT_EQ(mock.mode, cudaStreamCaptureModeGlobal);
}

}  // namespace
}  // namespace slantile::cuda
