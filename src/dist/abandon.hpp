#pragma once

#include <atomic>
#include <memory>
#include <new>

namespace slantile::dist {

/// After a call has broken off, a late message may still reach its buffers, so they last until the
/// process ends. Listing them tells a leak checker that this is meant.
template <class T, class Deleter>
void abandon(std::unique_ptr<T, Deleter>& memory) noexcept {
  struct Entry {
    const void* memory;
    const Entry* next;
  };
  static std::atomic<const Entry*> newest{nullptr};
  const void* kept = memory.release();
  auto* entry = new (std::nothrow) Entry{kept, nullptr};
  if (entry != nullptr) entry->next = newest.exchange(entry);
}

}  // namespace slantile::dist
