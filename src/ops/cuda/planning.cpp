#include "ops/cuda/planning.hpp"

#include "base/fail.hpp"
#include "cuda/gemm/driver.hpp"
#include "cuda/gemm/planner.hpp"
#include "cuda/hopper/kernels.hpp"
#include "cuda/quant/planner.hpp"
#include "ops/checks/problem.hpp"
#include "ops/cuda/self_test.hpp"
#include "ops/tuning_operands.hpp"
#include "tune/successive_halving.hpp"
#include "tune/tuner.hpp"

namespace slantile::cuda {
namespace {

bool is_quantized(const Problem& problem) { return problem.op == Operator::quant_matmul; }

Plan modelled(const Gpu& gpu, const Problem& problem, bool with_hopper) {
  return is_quantized(problem) ? quant_model_plan(gpu, problem, with_hopper)
                               : model_plan(gpu, problem, with_hopper);
}

std::byte* noise(Device& device, int64_t bytes, DType dtype) {
  bytes = round_up(bytes, size_of(dtype));
  std::byte* data = device.allocate(bytes);
  fill_with_noise(device, data, bytes, dtype);
  return data;
}

/// Times `launch` with each plan. It launches several times for each wait, or short kernels would
/// be timed by their latency.
Plan fastest_launch(const Device& device, const std::vector<Plan>& plans,
                    FunctionRef<void(const Plan&)> launch, const tuning::OnTrial& on_trial) {
  constexpr int kLaunches = 4;
  const auto run = [&](const Plan& plan) {
    for (int i = 0; i < kLaunches; ++i) launch(plan);
    device.wait();
  };
  const auto report = [&](Trial trial) {
    trial.seconds /= kLaunches;
    if (on_trial) on_trial(trial);
  };
  return tuning::fastest_plan(plans, run, report);
}

/// A masked or grouped problem is timed as a dense batch.
Plan measure_gemm(Device& device, const Problem& p, const tuning::OnTrial& on_trial) {
  const auto stack = [&](DType dtype, Layout layout, int64_t rows, int64_t cols) {
    auto [first, stride] = ops::laid_out(dtype, layout, rows, cols);
    first.data = noise(device, stride * p.batch, dtype);
    return Batch(first, {{p.batch, stride}});
  };
  const auto as_input = [](const Batch& batch) {
    return ConstBatch(batch.first(), {batch.axes()[0]});
  };
  const ConstBatch a = as_input(stack(p.dtype, p.a_layout, p.m, p.k));
  const ConstBatch b = as_input(stack(p.b_dtype.value_or(p.dtype), p.b_layout, p.k, p.n));
  const Batch out = stack(p.dtype, Layout::row, p.m, p.n);
  const GemmCall call{a, b, out, p.batch, {.out_type = p.dtype}};
  const auto launch = [&](const Plan& plan) {
    if (call.count > 0) run_gemm(device, call, plan);
  };
  const bool with_hopper = offers_hopper(device) && suits_hopper(call);
  return fastest_launch(device, candidate_plans(device.gpu(), p, with_hopper), launch, on_trial);
}

/// Any bytes serve as codes and scales, since no value slows a GPU down.
Plan measure_quant_matmul(Device& device, const Problem& p, const tuning::OnTrial& on_trial) {
  const auto bytes = [&](int64_t count) { return noise(device, count, DType::f32); };
  const auto x = ConstQuantized::contiguous(
      bytes(p.m * code_cols(p.a_format, p.k)),
      bytes(p.m * scale_cols(p.a_format, p.k) * size_of(scale_dtype(p.a_format))), p.a_format, p.m,
      p.k);
  // Packed weights are padded, so their arrays hold plain ones too.
  const PackedQuantizedView packed{p.b_format, p.n, p.k,
                                   bytes(packed_code_bytes(p.b_format, p.n, p.k)),
                                   bytes(packed_scale_bytes(p.b_format, p.n, p.k))};
  const auto plain = ConstQuantized::contiguous(packed.codes, packed.scales, p.b_format, p.n, p.k);
  // The Hopper kernel stores 16-bit results only in whole chunks.
  const DType type = p.n % 8 == 0 ? DType::bf16 : DType::f32;
  const Matrix out = Matrix::row_major(device.allocate(p.m * p.n * size_of(type)), type, p.m, p.n);
  const auto launch = [&](const Plan& plan) {
    if (p.b_layout == Layout::nz) {
      cuda::quant_matmul(device.stream(), x, packed, out, {.plan = plan});
    } else {
      cuda::quant_matmul(device.stream(), x, plain, out, {.plan = plan});
    }
  };
  return fastest_launch(device, quant_candidate_plans(device.gpu(), p, offers_hopper(device)),
                        launch, on_trial);
}

/// One GPU and one of its streams, as the tuner sees them.
class CudaBackend final : public tuning::Backend {
 public:
  explicit CudaBackend(const Device& device)
      : device_(device), with_hopper_(offers_hopper(device)) {}

