#include <cuda_runtime_api.h>

#include <exception>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/fail.hpp"
#include "cuda/runtime/device.hpp"

namespace slantile::cuda {
namespace {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, which the caller's next check would report again.
  throw Error(status == cudaErrorMemoryAllocation ? Error::Kind::memory : Error::Kind::device,
              concat("CUDA: ", call, " failed: ", cudaGetErrorString(status)));
}

#define SLANTILE_CHECKED(function, ...) check(function(__VA_ARGS__), #function)

/// Runs `body` and then `cleanup`, and reports the first failure of either.
void run_then(FunctionRef<void()> body, FunctionRef<void()> cleanup) {
  std::exception_ptr failure;
  for (const FunctionRef<void()>& part : {body, cleanup}) {
    try {
      part();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

/// Runs set-up that touches no stream, in the mode that allows it while a graph is being captured.
void outside_capture(FunctionRef<void()> body) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  const auto exchange = [&] { SLANTILE_CHECKED(cudaThreadExchangeStreamCaptureMode, &mode); };
  exchange();
  run_then(body, exchange);
}

cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle); }

std::mutex setup_mutex;

const Gpu& gpu_at(int device) {
  static std::map<int, Gpu> gpus;
  const std::lock_guard lock(setup_mutex);
  if (const auto found = gpus.find(device); found != gpus.end()) return found->second;
  cudaDeviceProp properties{};
  outside_capture([&] { SLANTILE_CHECKED(cudaGetDeviceProperties, &properties, device); });
  if (properties.major < 8) {
    throw Error(Error::Kind::device,
                concat("CUDA device ", device, ", ", properties.name, ", has compute capability ",
                       properties.major, ".", properties.minor, "; expected 8.0 or later"));
  }
  return gpus[device] = {properties.name, 10 * properties.major + properties.minor,
                         properties.multiProcessorCount,
                         static_cast<int64_t>(properties.sharedMemPerBlockOptin),
                         properties.l2CacheSize};
}

/// Returns the library's own memory pool. The device's default pool empties at each
/// synchronisation, and its settings belong to the caller.
cudaMemPool_t pool_of(int device, const Gpu& gpu) {
  static std::map<int, cudaMemPool_t> pools;
  const std::lock_guard lock(setup_mutex);
  if (const auto found = pools.find(device); found != pools.end()) return found->second;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  auto kept = static_cast<uint64_t>(gpu.scratch_limit);
  outside_capture([&] {
    SLANTILE_CHECKED(cudaMemPoolCreate, &pool, &properties);
    SLANTILE_CHECKED(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &kept);
  });
  return pools[device] = pool;
}

/// Loads a kernel and lets it have all shared memory. The limit is the same for every launch, so
/// threads cannot lower it under each other.
void prepare(const void* entry, int device, const Gpu& gpu) {
  thread_local std::set<std::pair<const void*, int>> prepared;
  if (prepared.contains({entry, device})) return;
  outside_capture([&] {
    cudaFuncAttributes attributes{};
    SLANTILE_CHECKED(cudaFuncGetAttributes, &attributes, entry);
    SLANTILE_CHECKED(cudaFuncSetAttribute, entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                     static_cast<int>(gpu.shared_per_block - attributes.sharedSizeBytes));
  });
  prepared.insert({entry, device});
}

}  // namespace

void Device::use(const Stream& stream, FunctionRef<void(Device&)> body) {
  int previous = 0;
  SLANTILE_CHECKED(cudaGetDevice, &previous);
  const int ordinal = stream.device < 0 ? previous : stream.device;
  Device device({stream.handle, ordinal}, gpu_at(ordinal));
  // The device is set even if it is current already, since a new thread has no context until then.
  SLANTILE_CHECKED(cudaSetDevice, ordinal);
  const auto release = [&] {
    for (void* memory : device.allocations_) {
      SLANTILE_CHECKED(cudaFreeAsync, memory, handle_of(stream));
    }
  };
  run_then([&] { run_then([&] { body(device); }, release); },
           [&] {
             if (previous != ordinal) SLANTILE_CHECKED(cudaSetDevice, previous);
           });
}

std::byte* Device::allocate(int64_t bytes) {
  allocations_.reserve(allocations_.size() + 1);
  void* memory = nullptr;
  SLANTILE_CHECKED(cudaMallocFromPoolAsync, &memory, static_cast<size_t>(bytes > 0 ? bytes : 1),
                   pool_of(stream_.device, gpu_), handle_of(stream_));
  allocations_.push_back(memory);
  return static_cast<std::byte*>(memory);
}

void Device::launch(const void* entry, const Grid& grid, const void* argument,
                    size_t /*size*/) const {
  prepare(entry, stream_.device, gpu_);
  void* arguments[] = {const_cast<void*>(argument)};
  SLANTILE_CHECKED(cudaLaunchKernel, entry, dim3(static_cast<unsigned>(grid.blocks)),
                   dim3(static_cast<unsigned>(grid.threads)), arguments,
                   static_cast<size_t>(grid.shared_bytes), handle_of(stream_));
}

bool Device::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  SLANTILE_CHECKED(cudaStreamIsCapturing, handle_of(stream_), &status);
  return status != cudaStreamCaptureStatusNone;
}

void Device::wait() const { SLANTILE_CHECKED(cudaStreamSynchronize, handle_of(stream_)); }

}  // namespace slantile::cuda
