// All that the back end asks of the CUDA runtime. runtime.cu provides it, and so does the CUDA
// emulator in tests/emulators/cuda.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/function_ref.hpp"
#include "base/math.hpp"
#include "slantile/cuda.hpp"

namespace slantile::cuda {

struct Gpu {
  std::string name;
  int capability = 0;  ///< 90 for 9.0
  int64_t multiprocessors = 0;
  int64_t shared_per_block = 0;
  int64_t l2_bytes = 0;
  /// The most device memory that one call of an operator takes.
  int64_t scratch_limit = 64 * kMiB;

  /// The blocks that the GPU holds at once, if registers allow `most` on a multiprocessor.
  [[nodiscard]] int64_t resident_blocks(int64_t shared_bytes, int64_t most) const {
    constexpr int64_t kReserved = 1024;  // by the driver, for each block
    const int64_t fit = (shared_per_block + kReserved) / (shared_bytes + kReserved);
    return multiprocessors * smaller(most, fit);
  }
};

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  // These two need compute capability 9.0.
  int cluster = 1;            ///< blocks
  bool starts_early = false;  ///< whether it may start while the stream's last kernel still runs
};

/// Finds a function of the driver, which the library does not link.
void* driver_function(const char* name);

/// One stream of one GPU, for the length of one call.
class Device {
 public:
  /// Runs `body` with the stream's device current, then gives back what it allocated.
  static void use(const Stream& stream, FunctionRef<void(Device&)> body);

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const Stream& stream() const { return stream_; }

  /// Uninitialised memory, aligned to 256 bytes, for work that is queued during this call.
  std::byte* allocate(int64_t bytes) {
    bytes = bytes > 0 ? bytes : 1;
    allocations_.push_back(stream_.allocate != nullptr ? stream_.allocate(stream_, bytes)
                                                       : allocate_from_pool(bytes));
    return static_cast<std::byte*>(allocations_.back().get());
  }

  /// Queues the zeroing of device memory.
  void clear(void* memory, int64_t bytes) const;

  /// Queues the kernel at `entry`, with a copy of its one argument.
  void launch(const void* entry, const Grid& grid, const void* argument, size_t size) const;

  [[nodiscard]] bool is_capturing() const;

  /// Returns when the stream's work is done.
  void wait() const;

  /// Copies to or from the host, and waits for the copy.
  void transfer(void* to, const void* from, size_t bytes) const;

  static constexpr size_t kAsideBytes = kMiB;

  /// Runs `body` on a stream and kAsideBytes of memory that the library keeps for this GPU, so that
  /// it may wait even during a capture. The caller lets in one thread at a time.
  void aside(FunctionRef<void(const Device&, std::byte* memory)> body) const;

 private:
  Device(const Stream& stream, const Gpu& gpu) : stream_(stream), gpu_(gpu) {}

  [[nodiscard]] std::shared_ptr<void> allocate_from_pool(int64_t bytes) const;

  Stream stream_;
  const Gpu& gpu_;
  std::vector<std::shared_ptr<void>> allocations_;
};

}  // namespace slantile::cuda
