#pragma once

#include "base/fail.hpp"
#include "slantile/decoder.hpp"

namespace slantile {

/// While it lives, no other call can use the cache.
class KvCache::Claim {
 public:
  explicit Claim(const KvCache& cache) : cache_(cache) { take(cache); }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { release(cache_); }

  static void take(const KvCache& cache) {
    if (cache.in_use_.exchange(true)) {
      fail_value("the cache is in use: it was passed twice, or another thread has it");
    }
  }
  static void release(const KvCache& cache) { cache.in_use_ = false; }

 private:
  const KvCache& cache_;
};

}  // namespace slantile
