#include "ops/checks/products.hpp"
#include "base/fail.hpp"
#include "cuda/gemm/driver.hpp"
#include "ops/cuda/planning.hpp"
#include "ops/cuda/self_test.hpp"
#include "ops/planning.hpp"

namespace slantile::cuda {
namespace {

/// `rows` is the mean number of valid rows in an entry, as far as the host can know it.
void multiply(const Stream& stream, Operator op, const GemmCall& call, int64_t rows,
              const std::optional<Plan>& requested) {
  Problem problem = ops::problem_like(op, call.a.first(), call.b.first());
  problem.m = rows;
  problem.k = call.b.first().rows;
  problem.n = call.b.first().cols;
  problem.batch = call.count;
  use_checked(stream, Family::matmul, [&](Device& device) {
    run_gemm(device, call, plan_for(device, problem, suits_hopper(call), requested));
  });
}

}  // namespace

bool is_built() { return true; }

void matmul(const Stream& stream, const ConstBatch& a, const ConstBatch& b, const Batch& out,
            const MatmulOptions& options) {
  const auto run = [&](const ConstBatch& each_a, const ConstBatch& each_b, const Batch& each_out) {
    const Epilogue epilogue{out.first().dtype, options.alpha, options.beta,
                            options.bias.value_or(ConstVector{})};
    multiply(stream, Operator::matmul, {each_a, each_b, each_out, each_out.size(), epilogue},
             each_out.first().rows, options.plan);
  };
  reporting_bad_alloc([&] { ops::with_matmul_operands(a, b, out, options, run); });
}

void masked_bmm(const Stream& stream, const ConstBatch& a, const ConstBatch& b, const Batch& out,
                const MaskedOptions& options) {
  reporting_bad_alloc([&] {
    ops::check_masked_bmm(a, b, out, options);
    if (options.mask && options.mask->blocked != Blocked::none) {
      fail_value("mask is in a blocked layout; expected a plain matrix");
    }
    if (a.size() == 0) return;
    const GemmCall call{.a = a,
                        .b = b,
                        .out = out,
                        .count = a.size(),
                        .epilogue = {out.first().dtype, options.alpha, options.beta},
                        .mask = options.mask.value_or(ConstMatrix{}),
                        .lengths = options.lengths.value_or(ConstVector{}),
                        .n_lengths = options.n_lengths.value_or(ConstVector{}),
                        .k_lengths = options.k_lengths.value_or(ConstVector{}),
                        .zero_invalid = options.zero_invalid};
    const int64_t rows = a.first().rows;
    multiply(stream, Operator::masked_bmm, call,
             options.mask || options.lengths ? ceil_div(rows, 2) : rows, options.plan);
  });
}

void grouped_matmul(const Stream& stream, const ConstMatrix& a, const ConstBatch& b,
                    const ConstVector& group_sizes, const Matrix& out,
                    const GroupedOptions& options) {
  reporting_bad_alloc([&] {
    const ConstBatch all_a = a;
    const Batch all_out = out;
    ops::check_grouped_matmul(all_a, b, group_sizes, all_out);
    if (out.empty()) return;
    if (b.size() == 0) {
      // A product with no depth writes the zeros.
      const ConstMatrix none = ConstMatrix::row_major(nullptr, DType::bf16, out.rows, 0);
      if (options.zero_invalid)
        matmul(stream, none, ConstMatrix::row_major(nullptr, DType::bf16, 0, out.cols), out);
      return;
    }
    const GemmCall call{.a = all_a,
                        .b = b,
                        .out = all_out,
                        .count = b.size(),
                        .epilogue = {out.dtype},
                        .lengths = group_sizes,
                        .grouped = true,
                        .zero_invalid = options.zero_invalid};
    multiply(stream, Operator::grouped_matmul, call, ceil_div(a.rows, b.size()), options.plan);
  });
}

void dot(const Stream& stream, const ConstVector& x, const ConstVector& y, float* result) {
  ops::check_dot(x, y);
  if (result == nullptr) fail_value("result is a null pointer");
  use_checked(stream, Family::dot, [&](Device& device) { launch_dot(device, x, y, result); });
}

}  // namespace slantile::cuda
