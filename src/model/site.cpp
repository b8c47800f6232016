#include "model/site.hpp"

#include <algorithm>
#include <array>

#include "cpu/flat_quant/flat_quant.hpp"
#include "cpu/gemm/float_operands.hpp"
#include "format/floats.hpp"
#include "ops/planning.hpp"

namespace slantile::model {
namespace {

constexpr size_t kMostLayers = cpu::Gemm::kMostJobs;

/// The planner's threads follow the arithmetic, and the cost of waking OpenMP's. But a few rows are
/// bound by reading the weights, and a team is awake, so every thread gets a share of the columns.
Plan shared_out(Plan plan, const Problem& problem, int64_t threads) {
  constexpr int64_t kFewRows = 16;
  constexpr int64_t kLeastValuesPerThread = 16384;
  // Long products are cut finer, so that a slow core can take less.
  constexpr int64_t kMostValuesPerTile = 4 * kMiB;
  if (problem.m > kFewRows) return plan;
  const int64_t values = problem.k * problem.n;
  plan.threads = std::clamp<int64_t>(values * problem.batch / kLeastValuesPerThread, 1, threads);
  const int64_t tiles =
      round_up(std::max(problem.batch, values * problem.batch / kMostValuesPerTile), plan.threads);
  plan.tile_n = std::min<int64_t>(
      round_up(ceil_div(problem.n, ceil_div(tiles, problem.batch)), cpu::kGemvCols), 8192);
  return plan;
}

Plan plan_of(const cpu::Context& context, const Linear& layer, int64_t rows, int64_t segments) {
  Problem problem{
      .m = ceil_div(rows, segments), .k = layer.inputs(), .n = layer.outputs(), .batch = segments};
  if (layer.is_quantized()) {
    problem.op = segments > 1 ? Operator::grouped_quant_matmul : Operator::quant_matmul;
    problem.a_format = layer.transform().format;
    problem.b_format = layer.quantized().front().format;
    problem.b_layout = Layout::nz;
  } else {
    // Unlike `matmul`, this operator never runs transposed.
    problem.op = Operator::grouped_matmul;
    problem.dtype = layer.input_type();
    problem.b_dtype = layer.floats().first().dtype;
    problem.b_layout = ops::layout_of(layer.floats().first());
  }
  return shared_out(ops::plan_for(problem, context, {}), problem, context.threads);
}

/// One layer's product, with everything that it refers to.
struct Product {
  std::optional<Batch> out;
  std::optional<cpu::FloatOperands> floats;
  std::optional<cpu::IntOperands> integers;
  std::optional<cpu::Gemm> gemm;
};

}  // namespace

void for_each_band(const cpu::Context& context, int64_t rows, int64_t values,
                   FunctionRef<void(Range)> work) {
  constexpr int64_t kValuesPerBand = 8192;
  const int64_t band = ceil_div(kValuesPerBand, values);
  context.parallel_for(ceil_div(rows, band), context.threads,
                       [&](int64_t /*worker*/, int64_t index) {
                         work(Range{0, rows}.piece(index * band, band));
                       });
}

SiteRunner::SiteRunner(const cpu::Context& context, const Model& model, int64_t most_rows,
                       int64_t most_values, cpu::Carver& memory)
    : context_(context),
      row_stride_(cpu::padded_stride(model.widest_input)),
      values_(memory.take<std::byte>(most_values * F32::kSize)),
      scales_(memory.take<std::byte>(most_rows * F32::kSize + most_values / kMxBlock)),
      picked_scales_(memory.take<float>(most_rows)),
      worker_rows_(memory.take<float>(context.threads * row_stride_)),
      segments_(memory.take<Segment>(int64_t{kMostLayers} * (model.most_experts + 1))) {}

Matrix SiteRunner::float_input(const Linear& layer, const SiteInput& input,
                               std::span<const int64_t> picks) const {
  const int64_t rows = picks.empty() ? input.rows : std::ssize(picks);
  const Matrix x = Matrix::row_major(values_, layer.input_type(), rows, layer.inputs());
  for_each_band(context_, rows, x.cols, [&](Range band) {
    if (picks.empty()) return input.write(band, rows_of(x, band));
    for (int64_t row = band.begin; row < band.end; ++row) {
      const int64_t pick = picks[static_cast<size_t>(row)];
      input.write({pick, pick + 1}, rows_of(x, {row, row + 1}));
    }
  });
  return x;
}

/// Each row goes from `input.write` through the transform to its codes while it is in L1.
Quantized SiteRunner::quantized_input(const Linear& layer, const SiteInput& input) const {
  const InputTransform& transform = layer.transform();
  const QuantFormat format = transform.format;
  const int64_t cols = layer.inputs();
  const Quantized x{
      format, cols,
      Matrix::row_major(values_, code_dtype(format), input.rows, code_cols(format, cols)),
      Matrix::row_major(scales_, scale_dtype(format), input.rows, scale_cols(format, cols))};
  const FlatProblem problem{.tokens = input.rows,
                            .m = transform.p1.rows,
                            .n = cols / transform.p1.rows,
                            .has_p2 = !transform.p2.empty()};
  const auto token = [&](int64_t worker, int64_t row) {
    float* own = worker_rows_ + worker * row_stride_;
    input.write({row, row + 1}, Matrix::row_major(own, DType::f32, 1, cols));
    return ConstMatrix::row_major(own, DType::f32, problem.m, problem.n);
  };
  cpu::flat_quant(context_,
                  {token,
                   ConstMatrix::row_major(nullptr, DType::f32, problem.m, problem.n),
                   transform.p1,
                   transform.p2,
                   x,
                   {transform.clip_ratio, transform.dst_max}},
                  problem, cpu::plan_flat(problem, context_));
  return x;
}

void SiteRunner::multiply(std::span<const Linear> layers, const SiteInput& input, const Matrix& out,
                          bool adds, const ExpertRows* experts) const {
  const RowRun all_rows{.count = out.rows};
  Segment dense{.rows = out.rows, .runs = {&all_rows, 1}};
  const auto [segments, picks] = experts != nullptr ? *experts : ExpertRows{{&dense, 1}};

  const bool is_quantized = layers.front().is_quantized();
  const ConstQuantized codes =
      is_quantized ? ConstQuantized(quantized_input(layers.front(), input)) : ConstQuantized{};
  const ConstBatch floats = is_quantized ? Matrix{} : float_input(layers.front(), input, picks);
  const size_t scales = is_quantized && !has_group_scales(codes.format) ? picks.size() : 0;
  for (size_t i = 0; i < scales; ++i) picked_scales_[i] = read(F32{}, codes.scales.at(picks[i], 0));

  std::array<Product, kMostLayers> products;
  std::array<cpu::GemmJob, kMostLayers> jobs;
  int64_t col = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Linear& layer = layers[i];
    Product& product = products[i];
    const cpu::GemmOperands* operands = nullptr;
    int64_t depth = layer.inputs();
    if (is_quantized) {
      operands = &product.integers.emplace(context_.isa, codes, layer.quantized(),
                                           cpu::RowGather{picks, {picked_scales_, scales}});
      depth = product.integers->depth();
    } else {
      operands = &product.floats.emplace(context_.isa, floats, layer.floats());
    }
    const cpu::Epilogue epilogue{
        .out = product.out.emplace(out.block(0, col, out.rows, layer.outputs())),
        .bias = layer.bias(),
        .beta = adds ? 1.0F : 0.0F};
    jobs[i] = {&product.gemm.emplace(context_.isa, *operands, epilogue,
                                     plan_of(context_, layer, out.rows, std::ssize(segments))),
               {segments_ + i * segments.size(), segments.size()}};
    std::ranges::transform(segments, jobs[i].segments.begin(), [&](Segment segment) {
      segment.cols = layer.outputs();
      segment.depth = depth;
      return segment;
    });
    col += layer.outputs();
  }
  cpu::Gemm::run_together(context_, std::span(jobs).first(layers.size()));
}

void SiteRunner::run(const Site& site, const SiteInput& input, const Matrix& out, bool adds,
                     const ExpertRows* experts) const {
  int64_t col = 0;
  for (auto first = site.begin(), end = first; first != site.end(); first = end) {
    int64_t cols = 0;
    for (; end != site.end() && first->shares_input_with(*end); ++end) cols += end->outputs();
    multiply({first, end}, input, out.block(0, col, out.rows, cols), adds, experts);
    col += cols;
  }
}

}  // namespace slantile::model
