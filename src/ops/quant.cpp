#include "slantile/quant.hpp"

#include "base/buffer.hpp"
#include "base/fail.hpp"
#include "cpu/context.hpp"
#include "cpu/flat_quant/flat_quant.hpp"
#include "cpu/gemm/int/operands.hpp"
#include "cpu/gemm/int/strips.hpp"
#include "cpu/quantize/decoder.hpp"
#include "cpu/quantize/encoder.hpp"
#include "ops/checks/lengths.hpp"
#include "ops/checks/quant.hpp"
#include "ops/planning.hpp"

namespace slantile {
namespace {

template <class Weights>
void checked_quant_matmul(const ConstQuantized& x, const Weights& w, const Matrix& out,
                          const QuantMatmulOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_quant_matmul(x, w, out, options);
    const Problem problem = ops::quant_problem(x.rows(), x.cols, out.cols, x.format, w.format,
                                               std::is_same_v<Weights, PackedQuantizedView>);
    const cpu::Context context = cpu::default_context();
    const Plan plan = ops::plan_for(problem, context, options.plan);
    if (out.empty()) return;
    const Batch outputs = out;
    const cpu::IntOperands operands(context.isa, x, std::span(&w, 1));
    const RowRun all_rows{.count = out.rows};
    Segment segment{
        .rows = out.rows, .cols = out.cols, .depth = operands.depth(), .runs = {&all_rows, 1}};
    cpu::Gemm(context.isa, operands, {.out = outputs, .bias = options.bias}, plan)
        .run(context, {&segment, 1});
  });
}

template <class Rows>
void checked_dequantize(const Rows& q, int64_t height, const Matrix& out,
                        const std::optional<ConstVector>& rows) {
  reporting_bad_alloc([&] {
    ops::check_dequantize(q, out, rows);
    std::vector<int64_t> chosen;
    if (rows) chosen = ops::checked_indices("rows", *rows, height);
    cpu::dequantize(cpu::default_context(), q, chosen, out);
  });
}

}  // namespace

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_quantize(x, out, options);
    cpu::quantize(cpu::default_context(), x, out, options);
  });
}

void dequantize(const ConstQuantized& q, const Matrix& out,
                const std::optional<ConstVector>& rows) {
  checked_dequantize(q, q.rows(), out, rows);
}

void dequantize(const PackedQuantizedView& q, const Matrix& out,
                const std::optional<ConstVector>& rows) {
  checked_dequantize(q, q.rows, out, rows);
}

void flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                const Quantized& out, const FlatQuantOptions& options) {
  reporting_bad_alloc([&] {
    const FlatProblem problem = ops::check_flat_quant(x, p1, p2, out, options);
    const cpu::Context context = cpu::default_context();
    const auto token = [&](int64_t /*worker*/, int64_t index) { return x[index]; };
    const std::optional layout = x.is_strided() ? std::optional(x.first()) : std::nullopt;
    cpu::flat_quant(context, {token, layout, p1, p2, out, {options.clip_ratio, options.dst_max}},
                    problem, cpu::plan_flat(problem, context));
  });
}

FlatPlan flat_plan(const FlatProblem& problem) {
  ops::check_flat_problem(problem);
  return cpu::plan_flat(problem, cpu::default_context());
}

PackedQuantizedView pack_into(const ConstQuantized& w, void* codes, void* scales) {
  auto* to_codes = static_cast<std::byte*>(codes);
  auto* to_scales = static_cast<std::byte*>(scales);
  reporting_bad_alloc([&] {
    ops::check_pack_into(w, codes, scales);
    cpu::pack_weights(cpu::default_context(), w, to_codes, to_scales);
  });
  return {w.format, w.rows(), w.cols, to_codes, to_scales};
}

PackedQuantized::PackedQuantized(const ConstQuantized& w) {
  ops::check_weights(w);
  const int64_t code_bytes = packed_code_bytes(w.format, w.rows(), w.cols);
  storage_ = allocate(code_bytes + packed_scale_bytes(w.format, w.rows(), w.cols));
  view_ = pack_into(w, storage_.get(), storage_.get() + code_bytes);
}

void quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                  const QuantMatmulOptions& options) {
  checked_quant_matmul(x, w, out, options);
}

void quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                  const QuantMatmulOptions& options) {
  checked_quant_matmul(x, w, out, options);
}

}  // namespace slantile
