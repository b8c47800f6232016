#include "slantile/rowwise.hpp"

#include "base/fail.hpp"
#include "cpu/context.hpp"
#include "cpu/rowwise/rowwise.hpp"
#include "ops/checks/rowwise.hpp"
#include "runtime/float_mode.hpp"

namespace slantile {
namespace {

const ConstVector* pointer_to(const std::optional<ConstVector>& vector) {
  return vector ? &*vector : nullptr;
}

void checked_activate(Activation function, const ConstBatch& x, const ConstBatch* up,
                      const Batch& out) {
  reporting_bad_alloc([&] {
    ops::check_activate(function, x, up, out);
    cpu::activate(cpu::default_context(), function, x, up, out);
  });
}

}  // namespace

void rms_norm(const ConstBatch& x, const Batch& out, const RmsNormOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_rms_norm(x, out, options);
    const cpu::Context context = cpu::default_context();
    cpu::norm(context, context.isa.rowwise->rms_norm, x, out,
              {pointer_to(options.weight), nullptr, options.eps, options.weight_offset});
  });
}

void layer_norm(const ConstBatch& x, const Batch& out, const LayerNormOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_layer_norm(x, out, options);
    const cpu::Context context = cpu::default_context();
    cpu::norm(context, context.isa.rowwise->layer_norm, x, out,
              {pointer_to(options.weight), pointer_to(options.bias), options.eps});
  });
}

void softmax(const ConstBatch& x, const Batch& out) {
  reporting_bad_alloc([&] {
    ops::check_rows(x, out);
    const cpu::Context context = cpu::default_context();
    cpu::softmax(context, context.isa.rowwise->softmax, x, out);
  });
}

void log_softmax(const ConstBatch& x, const Batch& out) {
  reporting_bad_alloc([&] {
    ops::check_rows(x, out);
    const cpu::Context context = cpu::default_context();
    cpu::softmax(context, context.isa.rowwise->log_softmax, x, out);
  });
}

void activate(Activation function, const ConstBatch& x, const Batch& out) {
  checked_activate(function, x, nullptr, out);
}

void activate(Activation function, const ConstBatch& x, const ConstBatch& up, const Batch& out) {
  checked_activate(function, x, &up, out);
}

void rope(const ConstBatch& x, const ConstBatch& cos, const ConstBatch& sin, const Batch& out,
          const RopeOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_rope(x, cos, sin, out);
    cpu::rope(cpu::default_context(), x, cos, sin, out, options.interleaved);
  });
}

void rope_table(const ConstVector& positions, const ConstVector& frequencies, const Matrix& cos,
                const Matrix& sin, double scale) {
  reporting_bad_alloc([&] {
    const cpu::DefaultFloatMode mode;
    ops::check_rope_table(positions, frequencies, cos, sin, scale);
    if (cos.empty()) return;
    std::vector<double> widened(static_cast<size_t>(frequencies.size));
    for (int64_t i = 0; double& frequency : widened) frequency = ops::number_at(frequencies, i++);
    cpu::rope_table(
        cpu::default_context(), [&](int64_t row) { return ops::number_at(positions, row); },
        widened, scale, cos, sin);
  });
}

}  // namespace slantile
