// The local work of the tensor-parallel operators. The pipelines never touch an operand's memory
// themselves, so the same ones serve any processor that implements this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile::dist {

/// Work takes effect in the order of the calls: before a round that is started later, and after a
/// round that was finished earlier. All views have been checked, and none is empty but `a` and `b`.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Throws what would stop any work here. It is called while all ranks can still be told.
  virtual void check() const = 0;

  /// The most chunks that pay for a product of this shape. The same answer on every rank.
  [[nodiscard]] virtual int64_t chunks_for(int64_t m, int64_t k, int64_t n) const = 0;

  /// The memory that messages travel from and to. It is kept between calls; a smaller request than
  /// `capacity` must not fail.
  virtual std::byte* workspace(int64_t bytes) = 0;
  [[nodiscard]] virtual int64_t capacity() const = 0;
  /// Never frees or reuses the workspace, which a failed transport may still write to.
  virtual void abandon_workspace() noexcept = 0;

  /// `b`, or a copy that makes `products` multiplications faster and lasts until the next one.
  virtual ConstMatrix pack(const ConstMatrix& b, int64_t /*products*/) { return b; }

  virtual void multiply(const ConstMatrix& a, const ConstMatrix& b,
                        const std::optional<ConstVector>& bias, const Matrix& out) = 0;

  /// Between matrices of one type and shape. `from` may be blocked.
  virtual void copy(const ConstMatrix& from, const Matrix& to) = 0;

  /// out = parts[0] + parts[1] + ... + bias, added in f32 in that order and rounded once. The parts
  /// are contiguous, of one type, and lie in the workspace.
  virtual void add(std::span<const ConstMatrix> parts, const std::optional<ConstVector>& bias,
                   const Matrix& out) = 0;
};

}  // namespace slantile::dist
#pragma GCC visibility pop
