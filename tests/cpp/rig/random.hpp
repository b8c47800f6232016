#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace slantile::rig {

/// SplitMix64. Unlike <random>'s distributions, it gives the same cases with every compiler.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  /// Both ends are included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

  template <class Range>
  auto pick(const Range& choices) {
    return std::begin(choices)[between(0, std::ssize(choices) - 1)];
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return pick<std::initializer_list<T>>(choices);
  }

 private:
  uint64_t state_;
};

}  // namespace slantile::rig
