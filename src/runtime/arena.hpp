#pragma once

#include <cstddef>
#include <cstdint>

#include "base/buffer.hpp"
#include "base/math.hpp"

namespace slantile::cpu {

/// Equal parts of an arena, one for each worker of a call.
class Scratch {
 public:
  Scratch(std::byte* memory, int64_t stride) : memory_(memory), stride_(stride) {}

  /// The worker's part, aligned to a cache line.
  [[nodiscard]] std::byte* of(int64_t worker) const { return memory_ + worker * stride_; }

 private:
  std::byte* memory_;
  int64_t stride_;
};

/// Cuts a worker's scratch into uninitialised arrays, each aligned to a cache line. Without memory
/// it only counts, so the code that lays scratch out can also measure it.
class Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* start = memory_ != nullptr ? memory_ + bytes_ : nullptr;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): an array of pointers is meant.
    bytes_ += round_up(count * int64_t{sizeof(T)}, kCacheLine);
    return reinterpret_cast<T*>(start);
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  int64_t bytes_ = 0;
};

/// Working memory that grows to the largest call and is kept for the next, so that a repeated call
/// allocates nothing. An arena serves one call at a time.
class Arena {
 public:
  /// Ends the life of the last Scratch. Operators call this before they write any output, so that
  /// a lack of memory leaves nothing half written.
  Scratch take(int64_t workers, int64_t bytes_each);

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  Buffer buffer_;
  int64_t bytes_ = 0;
};

}  // namespace slantile::cpu
