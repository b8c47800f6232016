#include "base/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/fail.hpp"
#include "base/math.hpp"

namespace slantile {

Buffer allocate(int64_t bytes) {
  constexpr int64_t kHugePage = 2 * kMiB;
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(alignment), size) != 0) {
    throw Error(Error::Kind::memory, concat("out of memory: could not allocate ", bytes, " bytes"));
  }
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return Buffer(static_cast<std::byte*>(memory));
}

}  // namespace slantile
