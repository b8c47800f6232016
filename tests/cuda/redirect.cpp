// The CPU's operators, defined again as calls to the CUDA back end. The linker takes these, so the
// CPU's own test files become the back end's conformance suite.
#include <vector>

#include "emulators/cuda/runtime.hpp"
#include "rig/rig.hpp"

namespace slantile {
namespace {

/// Each device gets its share of the cases.
cuda::Stream stream_for(int64_t size) {
  return {nullptr, static_cast<int>(static_cast<uint64_t>(size) % emulator::kDevices)};
}

cuda::Stream stream_for(const ConstMatrix& matrix) { return stream_for(matrix.rows ^ matrix.cols); }

/// A plan for the CPU stands for one of the GPU's tiles, in the same order.
template <class Options>
Options translated(Options options, const cuda::Stream& stream, DType dtype,
                   Operator op = Operator::matmul) {
  if (!options.plan) return options;
  const std::vector<Plan> plans =
      cuda::candidates(stream, {.m = 1, .k = 1, .n = 1, .dtype = dtype, .op = op});
  Plan plan = plans.at((options.plan->tile_m + options.plan->threads) % plans.size());
  plan.order = options.plan->order;
  plan.group = options.plan->group;
  options.plan = plan;
  return options;
}

}  // namespace

void matmul(const ConstBatch& a, const ConstBatch& b, const Batch& out,
            const MatmulOptions& options) {
  const cuda::Stream stream = stream_for(b.first());
  cuda::matmul(stream, a, b, out, translated(options, stream, a.first().dtype));
}

void masked_bmm(const ConstBatch& a, const ConstBatch& b, const Batch& out,
                const MaskedOptions& options) {
  const cuda::Stream stream = stream_for(b.first());
  cuda::masked_bmm(stream, a, b, out, translated(options, stream, a.first().dtype));
}

void grouped_matmul(const ConstMatrix& a, const ConstBatch& b, const ConstVector& group_sizes,
                    const Matrix& out, const GroupedOptions& options) {
  const cuda::Stream stream = stream_for(a);
  cuda::grouped_matmul(stream, a, b, group_sizes, out, translated(options, stream, a.dtype));
}

float dot(const ConstVector& x, const ConstVector& y) {
  float result = rig::kNaN;
  cuda::dot(stream_for(x.stride), x, y, &result);
  return result;
}

float dot(int64_t n, const void* x, int64_t incx, const void* y, int64_t incy, DType dtype) {
  const auto vector = [&](const void* data, int64_t increment) {
    ConstVector view = ConstVector::contiguous(data, dtype, n < 0 ? 0 : n);
    view.stride *= increment;
    if (increment < 0 && n > 0) view.data = view.at(1 - n);
    return view;
  };
  return dot(vector(x, incx), vector(y, incy));
}

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options) {
  cuda::quantize(stream_for(x), x, out, options);
}

/// CUDA cannot choose rows, and the tests that do so are not run here.
void dequantize(const ConstQuantized& q, const Matrix& out,
                const std::optional<ConstVector>& /*rows*/) {
  cuda::dequantize(stream_for(out), q, out);
}

/// The devices take the place of the strategies, since each holds other parts whole.
void flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                const Quantized& out, const FlatQuantOptions& options) {
  const auto strategy = static_cast<int64_t>(options.strategy.value_or(FlatStrategy::scalar));
  cuda::flat_quant(stream_for(strategy), x, p1, p2, out, {options.clip_ratio, options.dst_max});
}

void quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                  const QuantMatmulOptions& options) {
  const cuda::Stream stream = stream_for(out);
  cuda::quant_matmul(stream, x, w, out,
                     translated(options, stream, out.dtype, Operator::quant_matmul));
}

void quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                  const QuantMatmulOptions& options) {
  const cuda::Stream stream = stream_for(out);
  cuda::quant_matmul(stream, x, w, out,
                     translated(options, stream, out.dtype, Operator::quant_matmul));
}

}  // namespace slantile
