#pragma once

#include <cstdint>

#include "base/inline.hpp"

namespace slantile {

SLANTILE_LOCAL constexpr int64_t ceil_div(int64_t value, int64_t by) {
  return (value + by - 1) / by;
}

SLANTILE_LOCAL constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

SLANTILE_LOCAL constexpr int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kPage = 4096;  ///< the smallest
inline constexpr int64_t kMiB = int64_t{1} << 20;

/// The indices from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return end <= begin; }

  /// At most `count` of these indices, from `from` on.
  [[nodiscard]] constexpr Range piece(int64_t from, int64_t count) const {
    return {from, from + count < end ? from + count : end};
  }
};

}  // namespace slantile
