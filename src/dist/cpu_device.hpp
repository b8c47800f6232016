#pragma once

#include "base/buffer.hpp"
#include "slantile/device.hpp"

namespace slantile::dist {

/// Does the local work of the tensor-parallel operators on the CPU.
class CpuDevice final : public Device {
 public:
  void check() const override;
  [[nodiscard]] int64_t chunks_for(int64_t m, int64_t k, int64_t n) const override;

  std::byte* workspace(int64_t bytes) override;
  [[nodiscard]] int64_t capacity() const override { return workspace_.size; }
  void abandon_workspace() noexcept override;

  ConstMatrix pack(const ConstMatrix& b, int64_t products) override;
  void multiply(const ConstMatrix& a, const ConstMatrix& b, const std::optional<ConstVector>& bias,
                const Matrix& out) override;
  void copy(const ConstMatrix& from, const Matrix& to) override;
  void add(std::span<const ConstMatrix> parts, const std::optional<ConstVector>& bias,
           const Matrix& out) override;

 private:
  /// This memory is reused across calls, because the page faults of new memory cost as much as
  /// filling it.
  struct ReusedBuffer {
    std::byte* at_least(int64_t bytes);

    Buffer memory;
    int64_t size = 0;
  };

  ReusedBuffer workspace_;
  ReusedBuffer packed_;
};

}  // namespace slantile::dist
