// A GPU's execution model on the host, made as unforgiving as the PTX manual allows.
//
// Each thread of a block is a fiber. A warp runs alone from one barrier to the next, and blocks and
// warps run in a scrambled order. A launch fails on what real hardware may get away with: a race in
// shared memory, a read of shared memory that nothing wrote, touching the target of a copy before
// waiting for it, a misaligned access, lanes or warps that part ways at a collective, and a bank
// conflict in ldmatrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/words.hpp"

namespace slantile::emulator {

/// What `entry_of` points to.
struct Kernel {
  void (*run)(const void* argument);
  int most_threads;
};

/// Runs every block, and throws an Error at the first fault.
void run_grid(const Kernel& kernel, const cuda::Grid& grid, const void* argument);

/// A way for the hardware to differ from what the kernels assume, which a test can plant.
enum class Fault : uint8_t {
  none,
  mma_drops_a_product,
  shuffle_stays_in_lane,
  bf16_denormals_flush,
  idle_hopper,  ///< there are Hopper kernels, which write nothing
};
inline Fault planted = Fault::none;

// ---- For the running thread.

struct Position {
  int thread;
  int threads;
  int64_t block;
  int64_t blocks;
};
extern Position position;

/// Ends the launch. It does not return, but sanitizers must not be told so on a fiber's stack.
void fault(const char* what);

/// A lane's arguments and result.
struct Operands {
  const void* in;
  void* out;
};
using Collective = void (*)(const Operands (&lanes)[cuda::kWarpLanes]);

/// Waits for the whole warp, which then runs `collective` once.
void meet(Collective collective, const void* in, void* out);

void sync_block();
void sync_warp();

/// Blocks run one after another, so the first would draw every ticket of a plain counter. Instead
/// each ticket belongs to a block, as if they ran together. A launch may use one counter.
int64_t draw_ticket(int64_t* counter);

}  // namespace slantile::emulator
