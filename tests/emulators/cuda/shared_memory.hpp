// A block's shared memory, which knows who last touched each word, and when.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/runtime/words.hpp"

namespace slantile::emulator::shared {

using cuda::Shared;

void begin_block(int64_t bytes, int threads);
void end_thread();
void passed_block_barrier();
void passed_warp_barrier();

void read(Shared from, void* to, size_t size, size_t alignment);
void write(Shared to, const void* from, size_t size, size_t alignment);

/// Sixteen bytes, for all lanes of the running warp.
const std::byte* read_row(Shared from);

void copy_async(Shared to, const void* from, int count, int size);
void commit_copies();
void wait_copies(int pending);

}  // namespace slantile::emulator::shared
