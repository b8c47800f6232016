// What the Hopper products share. A block's first warp group brings operands into a ring of stages,
// and its other groups multiply them. Blocks stay, so that one tile's loads overlap the last's
// stores.
#pragma once

#include <utility>

#include "cuda/hopper/kernels.hpp"
#include "cuda/hopper/wgmma.hpp"

namespace slantile::cuda {

/// A place in a ring of stages, each of which has barriers.
struct Turn {
  int stage = 0;
  uint32_t parity = 0;  ///< of the lap

  SLANTILE_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

/// Calls `load(warp)` in the first warp group, which hands most of its registers to those that call
/// `multiply(warp)`. Each role counts its warps from 0.
template <int kGroups, class Load, class Multiply>
SLANTILE_DEVICE void take_roles(const Load& load, const Multiply& multiply) {
  const int warp = uniform(warp_index());
  if (warp < kGroupWarps) {
    shrink_registers<56>();
    load(warp);
  } else {
    grow_registers<kGroups == 1 ? 200 : 224>();
    multiply(warp - kGroupWarps);
  }
}

/// TMA is slower to fill a line with zeros than to load it, so a box is no taller than its matrix.
/// What a stage then holds below reaches only results that are not stored.
inline int box_lines(int64_t rows, int most) { return static_cast<int>(smaller(rows, most)); }

/// Calls `run` with the index of the plan's tile among `tiles`, as a constant.
template <size_t kCount, class Run>
void with_tile(const HopperTile (&tiles)[kCount], const Plan& plan, const Run& run) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...> /*all*/) {
    ((tiles[kIndex].rows == plan.tile_m && tiles[kIndex].cols == plan.tile_n
          ? run(std::integral_constant<size_t, kIndex>{})
          : void()),
     ...);
  }
  (std::make_index_sequence<kCount>{});
}

/// Blocks have fixed shares of the tiles. Where other work may hold some multiprocessors, a share
/// is one tile, so that the GPU deals them out.
template <class Body>
void launch_tiles(const Device& device, const HopperTile& tile, int64_t tiles, int64_t shared_bytes,
                  const Body& body) {
  const int64_t resident =
      device.gpu().resident_blocks(shared_bytes, Body::kResidentBlocks) / tile.blocks;
  const int64_t shares = device.stream().has_company ? tiles : smaller(tiles, resident);
  launch(device,
         {.blocks = shares * tile.blocks,
          .threads = tile.threads(),
          .shared_bytes = shared_bytes,
          .cluster = tile.blocks,
          .starts_early = true},
         body);
}

}  // namespace slantile::cuda
