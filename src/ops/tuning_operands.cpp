#include "ops/tuning_operands.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "base/fail.hpp"
#include "base/math.hpp"
#include "cpu/gemm/planner.hpp"
#include "format/floats.hpp"
#include "runtime/cpu_info.hpp"
#include "slantile/masked.hpp"
#include "slantile/matmul.hpp"
#include "slantile/pack.hpp"

namespace slantile::ops {
namespace {

constexpr double kMostBytes = 8.0 * 1024 * kMiB;

double product_of(int64_t x, int64_t y, int64_t z) {
  return static_cast<double>(x) * static_cast<double>(y) * static_cast<double>(z);
}

/// Ragged entries have 1 to 2m - 1 valid rows, whose mean is m.
int64_t rows_of(const Problem& p) { return cpu::is_ragged(p) && p.m > 0 ? 2 * p.m - 1 : p.m; }

/// A plan's cost repeats along the batch and along K, so a part of either stands for the whole.
Problem shortened(Problem p) {
  constexpr double kEnoughProducts = 1e10;
  while (p.batch > 256 && product_of(p.m, p.k, p.n) * static_cast<double>(p.batch) > 1e7) {
    p.batch /= 2;
  }
  p.batch = std::min<int64_t>(p.batch, 1 << 16);
  while (p.k > 1024 && product_of(p.m, p.k, p.n) * static_cast<double>(p.batch) > kEnoughProducts) {
    p.k = round_up(p.k / 2, 256);
  }
  return p;
}

double bytes_of(const Problem& p) {
  const auto stack = [&](int64_t rows, int64_t cols) {
    return product_of(p.batch, rows + kBlockWidth, cols + kBlockWidth);
  };
  return static_cast<double>(size_of(p.dtype)) *
         (stack(rows_of(p), p.k) + stack(p.k, p.n) + stack(rows_of(p), p.n));
}

Problem checked(const Problem& problem) {
  if (!Rehearsal::fits(problem)) {
    fail_value("tuning m=", problem.m, ", k=", problem.k, ", n=", problem.n, " needs ",
               bytes_of(shortened(problem)) / (1024 * kMiB), " GiB of operands; the limit is 8");
  }
  return shortened(problem);
}

/// A model's weights come from memory at every token, so a few rows meet a cold `b` here too.
int64_t copies_of_b(const Problem& p) {
  if (p.m > 64) return 1;
  const double bytes = product_of(p.batch, p.k, p.n) * 2 + 1;
  const auto cache = static_cast<double>(std::min(cpu::machine().l3_bytes, 128 * kMiB));
  return static_cast<int64_t>(std::min(2 * cache / bytes + 1, 64.0));
}

/// Values of mixed sign near 1: on zeros a processor draws less power and clocks higher.
void fill(std::byte* data, int64_t bytes, DType dtype) {
  constexpr int64_t kPatternBytes = int64_t{4} * 4099;
  uint32_t state = 1;
  with_format(dtype, [&]<class Format>(Format format) {
    for (int64_t at = 0; at < std::min(bytes, kPatternBytes); at += Format::kSize) {
      state = state * 1664525 + 1013904223;
      write(format, data + at, float_of((state & 0x807fffffU) | 0x3f000000U));
    }
  });
  for (int64_t at = kPatternBytes; at < bytes; at += kPatternBytes) {
    std::memcpy(data + at, data, static_cast<size_t>(std::min(kPatternBytes, bytes - at)));
  }
}

}  // namespace

std::pair<Matrix, int64_t> laid_out(DType dtype, Layout layout, int64_t rows, int64_t cols) {
  const bool by_columns = layout == Layout::col || layout == Layout::nz_transposed;
  if (by_columns) std::swap(rows, cols);
  const bool blocked = layout == Layout::nz || layout == Layout::nz_transposed;
  const int64_t step = layout == Layout::strided ? 2 : 1;
  Matrix view = blocked ? Matrix::nz(nullptr, dtype, rows, cols)
                        : Matrix::row_major(nullptr, dtype, rows, cols, cols * step);
  view.col_stride *= step;
  return {by_columns ? view.transposed() : view,
          blocked ? nz_bytes(dtype, rows, cols) : rows * cols * step * size_of(dtype)};
}

Rehearsal::Stack::Stack(DType dtype, Layout layout, int64_t rows, int64_t cols, int64_t count) {
  std::tie(first, stride) = laid_out(dtype, layout, rows, cols);
  memory = allocate(stride * count);
  fill(memory.get(), stride * count, dtype);
  first.data = memory.get();
}

bool Rehearsal::fits(const Problem& problem) { return bytes_of(shortened(problem)) <= kMostBytes; }

Rehearsal::Rehearsal(const Problem& problem)
    : problem_(checked(problem)),
      copies_of_b_(copies_of_b(problem_)),
      lengths_(static_cast<size_t>(problem_.batch), problem_.m),
      a_(problem_.dtype, problem_.a_layout, rows_of(problem_), problem_.k, problem_.batch),
      b_(problem_.b_dtype.value_or(problem_.dtype), problem_.b_layout, problem_.k, problem_.n,
         problem_.batch * copies_of_b_),
      out_(problem_.dtype, Layout::row, rows_of(problem_), problem_.n, problem_.batch) {
  if (!cpu::is_ragged(problem_) || problem_.m == 0) return;
  for (int64_t entry = 0; entry < problem_.batch; ++entry) {
    lengths_[static_cast<size_t>(entry)] = 1 + entry * (2 * problem_.m - 2) / (problem_.batch - 1);
  }
}

void Rehearsal::run(const Plan& plan) {
  const int64_t batch = problem_.batch;
  const ConstBatch a = a_.entries<const std::byte>(0, batch);
  const ConstBatch b = b_.entries<const std::byte>(runs_++ % copies_of_b_ * batch, batch);
  const Batch out = out_.entries<std::byte>(0, batch);
  if (problem_.op == Operator::matmul) return matmul(a, b, out, {.plan = plan});
  masked_bmm(
      a, b, out,
      {.lengths = ConstVector::contiguous(lengths_.data(), DType::i64, batch), .plan = plan});
}

}  // namespace slantile::ops
