// A cache is one array [block][keys, values][this rank's heads][capacity][head size].
#include "model/cache.hpp"

#include <algorithm>
#include <cstring>

#include "base/buffer.hpp"
#include "model/fingerprint.hpp"
#include "model/model.hpp"

namespace slantile {
namespace {

/// A cache grows by half, and by at least this many tokens, so that copying it costs little.
constexpr int64_t kLeastGrowth = 64;

int64_t row_bytes(const model::Model& model) {
  return model.constants.head_size * size_of(model.options.dtype);
}

/// The matrices of a cache, each of which has a row for every token.
int64_t matrices(const model::Model& model) {
  return std::ssize(model.blocks) * 2 * model.kv_heads;
}

}  // namespace

KvCache::KvCache(const KvCache& other) : model_(other.model_) {
  const Claim claim(other);
  reporting_bad_alloc([&] { reallocate(other.size(), other); });
  size_ = other.size();
}

int64_t KvCache::bytes() const { return capacity_ * matrices(*model_) * row_bytes(*model_); }

void KvCache::truncate(int64_t size) {
  const Claim claim(*this);
  if (size < 0 || size > size_) fail_value("size is ", size, "; expected 0 to ", size_.load());
  size_ = size;
}

Matrix KvCache::rows_of(int64_t block, int64_t which) const {
  const int64_t matrix = (2 * block + which) * model_->kv_heads;
  return Matrix::row_major(memory_.get() + matrix * capacity_ * row_bytes(*model_),
                           model_->options.dtype, capacity_, model_->constants.head_size);
}

uint64_t KvCache::prepare_for(std::span<const int64_t> tokens) {
  const int64_t needed = size_ + std::ssize(tokens);
  if (needed > capacity_) {
    const int64_t wanted = std::max(needed + kLeastGrowth, capacity_ * 3 / 2);
    reallocate(std::min(wanted, model_->constants.context), *this);
  }
  auto digest = digests_.begin() + size_;
  for (const int64_t token : tokens) {
    digest[1] = model::digest_with(*digest, static_cast<uint64_t>(token));
    ++digest;
  }
  return *digest;
}

/// Takes new memory with the tokens of `from`, which may be this cache. A failure changes nothing.
void KvCache::reallocate(int64_t capacity, const KvCache& from) {
  const int64_t bytes = row_bytes(*model_);
  int64_t all_bytes = 0;
  if (__builtin_mul_overflow(capacity * bytes, matrices(*model_), &all_bytes)) {
    throw Error(Error::Kind::memory, "out of memory: the cache would exceed 2^63 bytes");
  }
  std::shared_ptr<std::byte> memory = allocate(all_bytes);
  for (int64_t matrix = 0; from.size() > 0 && matrix < matrices(*model_); ++matrix) {
    std::memcpy(memory.get() + matrix * capacity * bytes,
                from.memory_.get() + matrix * from.capacity_ * bytes,
                static_cast<size_t>(from.size() * bytes));
  }
  std::vector<uint64_t> digests(static_cast<size_t>(capacity + 1));
  std::copy_n(from.digests_.begin(), from.size() + 1, digests.begin());
  digests_ = std::move(digests);
  memory_ = std::move(memory);
  capacity_ = capacity;
}

}  // namespace slantile
