#include "emulators/cuda/shared_memory.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "emulators/cuda/machine.hpp"

namespace slantile::emulator::shared {
namespace {

constexpr int16_t kSeveral = -1;

/// One or more accesses. Time only counts barriers.
struct Access {
  uint32_t time = 0;
  int16_t warp = kSeveral;
  int16_t thread = kSeveral;
};

struct Word {
  Access written;
  Access read;
  bool is_awaited = false;
};

struct Copy {
  Shared to;
  int size;
  int64_t group;
};

struct Copies {
  std::vector<Copy> open;
  int64_t commits = 0;
};

std::vector<std::byte> bytes;
std::vector<Word> words;
std::vector<Copies> copies;
uint32_t now = 0;
uint32_t block_synced = 0;
std::array<uint32_t, 32> warp_synced{};

Access by_this_thread() {
  return {now, static_cast<int16_t>(position.thread / cuda::kWarpLanes),
          static_cast<int16_t>(position.thread)};
}

bool is_before(const Access& earlier, const Access& later) {
  if (earlier.time < block_synced) return true;
  if (earlier.warp != later.warp) return false;
  return earlier.time < warp_synced[later.warp] ||
         (earlier.thread == later.thread && later.thread != kSeveral);
}

std::span<Word> words_at(Shared at, size_t size, size_t alignment) {
  if (at % std::max<size_t>(alignment, 4) != 0 || size % 4 != 0)
    fault("misaligned access to shared memory");
  if (at + size > bytes.size()) fault("access outside shared memory");
  return {words.data() + at / 4, size / 4};
}

void note_read(std::span<Word> range, const Access& access) {
  for (Word& word : range) {
    if (word.is_awaited) fault("read of a copy that has not been waited for");
    if (word.written.time == 0) fault("read of shared memory that nothing wrote");
    if (!is_before(word.written, access)) fault("race: read after another thread's write");
    if (is_before(word.read, access)) {
      word.read = access;
    } else {
      word.read = {now, word.read.warp == access.warp ? access.warp : kSeveral, kSeveral};
    }
  }
}

void note_write(std::span<Word> range, bool is_copy) {
  const Access access = by_this_thread();
  for (Word& word : range) {
    if (word.is_awaited) fault("write over a copy that has not been waited for");
    if (!is_before(word.written, access)) fault("race: write after another thread's write");
    if (!is_before(word.read, access)) fault("race: write after another thread's read");
    word = {access, {}, is_copy};
  }
}

}  // namespace

void begin_block(int64_t size, int threads) {
  bytes.resize(static_cast<size_t>(size));
  words.assign(bytes.size() / 4, {});
  copies.resize(std::max(copies.size(), static_cast<size_t>(threads)));
  for (Copies& of_thread : copies) of_thread.open.clear();
  now = block_synced = 1;
  warp_synced.fill(0);
}

void end_thread() {
  if (!copies[position.thread].open.empty()) fault("a thread ended with copies in flight");
}

void passed_block_barrier() { block_synced = ++now; }
void passed_warp_barrier() { warp_synced[position.thread / cuda::kWarpLanes] = ++now; }

void read(Shared from, void* to, size_t size, size_t alignment) {
  note_read(words_at(from, size, alignment), by_this_thread());
  std::memcpy(to, bytes.data() + from, size);
}

void write(Shared to, const void* from, size_t size, size_t alignment) {
  note_write(words_at(to, size, alignment), false);
  std::memcpy(bytes.data() + to, from, size);
}

const std::byte* read_row(Shared from) {
  note_read(words_at(from, 16, 16), {now, by_this_thread().warp, kSeveral});
  return bytes.data() + from;
}

void copy_async(Shared to, const void* from, int count, int size) {
  if (reinterpret_cast<uintptr_t>(from) % size != 0) fault("misaligned source of a copy");
  if (count < 0 || count > size) fault("a copy's source size is out of range");
  note_write(words_at(to, size, size), true);
  std::fill_n(bytes.data() + to, size, std::byte{});
  if (count > 0) std::memcpy(bytes.data() + to, from, count);
  Copies& mine = copies[position.thread];
  mine.open.push_back({to, size, mine.commits});
}

void commit_copies() { ++copies[position.thread].commits; }

void wait_copies(int pending) {
  Copies& mine = copies[position.thread];
  auto copy = mine.open.begin();
  for (; copy != mine.open.end() && copy->group < mine.commits - pending; ++copy) {
    for (Word& word : words_at(copy->to, copy->size, 4)) word = {by_this_thread(), {}, false};
  }
  mine.open.erase(mine.open.begin(), copy);
}

}  // namespace slantile::emulator::shared
