// The instructions that kernels use. Outside cuda/hopper they use nothing else of CUDA, so
// that the tests can run their source on the host, where the CUDA emulator replaces this file.
//
// A kernel is a struct: its fields are the arguments, `run` is the body of a thread, and
// kMostThreads and kResidentBlocks bound its registers.
//
// In the layouts below, a lane is 4 g + t, and a pair is two 16-bit values in one word.
#pragma once

#include <cstddef>

#include "cuda/runtime/words.hpp"
#include "format/floats.hpp"

#define SLANTILE_DEVICE __device__ __forceinline__
#define SLANTILE_UNROLLED _Pragma("unroll")
#define SLANTILE_ROLLED _Pragma("unroll 1")

namespace slantile::cuda {

template <class Body>
__global__ void __launch_bounds__(Body::kMostThreads, Body::kResidentBlocks)
    enter(const __grid_constant__ Body body) {
  body.run();
}

template <class Body>
const void* entry_of() {
  return reinterpret_cast<const void*>(&enter<Body>);
}

SLANTILE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
SLANTILE_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
SLANTILE_DEVICE int64_t block_index() { return blockIdx.x; }
SLANTILE_DEVICE int64_t block_count() { return gridDim.x; }

// ---- Between threads. All lanes of a warp take part, and only the barriers order memory.

SLANTILE_DEVICE void sync_block() { __syncthreads(); }
SLANTILE_DEVICE void sync_warp() { __syncwarp(); }

template <class T>
SLANTILE_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(~0U, value, from_lane);
}

SLANTILE_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

// ---- Memory. Each address is aligned as its type is.

SLANTILE_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

SLANTILE_DEVICE uint32_t shared_address(Shared at) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory())) + at;
}

template <class T>
SLANTILE_DEVICE T load_shared(Shared from) {
  return *reinterpret_cast<const T*>(shared_memory() + from);
}

template <class T>
SLANTILE_DEVICE void store_shared(Shared to, const T& value) {
  *reinterpret_cast<T*>(shared_memory() + to) = value;
}

template <class T>
SLANTILE_DEVICE T load_global(const void* from) {
  __builtin_assume(__isGlobal(from));
  return *static_cast<const T*>(from);
}

template <class T>
SLANTILE_DEVICE void store_global(void* to, const T& value) {
  __builtin_assume(__isGlobal(to));
  *static_cast<T*>(to) = value;
}

/// Adds one to a counter that all blocks share, and returns its old value.
SLANTILE_DEVICE int64_t draw_ticket(int64_t* counter) {
  return static_cast<int64_t>(atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1));
}

/// Starts a copy of kBytes, to which both addresses are aligned. The instruction's form for fewer
/// bytes is not used, because compute-sanitizer counts it as a read of them all.
template <int kBytes>
SLANTILE_DEVICE void copy_async(Shared to, const void* from) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
                 "n"(kBytes)
                 : "memory");
  }
}

/// Starts a copy of 16 bytes, or of 16 zeros.
SLANTILE_DEVICE void copy_chunk_async(Shared to, const void* from, bool is_read) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore; }" ::"r"(shared_address(to)),
      "l"(from), "r"(int{is_read})
      : "memory");
}

/// Closes a group of this thread's copies.
SLANTILE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the last kPending groups. Other threads see them after the next barrier.
template <int kPending>
SLANTILE_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores.

/// Four 8 x 8 matrices of 16-bit values. Lane 8 i + r names row r of matrix i. Word i of the result
/// is the pair at row g, columns 2 t and 2 t + 1, of matrix i or of its transpose.
template <bool kTransposed>
SLANTILE_DEVICE Chunk load_matrices(Shared row) {
  Chunk m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

#define SLANTILE_MMA(shape_and_types, io)                                         \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : io(acc[0]), io(acc[1]), io(acc[2]), io(acc[3])                   \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

/// acc [16, 8] += a [16, K] @ b [K, 8], where K values take eight words. acc[i] is at row
/// g + 8 (i / 2), column 2 t + i % 2. Word i of `a` is word t + 4 (i / 2) of row g + 8 (i % 2), and
/// b0 and b1 are words t and t + 4 of column g.
SLANTILE_DEVICE void mma(Bf16 /*format*/, float (&acc)[4], const Chunk& a, uint32_t b0,
                         uint32_t b1) {
  SLANTILE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
SLANTILE_DEVICE void mma(F16 /*format*/, float (&acc)[4], const Chunk& a, uint32_t b0,
                         uint32_t b1) {
  SLANTILE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
SLANTILE_DEVICE void mma(int8_t /*format*/, int32_t (&acc)[4], const Chunk& a, uint32_t b0,
                         uint32_t b1) {
  SLANTILE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

#undef SLANTILE_MMA

// ---- Arithmetic.

/// Returns `value`, but hides it from the optimiser. What is derived from the result is then
/// recomputed after each call, instead of being hoisted out of a loop and held in registers.
SLANTILE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

SLANTILE_DEVICE float fused(float x, float y, float addend) { return __fmaf_rn(x, y, addend); }
SLANTILE_DEVICE float clamped(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
SLANTILE_DEVICE int count_bits(uint32_t word) { return __popc(word); }

/// Nibble i of `choice` says which of the eight bytes becomes byte i.
SLANTILE_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

SLANTILE_DEVICE uint32_t round_pair(Bf16 /*format*/, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
SLANTILE_DEVICE uint32_t round_pair(F16 /*format*/, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Converts the low half of `pair`.
SLANTILE_DEVICE float f16_to_float(uint32_t pair) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair)));
  return value;
}

/// Multiplies with an FMA, which keeps denormals. Its addend is -0, which keeps a zero's sign.
SLANTILE_DEVICE uint32_t multiply_bf16_pairs(uint32_t x, uint32_t y) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(x), "r"(y), "r"(0x80008000U));
  return pair;
}

}  // namespace slantile::cuda
