#pragma once

#include <atomic>
#include <memory>
#include <new>

namespace slantile::dist {

/// Leaks `memory` on purpose. After a call has failed midway, the transport may still write a late
/// message to its buffers, so they must last until the process ends. They stay reachable from a
/// static list, so that leak checkers do not report them.
template <class T, class Deleter>
void leak(std::unique_ptr<T, Deleter>& memory) noexcept {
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
