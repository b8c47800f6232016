#pragma once

#include <utility>

namespace slantile {

/// The calling thread's own T. Unlike a plain thread_local, it also serves a call made after the
/// thread's destructors have run, as from an atexit handler: that gets a new T, which is not freed.
template <class T>
T& per_thread() {
  thread_local T* kept = nullptr;
  thread_local bool ended = false;
  struct Owner {
    ~Owner() {
      delete std::exchange(kept, nullptr);
      ended = true;
    }
  };
  if (kept != nullptr) return *kept;
  kept = new T{};
  if (!ended) {
    thread_local const Owner owner;
  }
  return *kept;
}

}  // namespace slantile
