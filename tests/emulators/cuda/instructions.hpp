// The warp-wide instructions. Each runs once, on the operands of all 32 lanes.
#pragma once

#include "emulators/cuda/machine.hpp"

namespace slantile::emulator {

using Lanes = const Operands (&)[cuda::kWarpLanes];

struct ShuffleInput {
  uint64_t bits;
  int from_lane;
};
void shuffle(Lanes lanes);

void ballot(Lanes lanes);

void load_matrices(Lanes lanes);
void load_matrices_transposed(Lanes lanes);

struct MmaInput {
  cuda::Chunk a;
  uint32_t b[2];
};
/// Each sum takes its products one by one, rounding to nearest. Hardware has an order and a
/// rounding of its own, which it does not document.
void mma_bf16(Lanes lanes);
void mma_f16(Lanes lanes);
/// Fails if a sum overflows.
void mma_int8(Lanes lanes);

}  // namespace slantile::emulator
