#include "rig/reference.hpp"

#include <algorithm>
#include <cmath>

#include "rig/cases.hpp"
#include "slantile/runtime.hpp"

namespace slantile::rig {
namespace {

constexpr int64_t kChainLength = 256;

float flushed(float value) {
  return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
}

/// A step of a bf16 chain. A result is flushed if it is below 2^-126 when rounded to 24 bits.
float flushing_fma(float x, float y, float chain) {
  const float result = std::fma(flushed(x), flushed(y), chain);
  if (std::abs(result) != 0x1p-126F) return flushed(result);
  // So near that limit, the sum is exact in f64 or differs from it by far less than f32 can show.
  const double sum = double{flushed(x)} * flushed(y) + chain;
  return std::abs(sum) < 0x1p-126 - 0x1p-151 ? std::copysign(0.0F, result) : result;
}

template <bool kFlush>
float ordered_sum(const float* x, const float* y, int64_t count) {
  float total = 0;
  for (int64_t start = 0; start < count; start += kChainLength) {
    const int64_t end = std::min(count, start + kChainLength);
    float chain = 0;
    for (int64_t k = start; k < end; ++k) {
      chain = kFlush ? flushing_fma(x[k], y[k], chain) : std::fma(x[k], y[k], chain);
    }
    total = start == 0 ? chain : total + chain;
    if (kFlush) total = flushed(total);
  }
  return total;
}

/// A step of one of AMX's chains. Past `count`, both operands are +0.
float native_step(const float* x, const float* y, int64_t k, int64_t count, float chain) {
  return k < count ? flushed(std::fma(flushed(x[k]), flushed(y[k]), chain)) : chain + 0.0F;
}

float amx_sum(const float* x, const float* y, int64_t count) {
  float total = 0;
  for (int64_t start = 0; start < count; start += 32) {
    float even = 0;
    float odd = 0;
    for (int64_t k = start; k < start + 32; k += 2) {
      even = native_step(x, y, k, count, even);
      odd = native_step(x, y, k + 1, count, odd);
    }
    total = flushed(total + flushed(even + odd));
  }
  return total;
}

auto summation_of(DType a_type) -> decltype(&amx_sum) {
  if (a_type != DType::bf16 || !bf16_flushes) return ordered_sum<false>;
  return family_of(info().isa) == Family::amx ? amx_sum : ordered_sum<true>;
}

struct Sum {
  double value = 0;
  double magnitude = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
  }
};

testing::AssertionResult within(float got, double expected, double allowed) {
  if (std::abs(got - expected) <= allowed) return testing::AssertionSuccess();
  return testing::AssertionFailure() << got << " is over " << allowed << " from " << expected;
}

}  // namespace

Values reference_matmul(const Values& a, const Values& b, const Epilogue& epilogue) {
  const Values columns = b.transposed();
  const int64_t depth = epilogue.alpha == 0 ? 0 : a.cols;
  const auto sum_of = summation_of(epilogue.a_type);
  Values result(a.rows, b.cols);
  for (int64_t i = 0; i < result.rows; ++i) {
    for (int64_t j = 0; j < result.cols; ++j) {
      const float sum = sum_of(a.data.data() + i * depth, columns.data.data() + j * depth, depth);
      float value = std::fma(epilogue.alpha, sum, epilogue.bias ? (*epilogue.bias)(0, j) : 0.0F);
      if (epilogue.beta != 0) value = std::fma(epilogue.beta, epilogue.out(i, j), value);
      result(i, j) = round_to(epilogue.out_type, value);
    }
  }
  return result;
}

testing::AssertionResult close_to_float64(const Values& got, const Values& a, const Values& b,
                                          const Epilogue& epilogue) {
  // A term is rounded along its chain, with each later chain, and twice in the epilogue.
  const int64_t roundings = std::min(a.cols, kChainLength) + a.cols / kChainLength + 3;
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.cols; ++j) {
      Sum sum;
      for (int64_t k = 0; k < a.cols; ++k) sum.add(double{epilogue.alpha} * a(i, k) * b(k, j));
      if (epilogue.bias) sum.add((*epilogue.bias)(0, j));
      if (epilogue.beta != 0) sum.add(double{epilogue.beta} * epilogue.out(i, j));
      const double allowed = static_cast<double>(roundings) * 0x1p-24 * sum.magnitude +
                             spacing(epilogue.out_type, got(i, j)) / 2;
      testing::AssertionResult close = within(got(i, j), sum.value, allowed);
      if (!close || !std::isfinite(allowed + got(i, j))) {
        return testing::AssertionFailure() << close.message() << " at (" << i << ", " << j << ")";
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close_to_float64_dot(float got, const Values& x, const Values& y) {
  Sum sum;
  for (size_t i = 0; i < x.data.size(); ++i) sum.add(double{x.data[i]} * y.data[i]);
  return within(got, sum.value, 1e-6 * sum.magnitude);
}

}  // namespace slantile::rig
