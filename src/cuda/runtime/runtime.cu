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

/// Runs calls that CUDA would otherwise refuse while any thread captures a graph.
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

/// Whether the process uses the device. The runtime cannot say, so this asks the driver.
bool has_context(int device) {
  using GetState = int (*)(int device, unsigned* flags, int* is_active);
  static const auto get_state =
      reinterpret_cast<GetState>(driver_function("cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int is_active = 0;
  return get_state(device, &flags, &is_active) != 0 || is_active != 0;
}

/// Returns the library's own memory pool, or null on a GPU without pools. The device's default pool
/// empties at each synchronisation, and its settings belong to the caller.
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
    int has_pools = 0;
    SLANTILE_CHECKED(cudaDeviceGetAttribute, &has_pools, cudaDevAttrMemoryPoolsSupported, device);
    if (has_pools == 0) return;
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

struct Aside {
  cudaStream_t stream = nullptr;
  void* memory = nullptr;  ///< never freed, since cudaFree waits for the whole device
};

Aside aside_of(int device) {
  static std::map<int, Aside> asides;
  const std::lock_guard lock(setup_mutex);
  Aside& aside = asides[device];
  if (aside.stream == nullptr) {
    SLANTILE_CHECKED(cudaStreamCreateWithFlags, &aside.stream, cudaStreamNonBlocking);
  }
  if (aside.memory == nullptr) SLANTILE_CHECKED(cudaMalloc, &aside.memory, Device::kAsideBytes);
  return aside;
}

}  // namespace

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  SLANTILE_CHECKED(cudaGetDriverEntryPointByVersion, name, &function, 12000, cudaEnableDefault);
#else
  SLANTILE_CHECKED(cudaGetDriverEntryPoint, name, &function, cudaEnableDefault);
#endif
  if (function == nullptr)
    throw Error(Error::Kind::device, concat("CUDA: the driver lacks ", name));
  return function;
}

void Device::use(const Stream& stream, FunctionRef<void(Device&)> body) {
  int previous = 0;
  SLANTILE_CHECKED(cudaGetDevice, &previous);
  Stream resolved = stream;
  if (stream.device < 0) resolved.device = previous;
  // A new thread has no context until this call, and almost any other would make one on device 0.
  SLANTILE_CHECKED(cudaSetDevice, resolved.device);
  run_then(
      [&] {
        Device device(resolved, gpu_at(resolved.device));
        body(device);
      },
      [&] {
        // A new thread reports device 0, and setting that would make a context there too.
        if (previous != resolved.device && has_context(previous)) {
          SLANTILE_CHECKED(cudaSetDevice, previous);
        }
      });
}

std::shared_ptr<void> Device::allocate_from_pool(int64_t bytes) const {
  const cudaMemPool_t pool = pool_of(stream_.device, gpu_);
  const cudaStream_t stream = handle_of(stream_);
  const auto size = static_cast<size_t>(bytes);
  if (pool == nullptr && is_capturing()) {
    fail_value(gpu_.name, " has no memory pools; in a capture, expected a Stream with `allocate`");
  }
  void* memory = nullptr;
  outside_capture([&] {
    if (pool == nullptr) return SLANTILE_CHECKED(cudaMalloc, &memory, size);
    SLANTILE_CHECKED(cudaMallocFromPoolAsync, &memory, size, pool, stream);
  });
  // Freeing fails only after a fault on the device, which the next call reports.
  return {memory, [pool, stream](void* used) {
            cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
            cudaThreadExchangeStreamCaptureMode(&mode);
            pool != nullptr ? cudaFreeAsync(used, stream) : cudaFree(used);
            cudaThreadExchangeStreamCaptureMode(&mode);
          }};
}

void Device::clear(void* memory, int64_t bytes) const {
  SLANTILE_CHECKED(cudaMemsetAsync, memory, 0, static_cast<size_t>(bytes), handle_of(stream_));
}

void Device::launch(const void* entry, const Grid& grid, const void* argument,
                    size_t /*size*/) const {
  prepare(entry, stream_.device, gpu_);
  void* arguments[] = {const_cast<void*>(argument)};
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                            dim3(static_cast<unsigned>(grid.threads)),
                            static_cast<size_t>(grid.shared_bytes),
                            handle_of(stream_),
                            attributes,
                            0};
  const auto set = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (grid.cluster > 1) {
    set(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1,
                                                           1};
  }
  if (grid.starts_early) {
    set(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  SLANTILE_CHECKED(cudaLaunchKernelExC, &config, entry, arguments);
}

bool Device::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  SLANTILE_CHECKED(cudaStreamIsCapturing, handle_of(stream_), &status);
  return status != cudaStreamCaptureStatusNone;
}

void Device::wait() const {
  outside_capture([&] { SLANTILE_CHECKED(cudaStreamSynchronize, handle_of(stream_)); });
}

void Device::transfer(void* to, const void* from, size_t bytes) const {
  SLANTILE_CHECKED(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, handle_of(stream_));
  wait();
}

void Device::aside(FunctionRef<void(const Device&, std::byte*)> body) const {
  outside_capture([&] {
    const Aside aside = aside_of(stream_.device);
    body(Device({aside.stream, stream_.device}, gpu_), static_cast<std::byte*>(aside.memory));
  });
}

}  // namespace slantile::cuda
