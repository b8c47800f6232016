// The host's stand-in for src/cuda/runtime/runtime.cu.
#include "emulators/cuda/runtime.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "base/fail.hpp"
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

}  // namespace

void Device::use(const Stream& stream, FunctionRef<void(Device&)> body) {
  static const std::array<Gpu, emulator::kDevices> gpus{
      {{"emulated sm_90", 90, 3, 227 * 1024, 50 * kMiB},
       {"emulated sm_80", 80, 2, 163 * 1024, 40 * kMiB},
       {"emulated sm_86", 86, 3, 99 * 1024, 6 * kMiB},
       {"emulated sm_90 with little scratch", 90, 3, 227 * 1024, 50 * kMiB, 4096}}};
  require(stream.device < emulator::kDevices, "no such device");
  Device device(stream, gpus[std::max(stream.device, 0)]);
  const auto release = [](std::vector<void*>* allocations) {
    for (void* memory : *allocations) std::free(memory);
  };
  const std::unique_ptr<std::vector<void*>, decltype(release)> guard(&device.allocations_);
  body(device);
}

std::byte* Device::allocate(int64_t bytes) {
  emulator::counts().largest_allocation = std::max(emulator::counts().largest_allocation, bytes);
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0)
    throw Error(Error::Kind::memory, "emulator: no memory");
  auto* start = static_cast<std::byte*>(std::memset(memory, 0xff, bytes));
  if (is_capturing()) {
    graph_of(stream_)->memory.emplace_back(start, std::free);
  } else {
    allocations_.push_back(memory);
  }
  return start;
}

void Device::launch(const void* entry, const Grid& grid, const void* argument, size_t size) const {
  const auto& kernel = *static_cast<const emulator::Kernel*>(entry);
  require(grid.blocks > 0 && grid.blocks <= INT32_MAX, "bad number of blocks");
  require(grid.threads > 0 && grid.threads % kWarpLanes == 0, "a block is not whole warps");
  require(grid.threads <= std::min(kernel.most_threads, 1024),
          "more threads than the launch bounds");
  require(grid.shared_bytes <= gpu_.shared_per_block, "more shared memory than the device has");
  ++emulator::counts().launches;
  const auto* bytes = static_cast<const std::byte*>(argument);
  auto run = [&kernel, grid, copy = std::vector<std::byte>(bytes, bytes + size)] {
    emulator::run_grid(kernel, grid, copy.data());
  };
  if (!is_capturing()) return run();
  graph_of(stream_)->launches.emplace_back(std::move(run));
}

bool Device::is_capturing() const { return graph_of(stream_) != nullptr; }

void Device::wait() const {
  require(!is_capturing(), "waited for a stream that is being captured");
}

}  // namespace slantile::cuda
