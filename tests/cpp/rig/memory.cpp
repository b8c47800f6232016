#include "rig/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

namespace slantile::rig {
namespace {

int64_t whole_pages(int64_t size) {
  const int64_t page = SparseMemory::page_size();
  return (size + page - 1) / page * page;
}

void protect(std::byte* start, int64_t size, int access) {
  // qemu fails on an empty range.
  if (size > 0 && mprotect(start, static_cast<size_t>(size), access) != 0) {
    throw std::system_error(errno, std::generic_category(), "mprotect");
  }
}

bool holds_only(std::byte value, const std::byte* start, const std::byte* end) {
  // memcmp is many times quicker than a loop under an emulator.
  return start == end || (*start == value &&
                          std::memcmp(start, start + 1, static_cast<size_t>(end - start - 1)) == 0);
}

}  // namespace

int64_t SparseMemory::page_size() { return sysconf(_SC_PAGESIZE); }

SparseMemory::SparseMemory(int64_t size) {
  const auto bytes = static_cast<size_t>(whole_pages(size));
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  mapping_.reset(static_cast<std::byte*>(start), [bytes](std::byte* data) { munmap(data, bytes); });
}

std::byte* SparseMemory::open(int64_t offset, int64_t size) {
  const int64_t start = offset / page_size() * page_size();
  protect(data() + start, whole_pages(offset + size) - start, PROT_READ | PROT_WRITE);
  return data() + offset;
}

GuardedMemory::GuardedMemory(int64_t size, Flush flush, std::byte fill, int64_t skew)
    : size_(size), fill_(fill), space_(whole_pages(size + skew) + 2 * SparseMemory::page_size()) {
  const int64_t usable = whole_pages(size + skew);
  pages_ = {space_.open(SparseMemory::page_size(), usable), static_cast<size_t>(usable)};
  std::memset(pages_.data(), static_cast<int>(fill), pages_.size());
  data_ = pages_.data() + (flush == Flush::front ? skew : usable - size - skew);
}

bool GuardedMemory::slack_intact() const {
  return holds_only(fill_, pages_.data(), data_) &&
         holds_only(fill_, data_ + size_, pages_.data() + pages_.size());
}

void GuardedMemory::make_read_only() const {
  protect(pages_.data(), std::ssize(pages_), PROT_READ);
}

}  // namespace slantile::rig
