// Memory in which a stray access is a crash rather than luck.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace slantile::rig {

/// NaN in bf16, f16 and f32, at any alignment.
inline constexpr std::byte kPoison{0xff};
/// Round outputs. It is no NaN, which could pass through a stray update unchanged.
inline constexpr std::byte kCanary{0xa5};

/// Address space of any size, every page of which faults until it is opened.
class SparseMemory {
 public:
  explicit SparseMemory(int64_t size);

  [[nodiscard]] std::byte* data() const { return mapping_.get(); }

  /// Makes the pages that hold these bytes usable, and returns the bytes' address.
  std::byte* open(int64_t offset, int64_t size);

  static int64_t page_size();

 private:
  std::shared_ptr<std::byte> mapping_;
};

/// The end of a buffer that touches a guard page.
enum class Flush : uint8_t { front, back };

/// Bytes between two guard pages. Copies share them.
class GuardedMemory {
 public:
  /// Exactly `size` bytes, flush at one end, or `skew` bytes short of it. All start as `fill`.
  GuardedMemory(int64_t size, Flush flush, std::byte fill, int64_t skew = 0);

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Everything between the guards: the buffer and the slack round it.
  [[nodiscard]] std::span<std::byte> pages() const { return pages_; }

  /// Whether the slack still holds the fill.
  [[nodiscard]] bool slack_intact() const;

  void make_read_only() const;

 private:
  int64_t size_;
  std::byte fill_;
  SparseMemory space_;
  std::span<std::byte> pages_;
  std::byte* data_ = nullptr;
};

}  // namespace slantile::rig
