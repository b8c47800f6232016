#pragma once

#include <cstdint>
#include <span>

#include "base/function_ref.hpp"
#include "cpu/gemm/int/operands.hpp"
#include "model/model.hpp"
#include "runtime/context.hpp"

namespace slantile::model {

/// The input of a site, which is computed where it is needed: `write(rows, to)` writes those rows
/// in the type of `to`. Several workers call it at once.
struct SiteInput {
  int64_t rows;
  FunctionRef<void(Range rows, const Matrix& to)> write;
};

/// Which rows of a product meet which expert.
struct ExpertRows {
  std::span<Segment> segments;
  std::span<const int64_t> picks;  ///< the input's row for each row; if empty, all in order
};

/// Runs the layers of a site: it prepares their input once, in one pass, and then runs all their
/// tiles in one parallel loop.
class SiteRunner {
 public:
  /// No input has more than `most_rows` rows, or `most_values` values.
  SiteRunner(const cpu::Context& context, const Model& model, int64_t most_rows,
             int64_t most_values, cpu::Carver& memory);

  /// Writes to f32 `out`, or with `adds` adds to it. Without `experts`, the layers are dense.
  void run(const Site& site, const SiteInput& input, const Matrix& out, bool adds = false,
           const ExpertRows* experts = nullptr) const;

 private:
  [[nodiscard]] Matrix float_input(const Linear& layer, const SiteInput& input,
                                   std::span<const int64_t> picks) const;
  [[nodiscard]] Quantized quantized_input(const Linear& layer, const SiteInput& input) const;
  void multiply(std::span<const Linear> layers, const SiteInput& input, const Matrix& out,
                bool adds, const ExpertRows* experts) const;

  const cpu::Context& context_;
  int64_t row_stride_;
  std::byte* values_;  ///< float rows, or codes
  std::byte* scales_;
  float* picked_scales_;
  float* worker_rows_;  ///< one row of the input for each worker
  Segment* segments_;   ///< a copy for each layer, since a schedule numbers their tiles
};

/// Calls `work` with ranges that cover `rows`, on as many threads as `values` in each row repay.
void for_each_band(const cpu::Context& context, int64_t rows, int64_t values,
                   FunctionRef<void(Range)> work);

template <class Byte>
BasicMatrix<Byte> rows_of(const BasicMatrix<Byte>& matrix, Range rows) {
  return matrix.block(rows.begin, 0, rows.size(), matrix.cols);
}

}  // namespace slantile::model
