#pragma once

#include <cstdint>

namespace slantile::cuda {

inline constexpr int kWarpLanes = 32;

/// A byte offset into the block's shared memory.
using Shared = uint32_t;

/// What one instruction moves: 8 or 16 bytes.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};
using Chunk = Words<4>;

}  // namespace slantile::cuda
