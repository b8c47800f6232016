#include "cuda/quant/quant.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "cuda/hopper/kernels.hpp"
#include "cuda/quant/planner.hpp"
#include "ops/checks/quant.hpp"
#include "ops/cuda/planning.hpp"
#include "ops/cuda/self_test.hpp"

namespace slantile::cuda {
namespace {

void check_has_encoder(QuantFormat format) {
  if (!has_encoder(format)) {
    fail_value("no CUDA kernel quantises to ", name_of(format), "; run it on the CPU");
  }
}

Quantized rows_of(Quantized q, int64_t first, int64_t count) {
  q.codes = q.codes.block(first, 0, count, q.codes.cols);
  q.scales = q.scales.block(first, 0, count, q.scales.cols);
  return q;
}

QuantRows quant_rows_of(const ConstQuantized& q) {
  const auto rows_of_array = [](const ConstMatrix& array) {
    const int64_t stride = array.rows > 1 && !array.empty() ? array.row_stride : 0;
    return CodeArray{array.data, array.rows > kBlockWidth ? kBlockWidth * stride : 0, stride,
                     array.cols > 1 ? array.col_stride : 1};
  };
  const CodeArray codes = rows_of_array(q.codes);
  return {q.rows(), q.cols, codes, 4 * codes.step, rows_of_array(q.scales), false};
}

QuantRows quant_rows_of(const PackedQuantizedView& w) {
  constexpr int64_t kWordStride = 4 * kBlockWidth;
  const int64_t blocks = ceil_div(w.cols, kMxBlock);
  const int64_t scale_size = size_of(scale_dtype(w.format));
  const CodeArray scales{w.scales, scale_cols(w.format, w.cols) * kBlockWidth * scale_size,
                         scale_size, kBlockWidth * scale_size};
  return {w.rows, w.cols, {w.codes, 4 * blocks * kWordStride, 4, 1}, kWordStride, scales, true};
}

/// FlatQuant for f32 tokens. Tensor cores would lose f32's accuracy, so both products go through
/// the f32 matmul, with as many tokens at a time as the scratch holds.
class FloatTransform {
 public:
  FloatTransform(Device& device, const ConstMatrix& p1, const ConstMatrix& p2,
                 const FlatProblem& problem)
      : device_(device),
        p1_(p1),
        p2_(p2),
        token_bytes_(problem.m * problem.n * size_of(DType::f32)),
        capacity_(
            std::clamp<int64_t>(device.gpu().scratch_limit / 2 / token_bytes_, 1, problem.tokens)),
        t_(Matrix::row_major(device.allocate(2 * capacity_ * token_bytes_), DType::f32, problem.m,
                             problem.n)),
        z_(t_) {
    z_.data += capacity_ * token_bytes_;
  }

  void run(ConstMatrix token, int64_t stride, const Quantized& out,
           const QuantizeOptions& options) {
    for (int64_t first = 0; first < out.rows();
         first += capacity_, token.data += capacity_ * stride) {
      const int64_t count = smaller(capacity_, out.rows() - first);
      const ConstBatch x(token, {{count, stride}});
      const ConstBatch t(t_, {{count, token_bytes_}});
      if (!ops::skips_p2(p2_)) matmul(device_.stream(), x, p2_, {t_, {{count, token_bytes_}}});
      matmul(device_.stream(), p1_, ops::skips_p2(p2_) ? x : t, {z_, {{count, token_bytes_}}});
      quantize_rows(device_, ConstMatrix::row_major(z_.data, DType::f32, count, out.cols),
                    rows_of(out, first, count), options);
    }
  }

