// Kernel launches, and the collectives of a warp or a block.
#pragma once

#include <type_traits>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/ptx.hpp"

namespace slantile::cuda {

template <class Body>
void launch(const Device& device, const Grid& grid, const Body& body) {
  static_assert(std::is_trivially_copyable_v<Body> && sizeof body <= 4096);
  if (grid.blocks > 0) device.launch(entry_of<Body>(), grid, &body, sizeof body);
}

/// Launches a block for each piece of work. The GPU deals them out as multiprocessors come free, so
/// a kernel on another stream, such as NCCL's, slows this one only by the share that it takes.
template <class Body>
void launch_pieces(const Device& device, int64_t pieces, int64_t shared_bytes, const Body& body) {
  launch(device, {smaller(pieces, INT32_MAX), Body::kMostThreads, shared_bytes}, body);
}

SLANTILE_DEVICE int lane_index() { return static_cast<int>(thread_index() & 31U); }
SLANTILE_DEVICE int warp_index() { return thread_index() >> 5; }

/// Clamps `value` to [0, most]. Do not compare the result with `most` for equality if `value` has
/// 32 bits: for sm_90, ptxas 13.0 merges that test into the clamp, and gets it wrong.
template <class T>
SLANTILE_DEVICE int within(T value, int most) {
  return value < 0 ? 0 : value > most ? most : static_cast<int>(value);
}

/// The inclusive prefix sum over the lanes of a warp.
template <class T>
SLANTILE_DEVICE T running_sum(T value) {
  SLANTILE_UNROLLED
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const T earlier = shuffle(value, (lane_index() - distance) & 31);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

/// Combines the values of each kLanes neighbours in a fixed order. All of them get the result.
template <int kLanes = kWarpLanes, class T, class Combine>
SLANTILE_DEVICE T across_lanes(T value, Combine combine) {
  SLANTILE_UNROLLED
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, shuffle(value, lane_index() ^ distance));
  }
  return value;
}

inline constexpr int kAcrossBlockBytes = 256;

/// Combines the values of a whole block, through kAcrossBlockBytes at `room`, which is in use until
/// the next barrier. Combining with zero must change nothing.
template <class T, class Combine>
SLANTILE_DEVICE T across_block(T value, Shared room, Combine combine) {
  value = across_lanes(value, combine);
  if (lane_index() == 0) store_shared(room + warp_index() * sizeof(T), value);
  sync_block();
  const bool has_warp = lane_index() * kWarpLanes < thread_count();
  return across_lanes(has_warp ? load_shared<T>(room + lane_index() * sizeof(T)) : T{0}, combine);
}

/// Calls `visit(i, j, part)` with the indices of each of a thread's `mma` accumulators.
template <class Accumulator, int kDown, int kAcross, class Visit>
SLANTILE_DEVICE void for_each_accumulator(const Accumulator (&/*acc*/)[kDown][kAcross][4],
                                          const Visit& visit) {
  SLANTILE_UNROLLED
  for (int index = 0; index < kDown * kAcross * 4; ++index) {
    visit(index / 4 / kAcross, index / 4 % kAcross, index % 4);
  }
}

/// Runs `steps` steps over a ring of kStages buffers, each filled by `fill(step, stage)` well
/// before `use(step, stage)`. All shared memory is free again afterwards.
template <int kStages, class Fill, class Use>
SLANTILE_DEVICE void pipeline(int64_t steps, const Fill& fill, const Use& use) {
  int stage = 0;
  SLANTILE_ROLLED
  for (int64_t step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      wait_copies<kStages - 2>();
      sync_block();
    }
    if (step + kStages - 1 < steps) fill(step + kStages - 1, stage);
    commit_copies();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if (step >= 0) use(step, stage);
  }
  sync_block();
}

}  // namespace slantile::cuda
