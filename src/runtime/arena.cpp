#include "runtime/arena.hpp"

#include "base/math.hpp"

namespace slantile::cpu {

Scratch Arena::take(int64_t workers, int64_t bytes_each) {
  // Parts are whole pages apart, so one worker's prefetches never take another's cache lines.
  const int64_t stride = round_up(bytes_each, 4096);
  if (workers * stride > bytes_) {
    buffer_.reset();
    bytes_ = 0;
    buffer_ = allocate(workers * stride);
    bytes_ = workers * stride;
  }
  return {buffer_.get(), stride};
}

}  // namespace slantile::cpu
