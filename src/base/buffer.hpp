#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace slantile {

struct FreeBytes {
  void operator()(std::byte* bytes) const { std::free(bytes); }
};
using Buffer = std::unique_ptr<std::byte, FreeBytes>;

/// Uninitialised memory aligned to a cache line, on huge pages if it is large. Throws Error.
Buffer allocate(int64_t bytes);

}  // namespace slantile
