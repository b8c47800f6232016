// Loops that do one thing as fast as the hardware allows, for benchmarks to compare kernels with.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

template <class V, int kCount>
SLANTILE_LOCAL double sum_of_lanes(const typename V::Vec (&vectors)[kCount]) {
  double total = 0;
  SLANTILE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    float lanes[V::kLanes];
    V::store(lanes, vectors[i]);
    for (const float lane : lanes) total += lane;
  }
  return total;
}

/// As many chains as the microkernel has. Each starts elsewhere, or the compiler would merge them.
template <class V>
static double count_fmas(int64_t rounds, float one) {
  constexpr int kChains = V::kMr * V::kNrVectors;
  const typename V::Vec factor = V::broadcast(one);
  typename V::Vec chains[kChains];
  SLANTILE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = V::broadcast(static_cast<float>(i));
  const double start = sum_of_lanes<V>(chains);
  for (int64_t round = 0; round < rounds; ++round) {
    SLANTILE_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = V::accumulate(chains[i], factor, factor);
  }
  return sum_of_lanes<V>(chains) - start;
}

template <class V>
static double sum_streams(const float* values, int64_t stream_length) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  typename V::Vec sums[kReadStreams];
  SLANTILE_UNROLL
  for (int stream = 0; stream < kReadStreams; ++stream) sums[stream] = V::zero();
  for (int64_t line = 0; line < stream_length; line += kLine) {
    SLANTILE_UNROLL
    for (int stream = 0; stream < kReadStreams; ++stream) {
      const float* from = values + stream * stream_length + line;
      SLANTILE_UNROLL
      for (int64_t i = 0; i < kLine; i += V::kLanes) {
        sums[stream] = V::add(sums[stream], V::load(from + i));
      }
    }
  }
  return sum_of_lanes<V>(sums);
}

}  // namespace slantile::cpu