  [[nodiscard]] Identity identity() const override { return {&gpu(), with_hopper_ ? 1 : 0}; }

  [[nodiscard]] std::string hardware() const override {
    return concat(gpu().name, " sm_", gpu().capability, " multiprocessors=", gpu().multiprocessors,
                  " hopper=", with_hopper_);
  }

  [[nodiscard]] Plan model_plan(const Problem& problem) const override {
    return modelled(gpu(), problem, with_hopper_);
  }

  [[nodiscard]] std::vector<Plan> candidates(const Problem& problem) const override {
    return is_quantized(problem) ? quant_candidate_plans(gpu(), problem, with_hopper_)
                                 : candidate_plans(gpu(), problem, with_hopper_);
  }

  [[nodiscard]] Plan checked(const Problem& problem, const Plan& plan) const override {
    return is_quantized(problem) ? checked_quant_plan(gpu(), problem, plan)
                                 : checked_plan(gpu(), problem.dtype, plan);
  }

  /// Tiles have fixed shapes, so a stored plan needs no fitting.
  [[nodiscard]] std::optional<Plan> adapted(const Problem& /*problem*/,
                                            const tuning::Entry& entry) const override {
    if (entry.plan.kernel == Kernel::hopper && !with_hopper_) return {};
    return entry.plan;
  }

  [[nodiscard]] double operand_bytes(const Problem& problem) const override {
    return ops::operand_bytes(problem);
  }

  [[nodiscard]] bool can_measure() const override { return !device_.is_capturing(); }

  [[nodiscard]] Plan measure(const Problem& problem,
                             const tuning::OnTrial& on_trial) const override {
    if (!can_measure()) fail_value("the stream is being captured; tuning must wait for it");
    Plan best;
    // A scope of their own frees the operands before the call that caused the tuning goes on.
    Device::use(device_.stream(), [&](Device& device) {
      best = is_quantized(problem) ? measure_quant_matmul(device, problem, on_trial)
                                   : measure_gemm(device, problem, on_trial);
    });
    return best;
  }

 private:
  [[nodiscard]] const Gpu& gpu() const { return device_.gpu(); }

  const Device& device_;
  bool with_hopper_;
};

/// Checks a user's problem, and returns `ask(backend, problem)` for the stream's GPU.
template <class Ask>
auto on_backend(const Stream& stream, const Problem& given, const Ask& ask) {
  const Problem problem = ops::checked_problem(given);
  if (problem.op == Operator::grouped_quant_matmul) {
    fail_value("no CUDA kernel runs grouped_quant_matmul; run it on the CPU");
  }
  if (is_quantized(problem)) check_has_quant_kernel(problem.a_format, problem.b_format);
  std::invoke_result_t<Ask, const CudaBackend&, const Problem&> result;
  const Family family = is_quantized(problem) ? Family::quant_matmul : Family::matmul;
  use_checked(stream, family, [&](Device& device) { result = ask(CudaBackend(device), problem); });
  return result;
}

}  // namespace

Plan plan_for(const Device& device, const Problem& problem, bool suits_hopper,
              const std::optional<Plan>& requested) {
  const Plan plan = tuning::plan_for_call(CudaBackend(device), problem, requested);
  if (plan.kernel != Kernel::hopper) return plan;
  if (!suits_hopper) return modelled(device.gpu(), problem, false);
  if (requested) require_right(device, Family::hopper);
  return plan;
}

Plan plan(const Stream& stream, const Problem& problem) {
  return on_backend(stream, problem, tuning::current_plan);
}

std::vector<Plan> candidates(const Stream& stream, const Problem& problem) {
  return on_backend(stream, problem, [](const CudaBackend& backend, const Problem& checked) {
    return backend.candidates(checked);
  });
}

Plan tune(const Stream& stream, const Problem& problem,
          const std::function<void(const Trial&)>& on_trial) {
  return reporting_bad_alloc([&] {
    return on_backend(stream, problem, [&](const CudaBackend& backend, const Problem& checked) {
      return tuning::tune(backend, checked, on_trial);
    });
  });
}

}  // namespace slantile::cuda
