#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.hpp"
#include "cpu/quantize/kernels.hpp"
#include "runtime/context.hpp"

namespace slantile::cpu {

/// Calls `body(worker, row)` for each row, on as many threads as the work is worth.
class RowLoop {
 public:
  RowLoop(const Context& context, int64_t rows, int64_t cols)
      : context_(context),
        rows_(rows),
        rows_per_draw_(ceil_div(kValuesPerDraw, cols + kEncodeGroup)) {}

  [[nodiscard]] int64_t workers() const { return workers_; }

  template <class Body>
  void run(const Body& body) const {
    context_.parallel_for(draws_, workers_, [&](int64_t worker, int64_t draw) {
      const Range rows = Range{0, rows_}.piece(draw * rows_per_draw_, rows_per_draw_);
      for (int64_t row = rows.begin; row < rows.end; ++row) body(worker, row);
    });
  }

 private:
  static constexpr int64_t kValuesPerDraw = 32768;

  const Context& context_;
  int64_t rows_;
  int64_t rows_per_draw_;
  int64_t draws_ = ceil_div(rows_, rows_per_draw_);
  int64_t workers_ = std::clamp<int64_t>(draws_, 1, context_.threads);
};

}  // namespace slantile::cpu
