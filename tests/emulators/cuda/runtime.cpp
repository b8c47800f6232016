// The host's stand-in for src/cuda/runtime/runtime.cu, and for the Hopper kernels.
#include "emulators/cuda/runtime.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"
#include "emulators/cuda/machine.hpp"

slantile::emulator::Counts& slantile::emulator::counts() {
  thread_local Counts counts;
  return counts;
}

namespace slantile::cuda {
namespace {

emulator::Graph* graph_of(const Stream& stream) {
  return static_cast<emulator::Graph*>(stream.handle);
}

void require(bool condition, const char* what) {
  if (!condition) throw Error(Error::Kind::device, concat("emulator: ", what));
}

void queue(const Stream& stream, std::function<void()> work) {
  if (graph_of(stream) == nullptr) return work();
  graph_of(stream)->launches.push_back(std::move(work));
}

std::shared_ptr<void> poisoned(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0)
    throw Error(Error::Kind::memory, "emulator: no memory");
  return {std::memset(memory, 0xff, bytes), std::free};
}

}  // namespace

void Device::use(const Stream& stream, FunctionRef<void(Device&)> body) {
  static const std::array<Gpu, emulator::kDevices> gpus{
      {{"emulated sm_90", 90, 3, 227 * 1024, 50 * kMiB},
       {"emulated sm_80", 80, 2, 163 * 1024, 40 * kMiB},
       {"emulated sm_86", 86, 3, 99 * 1024, 6 * kMiB},
       {"emulated sm_90 with little scratch", 90, 3, 227 * 1024, 50 * kMiB, 4096}}};
  Stream resolved = stream;
  resolved.device = std::max(stream.device, 0);
  Device device(resolved, gpus[resolved.device < emulator::kDevices ? resolved.device : 0]);
  body(device);
}

std::shared_ptr<void> Device::allocate_from_pool(int64_t bytes) const {
  emulator::counts().largest_allocation = std::max(emulator::counts().largest_allocation, bytes);
  const std::shared_ptr<void> memory = poisoned(bytes);
  if (is_capturing()) graph_of(stream_)->memory.push_back(memory);
  return memory;
}

void Device::clear(void* memory, int64_t bytes) const {
  queue(stream_, [=] { std::memset(memory, 0, bytes); });
}

void Device::launch(const void* entry, const Grid& grid, const void* argument, size_t size) const {
  const auto& kernel = *static_cast<const emulator::Kernel*>(entry);
  require(grid.blocks > 0 && grid.blocks <= INT32_MAX, "bad number of blocks");
  require(grid.threads > 0 && grid.threads % kWarpLanes == 0, "a block is not whole warps");
  require(grid.threads <= std::min(kernel.most_threads, 1024),
          "more threads than the launch bounds");
  require(grid.shared_bytes <= gpu_.shared_per_block, "more shared memory than the device has");
  ++emulator::counts().launches;
  emulator::counts().last_grid = grid;
  const auto* bytes = static_cast<const std::byte*>(argument);
  queue(stream_, [&kernel, grid, copy = std::vector<std::byte>(bytes, bytes + size)] {
    emulator::run_grid(kernel, grid, copy.data());
  });
}

bool Device::is_capturing() const { return graph_of(stream_) != nullptr; }

void Device::wait() const {
  require(!is_capturing(), "waited for a stream that is being captured");
}

void Device::transfer(void* to, const void* from, size_t bytes) const {
  wait();
  std::memcpy(to, from, bytes);
}

void Device::aside(FunctionRef<void(const Device&, std::byte*)> body) const {
  emulator::Counts before = emulator::counts();
  const std::shared_ptr<void> memory = poisoned(kAsideBytes);
  body(Device({nullptr, stream_.device}, gpu_), static_cast<std::byte*>(memory.get()));
  ++before.asides;
  emulator::counts() = before;
}

bool can_run_hopper(const Gpu& /*gpu*/) {
  return emulator::planted == emulator::Fault::idle_hopper;
}

bool suits_hopper(FormatPair /*formats*/, const QuantRows& /*x*/, const QuantRows& /*w*/,
                  const Matrix& /*out*/) {
  return true;
}
bool suits_hopper(const FlatTokens& x, const ConstMatrix& /*p2*/, const Quantized& /*out*/) {
  return x.first.cols % 8 == 0;
}

void launch_hopper_gemm(const Device& /*device*/, const Plan& /*plan*/, int64_t /*tiles*/,
                        DType /*dtype*/, const GemmBatch& /*batch*/, const Epilogue& /*epilogue*/,
                        bool /*zeros_padding*/) {}
void launch_hopper_quant_matmul(const Device& /*device*/, const Plan& /*plan*/,
                                QuantFormat /*x_format*/, const QuantRows& /*x*/,
                                const QuantRows& /*w*/, const Matrix& /*out*/,
                                const ConstVector& /*bias*/) {}
void launch_hopper_flat_quant(const Device& /*device*/, const FlatTokens& /*x*/,
                              const ConstMatrix& /*p1*/, const ConstMatrix& /*p2*/,
                              const Quantized& /*out*/, float /*clip_ratio*/) {}

}  // namespace slantile::cuda
