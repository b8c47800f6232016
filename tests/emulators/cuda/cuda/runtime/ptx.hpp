// The host's stand-in for src/cuda/runtime/ptx.hpp, which describes these functions. The emulator's
// include path finds this file first.
#pragma once

#include <cmath>

#include "emulators/cuda/instructions.hpp"
#include "emulators/cuda/shared_memory.hpp"
#include "format/floats.hpp"

#define SLANTILE_DEVICE inline
#define SLANTILE_UNROLLED
#define SLANTILE_ROLLED

namespace slantile::cuda {

template <class Body>
const void* entry_of() {
  static_assert(Body::kMostThreads * Body::kResidentBlocks <= 1536, "more than sm_86 holds");
  static constexpr emulator::Kernel kKernel{
      [](const void* body) { static_cast<const Body*>(body)->run(); }, Body::kMostThreads};
  return &kKernel;
}

inline int thread_index() { return emulator::position.thread; }
inline int thread_count() { return emulator::position.threads; }
inline int64_t block_index() { return emulator::position.block; }
inline int64_t block_count() { return emulator::position.blocks; }

using emulator::sync_block;
using emulator::sync_warp;

template <class T>
T shuffle(T value, int from_lane) {
  emulator::ShuffleInput input{0, from_lane};
  __builtin_memcpy(&input.bits, &value, sizeof value);
  uint64_t bits = 0;
  emulator::meet(emulator::shuffle, &input, &bits);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t ballot(bool vote) {
  uint32_t votes = 0;
  emulator::meet(emulator::ballot, &vote, &votes);
  return votes;
}

template <class T>
T load_shared(Shared from) {
  T value;
  emulator::shared::read(from, &value, sizeof value, alignof(T));
  return value;
}

template <class T>
void store_shared(Shared to, const T& value) {
  emulator::shared::write(to, &value, sizeof value, alignof(T));
}

template <class T>
T load_global(const void* from) {
  if (reinterpret_cast<uintptr_t>(from) % alignof(T) != 0) emulator::fault("misaligned load");
  return load_unaligned<T>(static_cast<const std::byte*>(from));
}

template <class T>
void store_global(void* to, const T& value) {
  if (reinterpret_cast<uintptr_t>(to) % alignof(T) != 0) emulator::fault("misaligned store");
  store_unaligned(static_cast<std::byte*>(to), value);
}

using emulator::draw_ticket;

template <int kBytes>
void copy_async(Shared to, const void* from) {
  emulator::shared::copy_async(to, from, kBytes, kBytes);
}

inline void copy_chunk_async(Shared to, const void* from, bool is_read) {
  emulator::shared::copy_async(to, from, is_read ? 16 : 0, 16);
}

using emulator::shared::commit_copies;

template <int kPending>
void wait_copies() {
  emulator::shared::wait_copies(kPending);
}

template <bool kTransposed>
Chunk load_matrices(Shared row) {
  Chunk matrices;
  emulator::meet(kTransposed ? emulator::load_matrices_transposed : emulator::load_matrices, &row,
                 &matrices);
  return matrices;
}

template <class Format, class Accumulator>
void mma(Format /*format*/, Accumulator (&acc)[4], const Chunk& a, uint32_t b0, uint32_t b1) {
  static_assert(std::is_same_v<Format, int8_t> == std::is_same_v<Accumulator, int32_t>);
  const emulator::MmaInput input{a, {b0, b1}};
  const emulator::Collective of_floats =
      std::is_same_v<Format, F16> ? emulator::mma_f16 : emulator::mma_bf16;
  emulator::meet(std::is_same_v<Format, int8_t> ? emulator::mma_int8 : of_floats, &input, acc);
}

inline int opaque(int value) { return value; }
inline float fused(float x, float y, float addend) { return __builtin_fmaf(x, y, addend); }
inline float clamped(float x, float low, float high) { return std::fmin(std::fmax(x, low), high); }
inline int count_bits(uint32_t word) { return __builtin_popcount(word); }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}

template <class Format>
uint32_t round_pair(Format format, float low, float high) {
  uint32_t pair = 0;
  write(format, reinterpret_cast<std::byte*>(&pair), low);
  write(format, reinterpret_cast<std::byte*>(&pair) + 2, high);
  return pair;
}

inline float f16_to_float(uint32_t pair) {
  return read(F16{}, reinterpret_cast<std::byte*>(&pair));
}

inline uint32_t multiply_bf16_pairs(uint32_t x, uint32_t y) {
  if (emulator::planted == emulator::Fault::bf16_denormals_flush && (x & 0x7f80U) == 0) x &= ~0x7fU;
  return round_pair(Bf16{}, float_of(x << 16) * float_of(y << 16),
                    float_of(x & 0xffff0000U) * float_of(y & 0xffff0000U));
}

}  // namespace slantile::cuda
