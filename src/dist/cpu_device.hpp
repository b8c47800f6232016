#pragma once

#include "base/buffer.hpp"
#include "slantile/device.hpp"

namespace slantile::dist {

class CpuDevice final : public Device {
 public:
  void check() const override;
  [[nodiscard]] int64_t chunks_for(int64_t m, int64_t k, int64_t n) const override;

  std::byte* workspace(int64_t bytes) override;
  [[nodiscard]] int64_t capacity() const override { return capacity_; }
  void abandon_workspace() noexcept override;

  std::optional<PackedMatrix> pack(const ConstMatrix& b, int64_t products) override;
  void multiply(const ConstMatrix& a, const ConstMatrix& b, const std::optional<ConstVector>& bias,
                const Matrix& out) override;
  void copy(const ConstMatrix& from, const Matrix& to) override;
  void add(std::span<const ConstMatrix> parts, const std::optional<ConstVector>& bias,
           const Matrix& out) override;

 private:
  Buffer workspace_;
  int64_t capacity_ = 0;
};

}  // namespace slantile::dist
