// The instructions that only compute capability 9.0 has, but for `wgmma`: barriers in shared
// memory, clusters of blocks, and the tensor memory accelerator (TMA). The CUDA emulator has none.
#pragma once

#include "cuda/hopper/tensor_map.hpp"
#include "cuda/runtime/threads.hpp"

namespace slantile::cuda {

/// Four warps in a row, which run a `wgmma` together.
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpLanes;

/// A value that is the same in all lanes, in a form that tells the compiler so.
SLANTILE_DEVICE int uniform(int value) { return shuffle(value, 0); }

// ---- Kernels, clusters and warp groups.

/// Waits until the stream's earlier kernels have ended, and lets the next one set itself up. A
/// kernel that `starts_early` touches no global memory before this.
SLANTILE_DEVICE void follow_earlier_kernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

SLANTILE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// A barrier for `threads` of the block. Number 0 is `sync_block`'s.
SLANTILE_DEVICE void sync_team(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

template <int kRegisters>
SLANTILE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
SLANTILE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Barriers of eight bytes. A phase ends when all have arrived and all expected bytes have
// come.

SLANTILE_DEVICE void init_barrier(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

SLANTILE_DEVICE void arrive(Shared barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

/// Arrives at the barrier of the cluster's block number `block`.
SLANTILE_DEVICE void arrive(Shared barrier, int block) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(barrier)),
      "r"(block)
      : "memory");
}

SLANTILE_DEVICE void arrive_and_expect(Shared barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

/// Waits for the end of the phase with this parity. A new barrier has just ended an odd one.
SLANTILE_DEVICE void await(Shared barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// ---- TMA. One thread moves a whole box. What lies outside the tensor is read as zeros, and is not
// written.

SLANTILE_DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// The coordinates of a box's corner, innermost first.
struct Corner {
  int x;
  int y;
  int z = 0;
};

SLANTILE_DEVICE void load_box(Shared to, const TensorMap& map, Corner at, Shared barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier))
      : "memory");
}

/// Loads a box into both blocks of a cluster, and counts it at the barrier of each.
SLANTILE_DEVICE void load_box_for_pair(Shared to, const TensorMap& map, Corner at, Shared barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier)), "h"(uint16_t{3})
      : "memory");
}

SLANTILE_DEVICE void store_box(const TensorMap& map, Corner at, Shared from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from))
      : "memory");
}

/// Waits until this thread's `store_box` calls have read their shared memory.
SLANTILE_DEVICE void wait_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Lets TMA and `wgmma` see this thread's stores to shared memory, after the next barrier.
SLANTILE_DEVICE void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Registers.

/// The reverse of `load_matrices`.
template <bool kTransposed>
SLANTILE_DEVICE void store_matrices(Shared row, const Chunk& m) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
                 : "memory");
  }
}

/// The larger of `peak` and |value|, or NaN if either is.
SLANTILE_DEVICE float raised_peak(float peak, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
  return peak;
}

SLANTILE_DEVICE uint32_t highest_of_lanes(uint32_t value) { return __reduce_max_sync(~0U, value); }

}  // namespace slantile::cuda
