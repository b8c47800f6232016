#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/buffer.hpp"
#include "slantile/plan.hpp"
#include "slantile/view.hpp"

namespace slantile::ops {

/// A matrix in this layout, without an address, and the bytes that it takes.
std::pair<Matrix, int64_t> laid_out(DType dtype, Layout layout, int64_t rows, int64_t cols);

/// A problem on operands of its own, so that tuning never touches a caller's arrays.
class Rehearsal {
 public:
  /// Whether the operands are within the limit on their size.
  static bool fits(const Problem& problem);

  explicit Rehearsal(const Problem& problem);

  void run(const Plan& plan);

 private:
  /// Matrices of one layout, back to back.
  struct Stack {
    Stack(DType dtype, Layout layout, int64_t rows, int64_t cols, int64_t count);

    template <class Byte>
    [[nodiscard]] BasicBatch<Byte> entries(int64_t from, int64_t count) const {
      Matrix start = first;
      start.data += from * stride;
      return {start, {{count, stride}}};
    }

    Buffer memory;
    Matrix first;
    int64_t stride;
  };

  Problem problem_;
  int64_t copies_of_b_;
  int64_t runs_ = 0;
  std::vector<int64_t> lengths_;
  Stack a_;
  Stack b_;
  Stack out_;
};

}  // namespace slantile::ops
