// The products of a site's layers, as one parallel loop.
//
// The layers' columns lie on one axis, which is cut into tasks. So the layers share one start and
// one end of the workers, and a worker that has finished some columns can go on to their next use.
#pragma once

#include <array>
#include <span>

#include "base/function_ref.hpp"
#include "cpu/gemm/int/operands.hpp"
#include "model/model.hpp"
#include "runtime/context.hpp"

namespace slantile::model {

/// A layer's input: codes if it is quantised, and otherwise floats.
struct PreparedInput {
  ConstQuantized codes;
  cpu::RowGather gather;
  ConstMatrix floats;
};

struct SiteOutput {
  Matrix values;  ///< f32, with the layers' outputs side by side
  bool adds = false;
  /// If given, the two layers have the same columns, which become act(first) * second.
  std::optional<Activation> gate{};
  /// Called for each finished block of a layer, on the worker that computed it.
  std::optional<FunctionRef<void(size_t layer, Range rows, Range cols)>> finish{};
  int64_t unit = cpu::kGemvCols;  ///< a block's columns start at a multiple of this and of 32
};

class SiteProducts {
 public:
  /// `segments` are one run of rows each, the tallest first. All arguments must outlive this.
  SiteProducts(const cpu::Context& context, const Site& site, std::span<Segment> segments,
               const SiteOutput& output);

  /// Lets idle workers fetch weights while the caller prepares the input.
  void announce() const;

  void run(std::span<const PreparedInput> inputs) const;

 private:
  void plan_for_few_rows();
  void plan_for_many_rows();
  [[nodiscard]] int64_t first_column_of(int64_t part) const;
  [[nodiscard]] Tile few_rows_task(int64_t index) const;
  [[nodiscard]] Range columns_in(size_t layer, Range cols) const;
  [[nodiscard]] Bytes first_weights_of(int64_t task) const;
  void run_task(const Tile& task, std::span<const PreparedInput> inputs, std::byte* scratch) const;

  const cpu::Context& context_;
  const Site& site_;
  std::span<Segment> segments_;
  SiteOutput output_;
  std::array<int64_t, kMostLayers> starts_{};  ///< of each layer, on the tasks' axis
  int64_t width_ = 0;                          ///< of that axis
  int64_t bits_ = 0;                           ///< of the weights that one input meets
  int64_t parts_ = 0;                          ///< tasks for each segment, if its rows are few
  Plan plan_;
};

}  // namespace slantile::model