 private:
  Device& device_;
  ConstMatrix p1_;
  ConstMatrix p2_;
  int64_t token_bytes_;
  int64_t capacity_;
  Matrix t_;
  Matrix z_;
};

template <class Weights>
void multiply(const Stream& stream, const ConstQuantized& x, const Weights& w, const Matrix& out,
              const QuantMatmulOptions& options) {
  ops::check_quant_matmul(x, w, out, options);
  check_has_quant_kernel(x.format, w.format);
  const Problem problem = ops::quant_problem(x.rows(), x.cols, out.cols, x.format, w.format,
                                             std::is_same_v<Weights, PackedQuantizedView>);
  reporting_bad_alloc([&] {
    use_checked(stream, Family::quant_matmul, [&](Device& device) {
      const FormatPair formats{x.format, w.format};
      const QuantRows of_x = quant_rows_of(x);
      const QuantRows of_w = quant_rows_of(w);
      const ConstVector bias = options.bias.value_or(ConstVector{});
      const bool suits = suits_hopper(formats, of_x, of_w, out);
      const Plan plan = plan_for(device, problem, suits, options.plan);
      if (plan.kernel != Kernel::hopper)
        return launch_quant_matmul(device, plan, formats, of_x, of_w, out, bias);
      launch_hopper_quant_matmul(device, plan, x.format, of_x, of_w, out, bias);
    });
  });
}

}  // namespace

void quantize(const Stream& stream, const ConstMatrix& x, const Quantized& out,
              const QuantizeOptions& options) {
  ops::check_quantize(x, out, options);
  check_has_encoder(out.format);
  use_checked(stream, Family::quantize,
              [&](Device& device) { quantize_rows(device, x, out, options); });
}

void dequantize(const Stream& stream, const ConstQuantized& q, const Matrix& out) {
  ops::check_dequantize(q, out);
  if (!has_code_width(q.format)) {
    fail_value("no CUDA kernel dequantises ", name_of(q.format), "; run it on the CPU");
  }
  use_checked(stream, Family::quantize, [&](Device& device) { dequantize_rows(device, q, out); });
}

void flat_quant(const Stream& stream, const ConstBatch& x, const ConstMatrix& p1,
                const ConstMatrix& p2, const Quantized& out, const FlatQuantOptions& options) {
  const FlatProblem problem = ops::check_flat_quant(x, p1, p2, out, options);
  check_has_encoder(out.format);
  if (options.strategy) fail_value("strategy is for the CPU; expected none on CUDA");
  const QuantizeOptions scaling{options.clip_ratio, options.dst_max};
  if (!x.is_strided()) fail_value("x is a list; on CUDA, expected one array");
  if (problem.tokens == 0) return;

  // One launch takes a run of evenly spaced tokens: all of them, or those along the innermost axis.
  const std::optional<BatchStrides> strides = BatchStrides::of(x.axes());
  const BatchAxis run = !strides               ? x.axes().back()
                        : strides->is_linear() ? BatchAxis{problem.tokens, strides->offset(1)}
                                               : BatchAxis{strides->sizes[0], strides->strides[0]};
  use_checked(stream, Family::quantize, [&](Device& device) {
    std::optional<FloatTransform> in_f32;
    if (p1.dtype == DType::f32) in_f32.emplace(device, p1, p2, problem);
    for (int64_t first = 0; first < problem.tokens; first += run.size) {
      const Quantized rows = rows_of(out, first, run.size);
      const FlatTokens tokens{x[first], run.stride};
      if (in_f32) {
        in_f32->run(tokens.first, tokens.stride, rows, scaling);
      } else if (suits_hopper(tokens, p2, rows) && offers_hopper(device)) {
        launch_hopper_flat_quant(device, tokens, p1, p2, rows, options.clip_ratio);
      } else {
        transform_and_quantize(device, tokens, p1, p2, rows, scaling);
      }
    }
  });
}

void quant_matmul(const Stream& stream, const ConstQuantized& x, const ConstQuantized& w,
                  const Matrix& out, const QuantMatmulOptions& options) {
  multiply(stream, x, w, out, options);
}

void quant_matmul(const Stream& stream, const ConstQuantized& x, const PackedQuantizedView& w,
                  const Matrix& out, const QuantMatmulOptions& options) {
  multiply(stream, x, w, out, options);
}

}  // namespace slantile::cuda
